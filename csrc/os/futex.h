// Sleeping on a word with a deadline, also across processes. std::atomic::wait offers neither.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdint>

#include "os/clock.h"

namespace stagewire {

using Futex = std::atomic<uint32_t>;

// Sleeps while `word` holds `value`. Returns false if a signal or the deadline ended the sleep.
inline bool futex_wait(Futex& word, uint32_t value, Time until) {
  const timespec left = time_left(until);
  return syscall(SYS_futex, &word, FUTEX_WAIT, value, until == kNever ? nullptr : &left) == 0 ||
         errno == EAGAIN;
}

inline void futex_wake(Futex& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX); }

}  // namespace stagewire
