// Ordinary memory for whatever arrives as bytes on a channel.
#pragma once

#include <unordered_map>

#include "memory/block_cache.h"
#include "memory/buffer.h"
#include "os/fork.h"

namespace stagewire {

class PrivatePool final : public Lender, public std::enable_shared_from_this<PrivatePool> {
 public:
  // Throws std::bad_alloc.
  Buffer allocate(size_t size);

  // Gives back the pages of blocks that have been free since before `time`.
  void trim(Time time);
  // Gives back all free blocks, and from now on each block as soon as it is freed.
  void close();

 private:
  void take_back(std::byte* data, size_t size) noexcept override;

  // Guarded by fork_mutex(), since a child frees its tensors too.
  BlockCache cache_;
  std::unordered_map<std::byte*, size_t> lent_;
  bool closed_ = false;
  Birthplace born_;
};

}  // namespace stagewire
