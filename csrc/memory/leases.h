// The receiver's side of a region's arena: the blocks that have become this process's tensors.
//
// They must behave as private memory across fork(). Just before a fork each one is remapped
// copy-on-write, so that parent and child stop seeing each other's writes. Both still read the
// file's pages, so the block goes back to the sender only once that child has gone.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "memory/buffer.h"
#include "memory/region.h"

namespace stagewire {

class Leases final : public Lender, public std::enable_shared_from_this<Leases> {
 public:
  // Each lease may cost two mappings after a fork, and Linux allows 65,530 by default.
  static constexpr size_t kMostInProcess = size_t(1) << 14;
  static size_t count_in_process();

  explicit Leases(Region region);
  ~Leases() override;

  const Region& region() const { return region_; }

  // Takes over a block that the peer has filled, having checked where it lies.
  Buffer adopt(uint64_t offset, uint64_t size);
  // Returns the freed blocks whose children have gone since.
  void sweep();
  // The sender is gone: frees every page that no tensor uses, now and from now on.
  void close();

 private:
  class Child;
  struct Lease {
    size_t size;
    bool copy_on_write = false;
    bool freed = false;
    std::vector<std::shared_ptr<Child>> children = {};
  };
  using Table = std::map<std::byte*, Lease>;

  static void before_fork();
  static void after_fork();
  void take_back(std::byte* data, size_t size) noexcept override;
  Table::iterator try_to_return(Table::iterator lease);

  const Region region_;
  const Birthplace born_;
  // Guarded by fork_mutex().
  Table table_;
  uint64_t adopted_ = 0, returned_ = 0;
  bool closed_ = false;
};

}  // namespace stagewire
