// Puts messages together from a channel's fragments, checking every length against its limit.
// Large pieces are read straight into the buffers that become the receiver's tensors.
#pragma once

#include <deque>
#include <unordered_map>

#include "channel/channel.h"
#include "core/message.h"
#include "memory/private_pool.h"

namespace stagewire {

// Used by one thread at a time.
class Reader {
 public:
  Reader(Channel& channel, std::span<const std::unique_ptr<Carrier>> carriers, PrivatePool& pool);
  ~Reader();

  // Reads once, without waiting. Returns the number of bytes that came.
  size_t read();
  // The next whole message, in the order in which their last fragments came, or null.
  MessagePtr pop();
  // Whether the rest of some message is on its way.
  bool midway() const { return current_ || !paused_.empty(); }
  void drop_unfinished();

 private:
  struct Assembly;

  void parse(std::span<const std::byte> bytes);
  void begin_fragment();
  void advance(size_t size);
  bool next_piece(Assembly& assembly);
  void continue_payload(Assembly& assembly);
  void begin_tensor(Assembly& assembly);

  Channel& channel_;
  const std::span<const std::unique_ptr<Carrier>> carriers_;
  PrivatePool& pool_;

  FragmentHeader fragment_{};
  size_t header_bytes_ = 0;  // of `fragment_`, while between fragments
  size_t fragment_left_ = 0;
  std::unique_ptr<Assembly> current_;  // set exactly while fragment_left_ > 0
  std::unordered_map<uint32_t, std::unique_ptr<Assembly>> paused_;
  std::deque<MessagePtr> finished_;
  std::byte staging_[32 << 10];
};

}  // namespace stagewire
