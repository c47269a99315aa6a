#include "memory/bulk_copy.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstring>
#include <memory>
#include <system_error>
#include <thread>

#include "os/clock.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace stagewire {
namespace {

// Below this size, a copy stays in the core's own cache.
constexpr size_t kLarge = size_t(128) << 10;
// From this size on, it always bypasses the cache, and is worth starting threads for: one core
// cannot keep the memory bus busy.
constexpr size_t kHuge = size_t(8) << 20;
constexpr size_t kPiece = size_t(32) << 10;
constexpr size_t kClaim = 16;
constexpr int kMostHelpers = 3;
// Of every kRound copies, the last kTrial take the way that seems slower. A way shows its true cost
// only once the caches have settled to it, so a trial is judged by its last copy.
constexpr uint32_t kRound = 96, kTrial = 4;

#if defined(__x86_64__)
// These stores need not first fetch what they overwrite, which is slow when the receiver's core,
// on another die, read it last. memcpy uses them only for sizes near that of the whole cache.
[[gnu::target("avx")]] void stream_piece(std::byte* to, const std::byte* from) {
  for (size_t i = 0; i < kPiece; i += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + i),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i)));
  }
  _mm_sfence();
}
#endif

void copy_piece(std::byte* to, const std::byte* from) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx") && uintptr_t(to) % sizeof(__m256i) == 0) {
    return stream_piece(to, from);
  }
#endif
  std::memcpy(to, from, kPiece);
}

// Threads claim a few pieces at a time, so a helper that gets no core in time delays nobody.
struct Job {
  std::byte* to;
  const std::byte* from;
  size_t pieces;
  std::atomic<size_t> claimed = 0, copied = 0;

  void work() {
    for (size_t first; (first = claimed.fetch_add(kClaim)) < pieces;) {
      const size_t end = std::min(first + kClaim, pieces);
      for (size_t i = first; i < end; ++i) copy_piece(to + i * kPiece, from + i * kPiece);
      if ((copied += end - first) == pieces) copied.notify_one();
    }
  }
};

int other_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) ? kMostHelpers : CPU_COUNT(&allowed) - 1;
}

void copy_bypassing(std::byte* to, const std::byte* from, size_t size) {
  const size_t pieces = size / kPiece;
  const auto job = std::make_shared<Job>(to, from, pieces);
  try {
    for (int i = size < kHuge ? 0 : std::min(other_cores(), kMostHelpers); i > 0; --i) {
      std::thread([job] { job->work(); }).detach();
    }
  } catch (const std::system_error&) {
    // No more threads may be started; those that were will do.
  }
  job->work();
  for (size_t copied; (copied = job->copied) < pieces;) job->copied.wait(copied);
  std::memcpy(to + pieces * kPiece, from + pieces * kPiece, size - pieces * kPiece);
}

}  // namespace

void BulkCopier::copy(std::byte* to, const std::byte* from, size_t size) {
  static_assert(kLarge << std::extent_v<decltype(records_)> == kHuge);
  if (size >= kHuge) return copy_bypassing(to, from, size);
  if (size < kLarge) return void(std::memcpy(to, from, size));
  Record& record = records_[std::bit_width(size / kLarge) - 1];
  const uint32_t turn = record.copies++ % kRound;
  const bool on_trial = turn >= kRound - kTrial;
  const bool bypass = (record.cost[true] < record.cost[false]) != on_trial;
  const Time start = now();
  bypass ? copy_bypassing(to, from, size) : void(std::memcpy(to, from, size));
  const float cost = float((now() - start).count()) / float(size);
  std::atomic<float>& known = record.cost[bypass];
  if (!on_trial) {
    // One copy that was interrupted must not turn the choice.
    known = known ? 0.75f * known + 0.25f * std::min(cost, 2 * known) : cost;
  } else if (turn == kRound - 1) {
    known = cost;
  }
}

}  // namespace stagewire
