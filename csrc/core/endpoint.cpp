#include "core/endpoint.h"

#include <pthread.h>

#include "os/spin.h"

namespace stagewire {
namespace {

// While the leader spins over the hot links, it asks the kernel about the others this often.
constexpr Duration kPollEvery = 10us;
// A peer that takes none of our last bytes for this long does not get them.
constexpr Duration kLongestGoodbye = 2s;

}  // namespace

Endpoint::Endpoint(size_t handlers, Duration longest_silence)
    : hub_(std::make_shared<Hub>(handlers)),
      longest_silence_(longest_silence),
      monitor_([this] { monitor(); }) {}

Endpoint::~Endpoint() {
  disconnect("");
  stop();
}

std::shared_ptr<Link> Endpoint::add_link(std::string peer, Route route) {
  std::lock_guard lock(mutex_);
  if (disconnected_) throw Error(Fault::closed, "this worker has shut down");
  auto link = std::make_shared<Link>(hub_, ++last_key_, std::move(peer), std::move(route));
  link->channel().watch(hub_->epoll, link->key());
  return links_[link->key()] = link;
}

std::vector<std::shared_ptr<Link>> Endpoint::links() {
  std::vector<std::shared_ptr<Link>> links;
  std::lock_guard lock(mutex_);
  std::erase_if(links_, [&](const auto& entry) {
    if (entry.second->failed()) return true;
    links.push_back(entry.second);
    return false;
  });
  return links;
}

std::optional<Task> Endpoint::take_task() {
  std::optional<Task> task = hub_->scheduler.take();
  if (task && task->type == Task::Type::request) task->link->request_started(*task->message);
  return task;
}

bool Endpoint::wait_for_task(bool expect_more) {
  if (hub_->scheduler.wait_for_role() == Scheduler::Role::retire) return false;
  lead(expect_more);
  hub_->scheduler.stop_leading();
  return true;
}

void Endpoint::lead(bool expect_more) {
  std::lock_guard lock(leading_);
  Scheduler& scheduler = hub_->scheduler;
  Duration budget = Spin::kUsual;
  for (const HotLink& hot : hot_) budget = std::max(budget, hot.link->worth_spinning());
  Spin spin(expect_more ? budget : Duration::zero());
  while (!scheduler.has_work()) {
    const Time time = now();
    if (time - last_poll_ > kPollEvery) {
      cool(time - 2 * budget);
      poll(false);
    }
    bool read = false;
    for (auto& [link, last_read] : hot_) {
      if (link->watch().held() || !link->pump()) continue;
      read = true;
      last_read = time;
      if (link->midway()) spin.restart();
    }
    if (read || spin.again()) continue;
    cool(kNever);
    if (!scheduler.fall_asleep()) break;
    poll(true);
  }
}

void Endpoint::poll(bool block) {
  epoll_event room[64];
  const std::span<epoll_event> events = hub_->epoll.wait(room, block);
  if (block) hub_->scheduler.wake_up();
  last_poll_ = now();
  for (const epoll_event event : events) {
    std::unique_lock lock(mutex_);
    const auto found = links_.find(uint64_t(event.data.u64));
    if (found == links_.end()) continue;
    std::shared_ptr<Link> link = found->second;
    lock.unlock();
    link->channel().notice(event.events);
    if (link->watch().set_hot(true)) hot_.push_back({std::move(link), last_poll_});
  }
}

void Endpoint::cool(Time unless_read_since) {
  std::erase_if(hot_, [&](const HotLink& hot) {
    return hot.last_read < unless_read_since && hot.link->watch().set_hot(false);
  });
}

void Endpoint::monitor() {
  pthread_setname_np(pthread_self(), "stagewire");
  const Duration beat = std::clamp<Duration>(longest_silence_ / 4, 1ms, 500ms);
  for (Time next_beat = now() + beat; hub_->alarm.wait(), !stopped_;) {
    const Time time = now();
    const bool beating = time >= next_beat;
    if (beating) {
      next_beat = time + beat;
      hub_->pool->trim(time - BlockCache::kLongestStay);
    }
    auto [tick_again, links_unread] = hub_->scheduler.supervise();
    Time next = next_beat;
    for (const auto& link : links()) {
      if (links_unread && !link->watch().held()) link->pump();
      if (beating) link->heartbeat(beat, longest_silence_);
      tick_again |= link->flush() > 0;
      next = std::min(next, link->expire_calls(time));
    }
    hub_->alarm.set_by(tick_again ? std::min(next, time + Scheduler::kTick) : next);
  }
}

void Endpoint::disconnect(const std::string& reason) {
  {
    std::lock_guard lock(mutex_);
    if (std::exchange(disconnected_, true)) return;
  }
  const std::vector<std::shared_ptr<Link>> open = links();
  for (const auto& link : open) link->say_goodbye(reason);
  size_t least = SIZE_MAX;
  for (Time progress = now(); now() - progress < kLongestGoodbye;) {
    size_t left = 0;
    for (const auto& link : open) {
      link->pump();
      left += link->undelivered();
    }
    if (!left) break;
    if (left < least) least = left, progress = now();
    std::this_thread::sleep_for(200us);
  }
  for (const auto& link : open) link->fail({Fault::closed, "this worker has shut down"});
}

void Endpoint::stop() {
  if (stopped_.exchange(true)) return;
  hub_->scheduler.stop();
  hub_->alarm.set_by(Time{});
  monitor_.join();
  hub_->pool->close();
  // Failed links keep descriptors and mappings for as long as anything refers to them.
  links();
  std::lock_guard lock(leading_);
  hot_.clear();
}

}  // namespace stagewire
