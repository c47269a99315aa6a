// Proves that a Carrier may complete later and from another thread.
// test_late_carrier.py builds it, and runs it once for each scenario.
#include <sys/socket.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <source_location>

#include "channel/tcp_channel.h"
#include "core/endpoint.h"

using namespace stagewire;

namespace {

constexpr Device kGpu{2, 1};
constexpr Duration kPatience = 20s;

void check(bool holds, std::source_location at = std::source_location::current()) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: check failed\n", at.file_name(), at.line());
  std::_Exit(1);
}

template <class Action>
std::optional<Fault> fault_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.fault;
  }
  return std::nullopt;
}

struct Marker final : Event {
  void make_wait(Stream) const override {}
};

// The device's own path between the two sides. A transfer ends when the scenario says so.
class Fabric {
 public:
  uint64_t post(const Source& source) {
    std::lock_guard lock(mutex_);
    Buffer buffer = Buffer::from_heap(source.size);
    source.copy_to(buffer.data());
    buffer.ready = source.ready;
    transfers_.push_back({std::move(buffer), source.stream});
    ++unfinished;
    return transfers_.size() - 1;
  }

  void redeem(uint64_t ticket, Device device, Carrier::Arrived arrived) {
    std::lock_guard lock(mutex_);
    transfers_.at(ticket).buffer.device = device;
    transfers_.at(ticket).arrived = std::move(arrived);
    changed_.notify_all();
  }

  // Returns the stream that the tensor was sent on.
  Stream await_ticket(uint64_t ticket) {
    std::unique_lock lock(mutex_);
    check(changed_.wait_for(
        lock, kPatience, [&] { return ticket < transfers_.size() && transfers_[ticket].arrived; }));
    return transfers_[ticket].stream;
  }

  // Under the lock that redeem() takes, as a real carrier might do it.
  void finish(uint64_t ticket) {
    await_ticket(ticket);
    std::lock_guard lock(mutex_);
    std::exchange(transfers_[ticket].arrived, nullptr)(std::move(transfers_[ticket].buffer));
    --unfinished;
  }

  std::atomic<uint64_t> unfinished = 0;
  std::atomic<int> closes = 0;

 private:
  struct Transfer {
    Buffer buffer;
    Stream stream;
    Carrier::Arrived arrived = nullptr;
  };
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Transfer> transfers_;
};

class LateCarrier final : public Carrier {
 public:
  LateCarrier(Fabric& out, Fabric& in) : out_(out), in_(in) {}

  std::optional<uint64_t> send(const Source& source) override {
    if (source.device.type != kGpu.type) return std::nullopt;
    return out_.post(source);
  }
  void receive(uint64_t ticket, size_t, Device device, Arrived arrived) override {
    in_.redeem(ticket, device, std::move(arrived));
  }
  uint64_t undelivered() const override { return closed_ ? 0 : out_.unfinished.load(); }
  void trim(Time) override {}
  void close() override {
    closed_ = true;
    ++in_.closes;
  }

 private:
  Fabric &out_, &in_;
  std::atomic<bool> closed_ = false;
};

// An endpoint with one link, and one worker that reads it and drops its tasks.
struct Side {
  Side(int socket, Fabric& out, Fabric& in) {
    Route route{std::make_unique<TcpChannel>(Fd(socket))};
    route.carriers.push_back(std::make_unique<LateCarrier>(out, in));
    link = endpoint.add_link("the peer", std::move(route));
  }
  ~Side() {
    link->fail({Fault::closed, "the scenario is over"});
    endpoint.stop();
    worker.join();
  }

  void send(Kind kind, uint64_t id, std::string_view text, std::vector<Source> tensors = {}) {
    Patience patience;
    link->send({{.kind = kind, .id = id}, text, tensors}, patience);
  }
  void call(uint64_t id, Duration timeout = kPatience) {
    Patience patience(now() + timeout);
    link->start({{.kind = Kind::request, .id = id}}, false, patience);
  }
  MessagePtr receive(Duration timeout = kPatience) {
    Patience patience(now() + timeout);
    return link->receive(0, patience);
  }
  MessagePtr collect(uint64_t id) {
    Patience patience(now() + kPatience);
    return link->collect(id, patience);
  }

  Endpoint endpoint{1, 60s};
  std::shared_ptr<Link> link;
  std::thread worker{[this] {
    while (endpoint.take_task() || endpoint.wait_for_task(false)) {
    }
    endpoint.hub().scheduler.retire();
  }};
};

struct Scene {
  Scene() {
    int sockets[2];
    check(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    sender.emplace(sockets[0], fabric, back);
    receiver.emplace(sockets[1], back, fabric);
  }
  Fabric fabric, back;
  std::optional<Side> sender, receiver;
};

Source on(Device device, std::string_view text) {
  return {reinterpret_cast<const std::byte*>(text.data()), text.size(), {}, device};
}

std::string_view text_of(const Buffer& buffer) {
  return {reinterpret_cast<const char*>(buffer.data()), buffer.size()};
}

void carries_device_stream_and_event(Scene& scene) {
  Source tensor = on(kGpu, "late");
  tensor.stream = &scene;
  tensor.ready = std::make_shared<Marker>();
  auto waiting = std::async([&] { return scene.receiver->receive(); });
  scene.sender->send(Kind::stream, 0, "", {on({}, "bytes"), tensor});
  check(scene.fabric.await_ticket(0) == &scene);
  scene.fabric.finish(0);
  const MessagePtr message = waiting.get();
  check(text_of(message->tensors[0]) == "bytes" && text_of(message->tensors[1]) == "late");
  const Buffer& got = message->tensors[1];
  check(got.device.type == kGpu.type && got.device.index == 1 && got.ready == tensor.ready);
}

void keeps_order(Scene& scene) {
  scene.sender->send(Kind::stream, 0, "1", {on(kGpu, "a"), on(kGpu, "b")});
  scene.sender->send(Kind::stream, 0, "2");
  scene.sender->send(Kind::stream, 0, "3", {on(kGpu, "c")});
  for (const uint64_t ticket : {2, 1}) {
    scene.fabric.finish(ticket);
    check(fault_of([&] { scene.receiver->receive(10ms); }) == Fault::timeout);
  }
  scene.fabric.finish(0);
  std::string seen;
  for (int i = 0; i < 3; ++i) {
    const MessagePtr message = scene.receiver->receive();
    seen += message->payload;
    for (const Buffer& tensor : message->tensors) seen += text_of(tensor);
  }
  check(seen == "1ab23c");
}

void races_with_the_reader(Scene& scene) {
  constexpr uint64_t kMessages = 3000;
  std::jthread device([&] {
    for (uint64_t ticket = 0; ticket < kMessages; ++ticket) scene.fabric.finish(ticket);
  });
  for (uint64_t i = 0; i < kMessages; ++i) {
    const std::string text = std::to_string(i);
    scene.sender->send(Kind::stream, 0, "", {on(kGpu, text)});
    check(text_of(scene.receiver->receive()->tensors[0]) == text);
  }
}

void fails_while_pending(Scene& scene) {
  scene.receiver->call(5);
  scene.sender->send(Kind::stream, 0, "before");
  scene.sender->send(Kind::reply, 5, "", {on(kGpu, "a")});
  scene.sender->send(Kind::stream, 0, "behind");
  scene.fabric.await_ticket(0);
  scene.sender.reset();
  check(fault_of([&] { scene.receiver->collect(5); }) == Fault::peer_died);
  scene.fabric.finish(0);
  check(!scene.receiver->collect(5));
  check(scene.receiver->receive()->payload == "before");
  check(fault_of([&] { scene.receiver->receive(); }) == Fault::peer_died);
  scene.receiver.reset();
  check(scene.fabric.closes == 1);
}

void times_out_while_pending(Scene& scene) {
  scene.receiver->call(5, 20ms);
  scene.sender->send(Kind::reply, 5, "", {on(kGpu, "a")});
  scene.sender->send(Kind::stream, 0, "next");
  check(fault_of([&] { scene.receiver->collect(5); }) == Fault::timeout);
  scene.fabric.finish(0);
  check(scene.receiver->receive()->payload == "next");
}

void arrives_after_the_link_has_gone(Scene& scene) {
  scene.sender->send(Kind::stream, 0, "", {on(kGpu, "a")});
  scene.fabric.await_ticket(0);
  const std::weak_ptr<Link> link = scene.receiver->link;
  scene.receiver.reset();
  check(link.expired());
  scene.fabric.finish(0);
}

void leaving_waits_for_transfers(Scene& scene) {
  scene.sender->send(Kind::stream, 0, "", {on(kGpu, "last")});
  auto leaving = std::async([&] { scene.sender->endpoint.disconnect("done"); });
  check(leaving.wait_for(20ms) == std::future_status::timeout);
  scene.fabric.finish(0);
  leaving.get();
  check(text_of(scene.receiver->receive()->tensors[0]) == "last");
  check(fault_of([&] { scene.receiver->receive(); }) == Fault::peer_closed);
}

void refuses_a_device_without_a_carrier(Scene& scene) {
  try {
    scene.sender->send(Kind::stream, 0, "", {on(kGpu, "a"), on({10, 0}, "b")});
    check(false);
  } catch (const std::invalid_argument&) {
    scene.sender->send(Kind::stream, 0, "next");
  }
  check(scene.receiver->receive()->payload == "next");
  scene.fabric.finish(0);
}

const std::map<std::string_view, void (*)(Scene&)> kScenarios = {
    {"carries_device_stream_and_event", carries_device_stream_and_event},
    {"keeps_order", keeps_order},
    {"races_with_the_reader", races_with_the_reader},
    {"fails_while_pending", fails_while_pending},
    {"times_out_while_pending", times_out_while_pending},
    {"arrives_after_the_link_has_gone", arrives_after_the_link_has_gone},
    {"leaving_waits_for_transfers", leaving_waits_for_transfers},
    {"refuses_a_device_without_a_carrier", refuses_a_device_without_a_carrier},
};

}  // namespace

int main(int count, char** arguments) {
  check(count == 2);
  Scene scene;
  kScenarios.at(arguments[1])(scene);
}
