#include "os/spin.h"

#include <sched.h>

#include <atomic>

namespace stagewire {
namespace {

// Offering the core this often lets a peer that shares it run almost at once.
constexpr Duration kYieldEvery = 4us;
// A yield that takes this long went to a thread that computes. A sleeper would have been woken
// ahead of that thread, so the process stops spinning for a multiple of the time that it lost.
constexpr Duration kCostlyYield = 500us;
constexpr int kPenalty = 20;
constexpr Duration kLongestPenalty = 200ms;

std::atomic<Time> scarce_until{};
std::atomic<Time> last_costly_yield{};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Spin::restart(Duration budget) {
  const Time start = now();
  const bool scarce = start < scarce_until.load(std::memory_order_relaxed);
  until_ = scarce ? start : start + budget;
  next_yield_ = start + kYieldEvery;
}

bool Spin::again() {
  const Time before = now();
  if (before >= until_) return false;
  if (before < next_yield_) {
    relax();
    return true;
  }
  sched_yield();
  const Time after = now();
  next_yield_ = after + kYieldEvery;
  if (const Duration lost = after - before; lost > kCostlyYield) {
    // One costly yield may be a passing daemon. A second soon after it is competition.
    const Duration penalty = std::min(lost * kPenalty, kLongestPenalty);
    const Time calm_since = std::max(last_costly_yield.exchange(after), scarce_until.load());
    if (before - calm_since < 2 * lost) scarce_until = after + penalty;
  }
  return true;
}

}  // namespace stagewire
