#include "gpu/pieces.h"

#include <algorithm>
#include <cstring>

namespace stagewire {
namespace {

constexpr size_t kAlignment = 16;  // what the gathering kernel moves at a time

}  // namespace

void Pieces::add(uintptr_t address, size_t size) {
  if (!size) return;
  const size_t offset = (size_ + kAlignment - 1) / kAlignment * kAlignment;
  list_.push_back({address, offset, size});
  size_ = offset + size;
}

std::vector<Pieces> Pieces::chunks(size_t length) const {
  std::vector<Pieces> chunks((size_ + length - 1) / length);
  for (size_t i = 0; i < chunks.size(); ++i) chunks[i].size_ = std::min(length, size_ - i * length);
  for (const auto& [address, offset, size] : list_) {
    for (size_t done = 0, part; done < size; done += part) {
      const size_t at = offset + done;
      part = std::min(size - done, length - at % length);
      chunks[at / length].list_.push_back({address + done, at % length, part});
    }
  }
  return chunks;
}

void Pieces::fill_from(uintptr_t source) const {
  for (const auto& [address, offset, size] : list_) {
    std::memcpy(reinterpret_cast<void*>(address), reinterpret_cast<void*>(source + offset), size);
  }
}

}  // namespace stagewire
