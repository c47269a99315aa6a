// Messages as the layers above see them: a small payload and any number of tensors.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/wire.h"

namespace stagewire {

struct Outgoing {
  MessageHeader header;  // the sizes are filled in on sending
  std::string_view payload = {};
  std::span<const Source> tensors = {};

  uint64_t cost() const {
    uint64_t total = kOverhead + payload.size() + header.beside();
    for (const Source& tensor : tensors) total += kOverhead + tensor.size;
    return total;
  }
};

struct Message {
  MessageHeader header;
  std::string payload;
  std::vector<Buffer> tensors;
  uint64_t cost = 0;  // equals the sender's Outgoing::cost()
};

using MessagePtr = std::unique_ptr<Message>;

}  // namespace stagewire
