// When the monitor thread next wakes. Anyone may bring that time forward, cheaply.
#pragma once

#include <atomic>

#include "os/futex.h"

namespace stagewire {

class Alarm {
 public:
  // Call it after the change that the monitor is to find.
  void set_by(Time time) {
    for (Time set = time_; time < set;) {
      if (!time_.compare_exchange_weak(set, time)) continue;
      ++changes_;
      if (asleep_) futex_wake(changes_);
      return;
    }
  }

  // Sleeps until the time has come, and unsets it.
  void wait() {
    asleep_ = true;
    for (uint32_t seen = changes_; now() < time_.load(); seen = changes_) {
      futex_wait(changes_, seen, time_);
    }
    asleep_ = false;
    time_ = kNever;
  }

 private:
  std::atomic<Time> time_{};
  std::atomic<bool> asleep_ = false;
  Futex changes_ = 0;
};

}  // namespace stagewire
