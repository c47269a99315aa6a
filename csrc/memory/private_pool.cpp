#include "memory/private_pool.h"

#include <sys/mman.h>

#include <new>

namespace stagewire {
namespace {

constexpr size_t kHugePage = size_t(2) << 20;
// Below this size malloc reuses memory well by itself.
constexpr size_t kSmallestPooled = size_t(32) << 10;
// A block whose neighbours were freed is a mapping of its own, and Linux allows 65,530 by default.
constexpr size_t kMostLent = size_t(1) << 13;

// The kernel merges neighbouring anonymous mappings, so holding many blocks costs few of them.
Block map_block(size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  if (size >= kHugePage) madvise(data, size, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data), size};
}

}  // namespace

Buffer PrivatePool::allocate(size_t size) {
  if (size < kSmallestPooled) return Buffer::from_heap(size);
  const size_t rounded = BlockCache::round_up(size);
  std::unique_lock lock(fork_mutex());
  if (lent_.size() >= kMostLent) {
    lock.unlock();
    return Buffer::from_heap(size);
  }
  std::optional<Block> block = cache_.take(rounded);
  if (!block) block = map_block(rounded);
  lent_[block->data] = block->size;
  return {block->data, size, shared_from_this()};
}

void PrivatePool::take_back(std::byte* data, size_t) noexcept {
  std::unique_lock lock(fork_mutex());
  const Block block{data, lent_.extract(data).mapped()};
  if (!closed_ && !born_.inherited() && cache_.keep(block)) return;
  lock.unlock();
  munmap(block.data, block.size);
}

void PrivatePool::trim(Time time) {
  std::unique_lock lock(fork_mutex());
  const std::vector<Block> evicted = cache_.evict(time);
  lock.unlock();
  for (const Block& block : evicted) munmap(block.data, block.size);
}

void PrivatePool::close() {
  {
    std::lock_guard lock(fork_mutex());
    closed_ = true;
  }
  trim(kNever);
}

}  // namespace stagewire
