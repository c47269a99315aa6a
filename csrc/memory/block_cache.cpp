#include "memory/block_cache.h"

#include <unistd.h>

#include <atomic>
#include <bit>

namespace stagewire {
namespace {

std::atomic<size_t> cached_bytes{0};

}  // namespace

size_t page_size() {
  static const auto size = size_t(sysconf(_SC_PAGESIZE));
  return size;
}

size_t BlockCache::round_up(size_t size) {
  const size_t step = std::clamp(std::bit_floor(size) / 8, page_size(), size_t(2) << 20);
  return (size + step - 1) / step * step;
}

size_t BlockCache::bytes_in_process() { return cached_bytes; }

std::optional<Block> BlockCache::take(size_t size) {
  const auto found = by_size_.lower_bound(size);
  if (found == by_size_.end() || found->first > size + size / 2) return std::nullopt;
  const Block block{found->second.data, found->first};
  by_size_.erase(found);
  cached_bytes -= block.size;
  return block;
}

bool BlockCache::keep(Block block) {
  if (cached_bytes.fetch_add(block.size) + block.size > kMostBytes) {
    cached_bytes -= block.size;
    return false;
  }
  // First among its size: the block used last is the likeliest to be in the processor's cache.
  by_size_.emplace_hint(by_size_.lower_bound(block.size), block.size, Entry{block.data, now()});
  return true;
}

std::vector<Block> BlockCache::evict(Time time) {
  std::vector<Block> evicted;
  std::erase_if(by_size_, [&](const auto& item) {
    if (item.second.since >= time) return false;
    evicted.push_back({item.second.data, item.first});
    cached_bytes -= item.first;
    return true;
  });
  return evicted;
}

}  // namespace stagewire
