#include "gpu/copier.h"

#include <utility>

namespace stagewire {
namespace {

// A launch costs as much as two plain copies. gather.ptx has room for this many in its argument.
constexpr size_t kFewestGathered = 3, kMostGathered = 160;
constexpr size_t kLargestGathered = size_t(256) << 10;
constexpr unsigned kStripes = 4, kThreads = 256;

struct Copy {
  uint64_t to, from, size;
};

void check(const char* function, int result) {
  if (result) throw DriverError{function, result};
}

class InContext {
 public:
  InContext(const Driver& driver, uintptr_t context) : driver_(driver), context_(context) {
    check("cuCtxPushCurrent", driver.cuCtxPushCurrent(context));
  }
  InContext(const InContext&) = delete;
  ~InContext() { driver_.cuCtxPopCurrent(&context_); }

 private:
  const Driver& driver_;
  uintptr_t context_;
};

}  // namespace

void Copier::copy(Way way, const Pieces& pieces, uintptr_t buffer, uintptr_t stream,
                  uintptr_t gather) const {
  const InContext in_context(driver_, context_);
  const bool gathering = gather && pieces.list().size() >= kFewestGathered;
  Copy table[kMostGathered];
  unsigned rows = 0;
  const auto launch = [&] {
    void* arguments[] = {table};
    check("cuLaunchKernel", driver_.cuLaunchKernel(gather, std::exchange(rows, 0), kStripes, 1,
                                                   kThreads, 1, 1, 0, stream, arguments, nullptr));
  };
  for (const auto& [address, offset, size] : pieces.list()) {
    Copy copy{buffer + offset, address, size};
    if (way == Way::unpack) std::swap(copy.to, copy.from);
    if (gathering && size <= kLargestGathered) {
      table[rows++] = copy;
      if (rows == kMostGathered) launch();
    } else {
      check("cuMemcpyAsync", driver_.cuMemcpyAsync(copy.to, copy.from, size, stream));
    }
  }
  if (rows) launch();
}

void Copier::write(uintptr_t word, uint32_t value, uintptr_t stream) const {
  const InContext in_context(driver_, context_);
  check("cuStreamWriteValue32", driver_.cuStreamWriteValue32(stream, word, value, 0));
}

}  // namespace stagewire
