#include "channel/shared_carrier.h"

namespace stagewire {

std::optional<uint64_t> SharedCarrier::send(const Source& source) {
  // A block takes whole pages, and less than a page is cheaper to pass through the ring.
  if (source.size < page_size()) return std::nullopt;
  std::byte* block = out_->allocate(source.size);
  if (!block) return std::nullopt;
  source.grid.empty() ? copier_.copy(block, source.data, source.size) : source.copy_to(block);
  sent_.fetch_add(source.size, std::memory_order_relaxed);
  return uint64_t(block - out_->region().arena().data());
}

Buffer SharedCarrier::receive(uint64_t ticket, size_t size) {
  Buffer buffer = in_->adopt(ticket, size);
  // A process that hoards tensors pays a second copy, rather than run out of mappings.
  if (Leases::count_in_process() > Leases::kMostInProcess) {
    Buffer copy = pool_->allocate(size);
    Source{buffer.data(), size}.copy_to(copy.data());
    buffer = std::move(copy);
  }
  return buffer;
}

uint64_t SharedCarrier::undelivered() const {
  if (closed_) return 0;
  const uint64_t sent = sent_.load(std::memory_order_relaxed);
  return sent - std::min(sent, out_->region().control().adopted.load(std::memory_order_relaxed));
}

void SharedCarrier::trim(Time time) {
  out_->trim(time);
  in_->sweep();
}

void SharedCarrier::close() {
  closed_ = true;
  out_->close();
  in_->close();
}

}  // namespace stagewire
