// Where the arrays of one shipment lie, and where each goes when they are laid end to end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace stagewire {

class Pieces {
 public:
  struct Piece {
    uintptr_t address;
    size_t offset, size;
  };

  void add(uintptr_t address, size_t size);

  // Cuts the bytes into runs of `length`, each with offsets from its own start.
  std::vector<Pieces> chunks(size_t length) const;
  // For pieces in the host's memory.
  void fill_from(uintptr_t source) const;

  const std::vector<Piece>& list() const { return list_; }
  size_t size() const { return size_; }

 private:
  std::vector<Piece> list_;  // by offset; none is empty
  size_t size_ = 0;
};

}  // namespace stagewire
