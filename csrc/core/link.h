// The connection to one peer: its calls in flight, its streams, and its one failure.
//
// The first failure sticks. Every call settles exactly once: by its reply, its deadline or that
// failure. What arrived before the failure can still be collected.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <unordered_map>

#include "core/hub.h"
#include "core/reader.h"
#include "core/waiter.h"
#include "core/watch.h"
#include "core/writer.h"
#include "error.h"
#include "os/spin.h"

namespace stagewire {

struct Route {
  std::unique_ptr<Channel> channel;
  std::vector<std::unique_ptr<Carrier>> carriers = {};  // in the same order on both sides
};

class Link : public std::enable_shared_from_this<Link> {
 public:
  struct Counts {
    uint64_t calls_sent = 0, calls_pending = 0, calls_received = 0, calls_answered = 0;
    uint64_t bytes_sent = 0, bytes_received = 0, lending_received = 0;
  };

  Link(std::shared_ptr<Hub> hub, uint64_t key, std::string peer, Route route);

  // Sends a request, under an id that no other call in flight has. With `announce`, a worker is
  // given a task when the call settles, unless a thread is waiting for it then.
  void start(Outgoing request, bool announce, Patience& patience);
  // Waits for the call to settle, and ends it: returns its reply or throws its failure. Returns
  // null if another thread has collected it. If the patience runs out, the call stays in flight.
  MessagePtr collect(uint64_t id, Patience& patience);
  bool settled(uint64_t id);
  // Nobody will collect the call. It still counts as pending until it settles or, if it is
  // `wanted`, until it is answered, whatever its deadline.
  void forget(uint64_t id, bool wanted = false);
  // For a reply that was collected but will not be read.
  void drop_reply(MessagePtr reply);

  // Gives a request that has started here another turn on a worker thread.
  void resume(uint64_t id, uint8_t depth) {
    hub_->scheduler.submit({Task::Type::resumed, shared_from_this(), nullptr, id, depth});
  }

  // Sends a reply, a stream value or a notice.
  void send(const Outgoing& message, Patience& patience);
  MessagePtr receive(uint64_t tag, Patience& patience);

  // Fails the link. `why` is completed with the peer's name.
  void fail(const Error& why);
  std::optional<Error> failure();
  Counts counts();
  const std::string& peer() const { return peer_; }
  uint64_t key() const { return key_; }
  bool inherited() const { return hub_->born.inherited(); }

  // For the endpoint's threads.
  bool pump();  // reads what has come, without waiting; returns whether anything had
  bool midway() const { return midway_.load(std::memory_order_relaxed); }
  bool failed() const { return failed_.load(std::memory_order_acquire); }
  // How long to poll for the next message. After a large one, the answer takes longer to write.
  Duration worth_spinning() const { return worth_spinning_.load(std::memory_order_relaxed); }
  Watch& watch() { return watch_; }
  Channel& channel() { return *route_.channel; }
  void request_started(const Message& request);
  Time expire_calls(Time time);  // returns when to be called again
  size_t flush();                // returns the backlog that remains
  uint64_t undelivered();        // what would be lost if this process ended now
  void heartbeat(Duration interval, Duration longest_silence);
  void say_goodbye(std::string_view reason);

 private:
  struct Call {
    Time deadline;
    uint8_t depth;
    bool announce;
    bool expired = false, answered_late = false, forgotten = false;
    MessagePtr reply = nullptr;
  };
  using Lock = std::unique_lock<std::mutex>;

  template <class Ready>
  void wait(Lock& lock, Waiter::For what, uint64_t id, Patience& patience, Ready ready);
  bool attend(Waiter& waiter, Time until, Time long_from);
  bool wake(Waiter::For what, uint64_t id);
  void send_control(const Outgoing& message);
  void write_failed(const Error& why);
  bool read_some();
  void deliver_finished();
  void deliver(MessagePtr message);
  bool is_settled(const Call& call) const { return call.reply || call.expired || failure_; }
  // A deadline that nobody has heard of is no reason for a shutdown to cut the work short.
  bool is_pending(const Call& call) const {
    return !call.reply && !call.answered_late && !failure_ && !(call.expired && call.announce);
  }
  void announce(uint64_t id, const Call& call);
  void submit(Task::Type type, MessagePtr message);
  void end_reading(const Error& why);
  Error timed_out(const std::string& waiting_for) const;

  const std::shared_ptr<Hub> hub_;
  const uint64_t key_;
  const std::string peer_;
  const Route route_;
  Watch watch_;
  Writer writer_;
  std::atomic<bool> failed_ = false, heard_ = false, midway_ = false, leaving_ = false;
  std::atomic<uint64_t> calls_answered_ = 0;
  std::atomic<uint32_t> tasks_ = 0;  // changes whenever this link gives the workers one
  std::atomic<Duration> worth_spinning_ = Spin::kUsual;
  Duration silent_for_{};  // the monitor's own

  // Lock order: reading_, then mutex_, then the scheduler's.
  std::mutex reading_;
  Reader reader_;

  std::mutex mutex_;
  std::optional<Error> failure_;
  std::unordered_map<uint64_t, Call> calls_;
  Time first_deadline_ = kNever;  // no unsettled call's deadline is earlier
  std::unordered_map<uint64_t, std::deque<MessagePtr>> streams_;
  std::vector<Waiter*> waiters_;
  // By window: the cost of our requests that the peer has not credited, and of its requests that
  // have started here and that we have not credited.
  std::array<uint64_t, 2 * kDepths> spent_{}, owed_{};
  Counts counts_;
};

}  // namespace stagewire
