// One participant: its links, the leader's reading loop, and the monitor thread.
//
// The monitor never touches Python. It keeps deadlines, heartbeats, backlogs and pools going even
// while another thread holds the interpreter's lock.
#pragma once

#include <map>
#include <thread>

#include "core/link.h"

namespace stagewire {

class Endpoint {
 public:
  Endpoint(size_t handlers, Duration longest_silence);
  ~Endpoint();

  Hub& hub() { return *hub_; }
  std::shared_ptr<Link> add_link(std::string peer, Route route);

  // A worker thread alternates between these. wait_for_task() returns false when it is to retire.
  std::optional<Task> take_task();
  bool wait_for_task(bool expect_more);

  // Says goodbye to every peer, and fails every link. Workers go on until stop(), to settle calls.
  void disconnect(const std::string& reason);
  void stop();

 private:
  struct HotLink {
    std::shared_ptr<Link> link;
    Time last_read;
  };

  std::vector<std::shared_ptr<Link>> links();
  void lead(bool expect_more);
  void poll(bool block);
  void cool(Time unless_read_since);
  void monitor();

  const std::shared_ptr<Hub> hub_;
  const Duration longest_silence_;

  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Link>> links_;
  uint64_t last_key_ = Hub::kBellKey;
  bool disconnected_ = false;

  // Held by the leader while it reads. Only stop() ever waits for it.
  std::mutex leading_;
  std::vector<HotLink> hot_;
  Time last_poll_{};

  std::atomic<bool> stopped_ = false;
  std::thread monitor_;
};

}  // namespace stagewire
