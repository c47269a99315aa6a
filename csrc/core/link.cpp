#include "core/link.h"

namespace stagewire {
namespace {

// Looking for expired calls visits them all, so it is done no more often than this.
constexpr Duration kExpiryGrain = 5ms;
// For guessing how long the peer takes to copy an answer. Beyond this size, a wake-up is
// negligible.
constexpr uint64_t kBytesPerNanosecond = 8, kLongestSpinCopy = uint64_t(8) << 20;

template <class Action>
struct AtExit {
  Action action;
  ~AtExit() { action(); }
};
template <class Action>
AtExit(Action) -> AtExit<Action>;

}  // namespace

Link::Link(std::shared_ptr<Hub> hub, uint64_t key, std::string peer, Route route)
    : hub_(std::move(hub)),
      key_(key),
      peer_(std::move(peer)),
      route_(std::move(route)),
      watch_(*route_.channel),
      writer_(*route_.channel, route_.carriers, *hub_->pool),
      reader_(*route_.channel, route_.carriers, *hub_->pool) {}

// Calls

void Link::start(Outgoing request, bool announce, Patience& patience) {
  const uint64_t id = request.header.id, cost = request.cost();
  const uint8_t depth = request.header.depth = Scheduler::depth_here();
  const size_t window = window_of(depth, cost >= kLargeRequest);
  Lock lock(mutex_);
  wait(lock, Waiter::For::credit, window, patience,
       [&] { return failure_ || spent_[window] < kRequestWindow; });
  if (failure_) throw *failure_;
  spent_[window] += cost;
  calls_.try_emplace(id, Call{patience.deadline, depth, announce});
  first_deadline_ = std::min(first_deadline_, patience.deadline);
  ++counts_.calls_sent;
  lock.unlock();
  hub_->alarm.set_by(patience.deadline);
  try {
    send(request, patience);
  } catch (...) {
    lock.lock();
    spent_[window] -= std::min(cost, spent_[window]);
    calls_.erase(id);
    wake(Waiter::For::credit, window);
    throw;
  }
}

MessagePtr Link::collect(uint64_t id, Patience& patience) {
  Lock lock(mutex_);
  auto call = calls_.end();
  const auto ready = [&] {
    return (call = calls_.find(id)) == calls_.end() || is_settled(call->second);
  };
  try {
    wait(lock, Waiter::For::reply, id, patience, ready);
  } catch (...) {
    // If it settled just now, it was left to this thread.
    if (ready() && call != calls_.end()) announce(id, call->second);
    throw;
  }
  if (call == calls_.end()) return nullptr;
  Call ended = std::move(calls_.extract(call).mapped());
  if (ended.reply) return std::move(ended.reply);
  throw ended.expired ? timed_out("its reply") : *failure_;
}

bool Link::settled(uint64_t id) {
  Lock lock(mutex_);
  const auto call = calls_.find(id);
  return call == calls_.end() || is_settled(call->second);
}

void Link::forget(uint64_t id, bool wanted) {
  Lock lock(mutex_);
  const auto call = calls_.find(id);
  if (call == calls_.end()) return;
  call->second.forgotten = true;
  if (wanted && is_pending(call->second)) {
    call->second.expired = false;
    call->second.deadline = kNever;
  }
  if (!is_settled(call->second)) return;
  drop_reply(std::move(call->second.reply));
  calls_.erase(call);
}

void Link::drop_reply(MessagePtr reply) {
  if (reply && reply->header.lends) submit(Task::Type::stray, std::move(reply));
}

void Link::announce(uint64_t id, const Call& call) {
  if (!wake(Waiter::For::reply, id) && call.announce) {
    ++tasks_;
    hub_->scheduler.submit({Task::Type::settled, shared_from_this(), nullptr, id, call.depth});
  }
}

Time Link::expire_calls(Time time) {
  Lock lock(mutex_);
  if (time < first_deadline_) return first_deadline_;
  Time first = kNever;
  for (auto& [id, call] : calls_) {
    if (is_settled(call)) continue;
    if (call.deadline > time) {
      first = std::min(first, call.deadline);
      continue;
    }
    call.expired = true;
    announce(id, call);
  }
  std::erase_if(calls_,
                [](const auto& item) { return item.second.expired && item.second.forgotten; });
  return first_deadline_ = std::max(first, time + kExpiryGrain);
}

void Link::request_started(const Message& request) {
  const uint8_t depth = request.header.depth;
  const bool large = request.cost >= kLargeRequest;
  const size_t window = window_of(depth, large);
  Lock lock(mutex_);
  if ((owed_[window] += request.cost) < kRequestWindow / 4) return;
  const uint64_t credit = std::exchange(owed_[window], 0);
  lock.unlock();
  send_control({{.kind = Kind::credit, .depth = depth, .large = large, .id = credit}});
}

MessagePtr Link::receive(uint64_t tag, Patience& patience) {
  Lock lock(mutex_);
  wait(lock, Waiter::For::stream, tag, patience,
       [&] { return failure_ || streams_.contains(tag); });
  const auto stream = streams_.find(tag);
  if (stream == streams_.end()) throw *failure_;
  MessagePtr message = std::move(stream->second.front());
  stream->second.pop_front();
  if (stream->second.empty()) streams_.erase(stream);
  return message;
}

// Waiting

// Returns or throws with `lock` held.
template <class Ready>
void Link::wait(Lock& lock, Waiter::For what, uint64_t id, Patience& patience, Ready ready) {
  if (ready()) return;
  Waiter waiter(what, id, channel());
  waiters_.push_back(&waiter);
  if (hub_->scheduler.has_work()) waiter.stand_aside();
  AtExit leave{[&] {
    if (!lock) lock.lock();
    std::erase(waiters_, &waiter);
  }};
  const Time long_from = now() + worth_spinning();
  for (bool reads = true;;) {
    waiter.reset();
    lock.unlock();
    patience.before_delay();
    if (reads) {
      reads = attend(waiter, patience.end_of_slice(), long_from);
    } else {
      waiter.sleep(false, patience.end_of_slice());
    }
    if (!waiter.woken()) patience.check_interrupt();
    lock.lock();
    if (ready()) return;
    if (now() >= patience.deadline) {
      throw timed_out(what == Waiter::For::credit  ? "it to start on earlier calls"
                      : what == Waiter::For::reply ? "its reply"
                                                   : "a value");
    }
  }
}

// Reads the link on the waiter's own thread. Returns false if it should rather be left to the
// leader: a server that idles in a long wait must not relay each request to a worker.
bool Link::attend(Waiter& waiter, Time until, Time long_from) {
  const Watch::Hold hold(watch_);
  if (!hold) {
    waiter.sleep(false, until);
    return true;
  }
  Spin spin(long_from - now());
  while (!waiter.woken()) {
    const uint32_t tasks = tasks_.load(std::memory_order_relaxed);
    if (pump()) {
      if (waiter.woken()) break;
      const Time time = now();
      const bool gave_tasks = tasks != tasks_.load(std::memory_order_relaxed);
      if (gave_tasks || time > long_from) waiter.stand_aside();
      if (gave_tasks && time > long_from) return false;
      if (time >= until) break;
      if (midway()) spin.restart();
    } else if (!spin.again() && (!waiter.sleep(true, until) || now() >= until)) {
      break;
    }
  }
  return true;
}

bool Link::wake(Waiter::For what, uint64_t id) {
  bool any = false;
  for (Waiter* waiter : waiters_) {
    if (waiter->what != what || waiter->id != id) continue;
    waiter->wake();
    any = true;
  }
  return any;
}

Error Link::timed_out(const std::string& waiting_for) const {
  return {Fault::timeout, "timed out on " + peer_ + ", waiting for " + waiting_for};
}

// Writing

void Link::send(const Outgoing& message, Patience& patience) {
  if (failed()) throw *failure();
  AtExit flush_later{[&] {
    if (writer_.backlog()) hub_->alarm.set_by(now() + Scheduler::kTick);
  }};
  try {
    writer_.send(message, patience);
    const Duration copying(std::min(message.cost(), kLongestSpinCopy) / kBytesPerNanosecond);
    worth_spinning_.store(Spin::kUsual + copying, std::memory_order_relaxed);
    const Kind kind = message.header.kind;
    if (kind == Kind::reply || kind == Kind::failure) ++calls_answered_;
  } catch (const Error& why) {
    if (why.fault == Fault::timeout) throw timed_out("it to read what is sent to it");
    write_failed(why);
    throw *failure();
  }
}

void Link::send_control(const Outgoing& message) {
  Patience patience;
  try {
    send(message, patience);
  } catch (const Error&) {
    // The link has failed, and everyone who depends on it has been told.
  }
}

size_t Link::flush() {
  try {
    writer_.flush();
  } catch (const Error& why) {
    write_failed(why);
  }
  return failed() ? 0 : writer_.backlog();
}

uint64_t Link::undelivered() {
  const uint64_t left = flush() + writer_.in_carriers() + channel().undelivered();
  return failed() ? 0 : left;
}

void Link::write_failed(const Error& why) {
  // The peer's last messages may still be unread, its goodbye among them.
  std::lock_guard lock(reading_);
  while (why.fault == Fault::peer_died && read_some()) {
  }
  end_reading(why);
}

void Link::heartbeat(Duration interval, Duration longest_silence) {
  channel().probe();
  pump();
  // Counting beats, not time, forgives the peer for a pause of this process or the whole machine.
  silent_for_ = heard_.exchange(false) ? Duration::zero() : silent_for_ + interval;
  if (silent_for_ > longest_silence) {
    const auto millis = std::chrono::round<std::chrono::milliseconds>(longest_silence).count();
    return fail({Fault::peer_silent, "it has sent nothing for " + std::to_string(millis) + " ms"});
  }
  if (!writer_.backlog()) send_control({{.kind = Kind::heartbeat}});
  try {
    for (const auto& carrier : route_.carriers) carrier->trim(now() - BlockCache::kLongestStay);
  } catch (const Error& why) {
    fail(why);
  }
}

void Link::say_goodbye(std::string_view reason) {
  leaving_ = true;
  send_control({{.kind = Kind::goodbye}, reason});
}

std::optional<Error> Link::failure() {
  Lock lock(mutex_);
  return failure_;
}

Link::Counts Link::counts() {
  Lock lock(mutex_);
  Counts counts = counts_;
  counts.calls_answered = calls_answered_;
  counts.bytes_sent = writer_.bytes_sent();
  for (const auto& [id, call] : calls_) counts.calls_pending += is_pending(call);
  return counts;
}

}  // namespace stagewire
