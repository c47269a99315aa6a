#include "core/scheduler.h"

namespace stagewire {
namespace {

constexpr size_t kOrderedLane = 0, kSettledLane = 1, kFirstRequestLane = 2;
constexpr size_t kMostCallbacks = 256;
// Past this many blocked tasks, more count against their lane's limit, which bounds the threads.
constexpr size_t kMostBlocked = 1024;
constexpr Duration kLongTask = 500us;
// Completing a future takes long only when another thread holds the interpreter's lock, for up to
// 5 ms at a time. More workers would just queue for that lock too.
constexpr Duration kLongSettling = 8ms;
constexpr Duration kIdleLifetime = 30s;

}  // namespace

struct Scheduler::Worker {
  Scheduler* scheduler = nullptr;
  Lane* lane = nullptr;  // set during a task
  uint8_t depth = 0;
  Time started{};
  unsigned blocking = 0;
  bool in_request = false, stood_aside = false;
  std::condition_variable promoted;
};

thread_local Scheduler::Worker Scheduler::self_;

Scheduler::Scheduler(size_t handlers, Alarm& alarm, const Bell& leader_bell)
    : handlers_(handlers), alarm_(alarm), leader_bell_(leader_bell) {
  lanes_.emplace_back(1);
  lanes_.emplace_back(kMostCallbacks);
}

void Scheduler::submit(Task task) {
  const size_t index = task.type <= Task::Type::resumed   ? kFirstRequestLane + task.depth
                       : task.type == Task::Type::settled ? kSettledLane
                                                          : kOrderedLane;
  std::lock_guard lock(mutex_);
  if (stopped_) return;
  while (lanes_.size() <= index) lanes_.emplace_back(handlers_);
  lanes_[index].queue.push_back(std::move(task));
  ++queued_;
  announce_work();
}

void Scheduler::stop() {
  std::vector<std::deque<Task>> dropped;  // destroyed after the lock is released
  std::lock_guard lock(mutex_);
  stopped_ = true;
  for (Lane& lane : lanes_) dropped.push_back(std::exchange(lane.queue, {}));
  queued_ = 0;
  for (Worker* follower : followers_) follower->promoted.notify_one();
  has_work_ = true;
  leader_bell_.ring();
}

Scheduler::Lane* Scheduler::runnable_lane() {
  if (!queued_) return nullptr;
  for (Lane& lane : lanes_) {
    if (!lane.queue.empty() && lane.running < lane.limit) return &lane;
  }
  return nullptr;
}

void Scheduler::announce_work() {
  const bool work = stopped_ || runnable_lane();
  has_work_.store(work, std::memory_order_release);
  if (work && leader_is_ == Leader::asleep) {
    leader_is_ = Leader::reading;
    leader_bell_.ring();
  }
}

Scheduler::Worker& Scheduler::enlist() {
  Worker& worker = self_;
  if (!worker.scheduler) {
    worker.scheduler = this;
    served_ = true;
    if (starting_) --starting_;
  }
  return worker;
}

void Scheduler::finish(Worker& worker) {
  if (!worker.lane) return;
  if (worker.lane != &lanes_[kSettledLane])
    last_task_was_long_ = now() - worker.started > kLongTask;
  running_requests_ -= worker.in_request;
  --std::exchange(worker.lane, nullptr)->running;
  if (leader_ == &worker) leader_is_ = Leader::away;
}

bool Scheduler::needs_leader() const {
  return leader_is_ == Leader::none || (leader_is_ == Leader::in_task && now() > leader_stuck_at_);
}

std::optional<Task> Scheduler::take() {
  std::lock_guard lock(mutex_);
  Worker& worker = enlist();
  finish(worker);
  std::optional<Task> task;
  // Only the leader starts tasks, so that after a long one the work returns to a single thread.
  if (Lane* lane = leader_ == &worker ? runnable_lane() : nullptr) {
    task = std::move(lane->queue.front());
    lane->queue.pop_front();
    --queued_;
    ++lane->running;
    worker.in_request = task->type <= Task::Type::resumed;
    running_requests_ += worker.in_request;
    worker.lane = lane;
    worker.started = now();
    // A callback continues its call's caller; a handler is one deeper.
    const bool deeper = task->type <= Task::Type::resumed && task->depth < kDepths - 1;
    worker.depth = uint8_t(task->depth + deeper);
    const bool settling = lane == &lanes_[kSettledLane];
    leader_is_ = Leader::in_task;
    leader_busy_since_ = worker.started;
    leader_stuck_at_ = worker.started + (settling ? kLongSettling : kLongTask);
    // Long tasks come in runs, and then waiting for the monitor would only delay the others.
    if (last_task_was_long_ && !settling) replace_leader();
  }
  announce_work();
  return task;
}

Scheduler::Role Scheduler::wait_for_role() {
  std::unique_lock lock(mutex_);
  Worker& worker = enlist();
  if (leader_ != &worker && !needs_leader()) {
    followers_.push_back(&worker);
    const auto called = [&] { return stopped_ || leader_ == &worker; };
    while (!worker.promoted.wait_for(lock, kIdleLifetime, called) && followers_.size() == 1) {
    }
    std::erase(followers_, &worker);
    if (!called()) return Role::retire;
  }
  if (stopped_) return Role::retire;
  leader_ = &worker;
  leader_is_ = Leader::reading;
  return Role::lead;
}

void Scheduler::replace_leader() {
  leader_ = nullptr;
  leader_is_ = Leader::none;
  if (followers_.empty()) return;
  leader_ = followers_.back();
  followers_.pop_back();
  leader_is_ = Leader::reading;
  leader_->promoted.notify_one();
}

bool Scheduler::claim_spare() {
  std::lock_guard lock(mutex_);
  if (stopped_ || starting_ || !followers_.empty()) return false;
  // Until it is in a task too, another leader is as good as a spare: it will ask in its turn.
  if (leader_ && leader_ != &self_ && leader_is_ != Leader::in_task) return false;
  ++starting_;
  return true;
}

void Scheduler::spare_failed() {
  std::lock_guard lock(mutex_);
  if (starting_) --starting_;
}

void Scheduler::retire() {
  std::lock_guard lock(mutex_);
  finish(self_);
  if (leader_ == &self_) replace_leader();
  self_.scheduler = nullptr;
  announce_work();
}

size_t Scheduler::running_requests() {
  std::lock_guard lock(mutex_);
  return running_requests_;
}

bool Scheduler::fall_asleep() {
  std::lock_guard lock(mutex_);
  if (has_work()) return false;
  leader_is_ = Leader::asleep;
  return true;
}

void Scheduler::wake_up() {
  std::lock_guard lock(mutex_);
  leader_is_ = Leader::reading;
}

void Scheduler::stop_leading() {
  const Time time = now();
  {
    std::lock_guard lock(mutex_);
    leader_is_ = Leader::away;
    leader_busy_since_ = time;
    active_ = true;
  }
  alarm_.set_by(time + kTick);
}

Scheduler::Verdict Scheduler::supervise() {
  std::lock_guard lock(mutex_);
  if (leader_ && needs_leader()) {
    last_task_was_long_ = true;
    replace_leader();
  }
  // A leader that is away waits for the interpreter's lock, as any other worker would.
  const bool reading = leader_is_ == Leader::reading || leader_is_ == Leader::asleep;
  const bool unread = !reading && now() - leader_busy_since_ > kLongTask;
  // A group may take minutes to form, and until it is served the heartbeats read enough.
  return {std::exchange(active_, false) || (served_ && !reading), unread};
}

uint8_t Scheduler::depth_here() { return self_.lane ? self_.depth : 0; }

void Scheduler::begin_blocking() {
  Worker& worker = self_;
  if (!worker.lane || worker.blocking++) return;
  Scheduler& scheduler = *worker.scheduler;
  std::lock_guard lock(scheduler.mutex_);
  worker.stood_aside =
      worker.lane != &scheduler.lanes_[kOrderedLane] && scheduler.blocked_ < kMostBlocked;
  if (worker.stood_aside) {
    ++scheduler.blocked_;
    --worker.lane->running;
  }
  if (scheduler.leader_ == &worker) scheduler.replace_leader();
  scheduler.announce_work();
}

void Scheduler::end_blocking() {
  Worker& worker = self_;
  if (!worker.lane || --worker.blocking || !worker.stood_aside) return;
  Scheduler& scheduler = *worker.scheduler;
  std::lock_guard lock(scheduler.mutex_);
  --scheduler.blocked_;
  ++worker.lane->running;
  scheduler.announce_work();
}

}  // namespace stagewire
