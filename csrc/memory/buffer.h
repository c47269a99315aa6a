// A tensor as the transport sees it: bytes in the host's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace stagewire {

// Types are numbered as in DLPack.
struct Device {
  static constexpr uint16_t kCpu = 1, kCuda = 2;
  uint16_t type = kCpu;
  uint16_t index = 0;
};

// Memory to send. The sender keeps it alive and unchanged until the send returns.
struct Source {
  struct Axis {
    int64_t count;
    int64_t step;  // in bytes; may be zero or negative
  };

  const std::byte* data = nullptr;
  size_t size = 0;
  // A view with gaps is a grid of contiguous runs, outermost axis first. Empty: a single run.
  std::vector<Axis> grid = {};

  // Packs the `size` visible bytes into `out`.
  void copy_to(std::byte* out) const;
};

// Where a buffer's memory goes back to.
class Lender {
 public:
  virtual ~Lender() = default;
  virtual void take_back(std::byte* data, size_t size) noexcept = 0;
};

// Received memory, writable and owned. It may outlive its link and its endpoint.
class Buffer {
 public:
  Buffer() = default;
  // Aligned as torch aligns its own tensors. Throws std::bad_alloc.
  static Buffer from_heap(size_t size);
  Buffer(std::byte* data, size_t size, std::shared_ptr<Lender> lender)
      : memory_(data, {size, std::move(lender)}) {}

  std::byte* data() const { return memory_.get(); }
  size_t size() const { return memory_ ? memory_.get_deleter().size : 0; }
  std::span<std::byte> bytes() const { return {data(), size()}; }

 private:
  struct Release {
    size_t size;
    std::shared_ptr<Lender> lender;
    void operator()(std::byte* data) const noexcept;
  };
  std::unique_ptr<std::byte, Release> memory_;
};

}  // namespace stagewire
