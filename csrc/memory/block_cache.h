// Blocks that are free but still backed by pages. Faulting in a fresh page costs many times more
// than filling it, so both pools keep freed blocks for a while. Not thread-safe.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <vector>

#include "os/clock.h"

namespace stagewire {

size_t page_size();

struct Block {
  std::byte* data;
  size_t size;
};

class BlockCache {
 public:
  // All caches of a process together keep at most this much, and no block for longer than this.
  static constexpr size_t kMostBytes = size_t(2) << 30;
  static constexpr Duration kLongestStay = 5s;

  // The size of the block that holds `size` bytes. Rounding lets similar sizes share blocks.
  static size_t round_up(size_t size);
  static size_t bytes_in_process();

  std::optional<Block> take(size_t size);
  // Returns false if the caches are full; the caller then gives the block's pages back.
  bool keep(Block block);
  // Removes the blocks kept before `time`, for the caller to give their pages back.
  std::vector<Block> evict(Time time);

 private:
  struct Entry {
    std::byte* data;
    Time since;
  };
  std::multimap<size_t, Entry> by_size_;
};

}  // namespace stagewire
