// How a thread is prepared to wait. This keeps Python's lock and its signals out of the core.
#pragma once

#include "os/clock.h"

namespace stagewire {

class Patience {
 public:
  explicit Patience(Time deadline = kNever) : deadline(deadline) {}
  virtual ~Patience() = default;

  // Called before anything that may take more than a few microseconds.
  virtual void before_delay() {}
  // Called between the slices of a long wait, with no lock held. Throws to end the wait.
  virtual void check_interrupt() {}

  // When to stop sleeping at the latest, and call check_interrupt().
  virtual Time end_of_slice() const { return deadline; }

  const Time deadline;
};

}  // namespace stagewire
