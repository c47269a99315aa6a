// Copying at the speed of memory.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace stagewire {

// Copies to one destination, such as one peer's arena, and learns which way is faster there.
//
// An ordinary copy wins while both processes share a cache. Between dies or sockets it takes three
// times as long, and one that bypasses the cache wins. The kernel moves processes, and a virtual
// machine does not say where they are, so the only way to know is to time both.
class BulkCopier {
 public:
  void copy(std::byte* to, const std::byte* from, size_t size);

 private:
  // For sizes within a factor of two. Threads may race on these; that only spoils a sample.
  struct Record {
    std::atomic<uint32_t> copies = 0;
    std::atomic<float> cost[2] = {0, 0};  // nanoseconds a byte: ordinary, and bypassing
  };
  Record records_[6];
};

}  // namespace stagewire
