// Busy-waiting that gives way. Waking a sleeping thread costs several times a whole round trip, so
// a waiter spins first, but only while that takes no core from someone with work to do.
#pragma once

#include "os/clock.h"

namespace stagewire {

class Spin {
 public:
  static constexpr Duration kUsual = 200us;

  explicit Spin(Duration budget = kUsual) { restart(budget); }
  void restart(Duration budget = kUsual);

  // Lets a moment pass. Returns false once the caller should sleep instead.
  bool again();

 private:
  Time until_, next_yield_;
};

}  // namespace stagewire
