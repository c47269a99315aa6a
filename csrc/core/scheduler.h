// Decides which worker thread reads the links, and which runs what.
//
// One worker leads: it reads, and runs what it has read itself, since waking another thread costs
// more than most handlers do. It is replaced only when a task blocks or runs long. The others
// follow: they sleep until they are promoted.
//
//     leader     read | run | read | run ............................ | follow
//     follower   ..............................| read | run | read | run | read
//     monitor                        (a tick)--^
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "core/alarm.h"
#include "core/message.h"
#include "os/fd.h"

namespace stagewire {

class Link;

struct Task {
  enum class Type : uint8_t {
    request,
    resumed,  // a request that had put itself aside; it has no message
    settled,  // the call `id` has its reply, or has failed
    // These three run one at a time, in order.
    notice,
    stray,  // a reply that lends references, and that its caller no longer waits for
    lost,   // the link has failed; the last of these three that it causes
  };

  Type type;
  std::shared_ptr<Link> link;
  MessagePtr message = nullptr;
  uint64_t id = 0;
  uint8_t depth = 0;
};

class Scheduler {
 public:
  static constexpr Duration kTick = 1ms;

  // At most `handlers` requests of one depth run at once. A limit for each depth cannot deadlock,
  // since a handler only ever waits for deeper requests.
  Scheduler(size_t handlers, Alarm& alarm, const Bell& leader_bell);

  // From any thread.
  void submit(Task task);
  void stop();

  // From worker threads, in a loop. take() also ends the thread's previous task.
  enum class Role { lead, retire };
  std::optional<Task> take();
  Role wait_for_role();
  // Whether the caller is to start one more worker, so that there is always one to promote.
  bool claim_spare();
  void spare_failed();
  void retire();

  // Requests that have started and not ended.
  size_t running_requests();

  // From the leader, between wait_for_role() and stop_leading().
  bool has_work() const { return has_work_.load(std::memory_order_acquire); }
  bool fall_asleep();  // false if there is work after all
  void wake_up();
  void stop_leading();

  // From the monitor. Replaces a leader that is stuck in a task.
  struct Verdict {
    bool tick_again, links_unread;
  };
  Verdict supervise();

  // The depth for calls that this thread makes.
  static uint8_t depth_here();

  // While a task waits for something that needs other tasks to run, it stands aside: it stops
  // leading, and does not count against the limit. These do nothing on other threads.
  static void begin_blocking();
  static void end_blocking();

 private:
  struct Worker;
  struct Lane {
    size_t limit;
    size_t running = 0;
    std::deque<Task> queue = {};
  };
  enum class Leader { none, reading, asleep, away, in_task };

  static thread_local Worker self_;

  Worker& enlist();
  void finish(Worker& worker);
  bool needs_leader() const;
  Lane* runnable_lane();
  void announce_work();
  void replace_leader();

  const size_t handlers_;
  Alarm& alarm_;
  const Bell& leader_bell_;
  std::atomic<bool> has_work_ = false;

  std::mutex mutex_;
  std::deque<Lane> lanes_;  // ordered tasks, settled calls, then requests by depth
  size_t queued_ = 0, blocked_ = 0, starting_ = 0, running_requests_ = 0;
  std::vector<Worker*> followers_;
  Worker* leader_ = nullptr;
  Leader leader_is_ = Leader::none;
  Time leader_busy_since_{}, leader_stuck_at_{};
  bool last_task_was_long_ = false, active_ = false, served_ = false, stopped_ = false;
};

}  // namespace stagewire
