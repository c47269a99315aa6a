// What a forked child may do with the transport's state: keep its tensors, and nothing else.
//
// A child has none of the parent's threads, and must not keep the parent's connections open, or
// peers would not see the parent die.
#pragma once

#include <mutex>

namespace stagewire {

// Held across fork(). It guards all state that a child goes on using. No other lock is taken
// while it is held.
std::mutex& fork_mutex();

// Registers functions that run under fork_mutex(), just before a fork and in the parent after it.
void on_fork(void (*before)(), void (*in_parent)());

// Descriptors that every child closes.
void close_in_children(int fd);
void close_here(int fd);

// Remembers the process that an object was made in.
class Birthplace {
 public:
  Birthplace();
  bool inherited() const;

 private:
  unsigned generation_;
};

}  // namespace stagewire
