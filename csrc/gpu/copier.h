// The driver calls that every transfer makes. The rarer ones are made from Python.
#pragma once

#include "gpu/pieces.h"

namespace stagewire {

// Python has loaded the driver. Handles and addresses are plain integers.
struct Driver {
  int (*cuCtxPushCurrent)(uintptr_t context);
  int (*cuCtxPopCurrent)(uintptr_t* context);
  int (*cuMemcpyAsync)(uintptr_t to, uintptr_t from, size_t size, uintptr_t stream);
  int (*cuLaunchKernel)(uintptr_t kernel, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        uintptr_t stream, void** arguments, void** extra);
  int (*cuStreamWriteValue32)(uintptr_t stream, uintptr_t address, uint32_t value, unsigned flags);
};

struct DriverError {
  const char* function;
  int result;
};

// Gives work to the streams of one context, which need not be the thread's current one.
class Copier {
 public:
  enum class Way { pack, unpack };

  Copier(const Driver& driver, uintptr_t context) : driver_(driver), context_(context) {}

  // Copies the pieces into `buffer`, or out of it. Unless `gather` is 0, it is gather.ptx's kernel,
  // which makes the small copies together.
  void copy(Way way, const Pieces& pieces, uintptr_t buffer, uintptr_t stream,
            uintptr_t gather) const;
  // What the stream has written before is visible to whoever sees this.
  void write(uintptr_t word, uint32_t value, uintptr_t stream) const;

 private:
  Driver driver_;
  uintptr_t context_;
};

}  // namespace stagewire
