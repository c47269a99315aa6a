// Who attends to a link's incoming bytes.
//
// A thread that waits for a reply holds the link and reads it, so that no other thread need be
// woken. The leader keeps a busy link hot by polling it. Otherwise the channel is armed, and wakes
// the leader.
#pragma once

#include <atomic>
#include <mutex>

#include "channel/channel.h"

namespace stagewire {

class Watch {
 public:
  explicit Watch(Channel& channel) : channel_(channel) {}

  // Holds the link, unless another thread does.
  class Hold {
   public:
    explicit Hold(Watch& watch) : watch_(watch) {
      std::lock_guard lock(watch.mutex_);
      owns_ = !watch.held_.exchange(true);
      if (owns_) watch.channel_.disarm();
    }
    ~Hold() {
      if (!owns_) return;
      std::lock_guard lock(watch_.mutex_);
      watch_.held_ = false;
      if (!watch_.hot_) watch_.channel_.arm();
    }
    explicit operator bool() const { return owns_; }

   private:
    Watch& watch_;
    bool owns_;
  };

  bool held() const { return held_.load(std::memory_order_relaxed); }

  // Returns whether that is a change.
  bool set_hot(bool hot) {
    std::lock_guard lock(mutex_);
    if (!hot && !held_) channel_.arm();
    return std::exchange(hot_, hot) != hot;
  }

 private:
  Channel& channel_;
  std::mutex mutex_;
  std::atomic<bool> held_ = false;
  bool hot_ = false;
};

}  // namespace stagewire
