// The failures that the transport reports. Each becomes one class of stagewire.errors.
#pragma once

#include <stdexcept>
#include <string>

namespace stagewire {

enum class Fault { timeout, peer_died, peer_silent, peer_closed, protocol, closed };

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& what) : std::runtime_error(what), fault(fault) {}
  Fault fault;
};

// Checks something that a peer sent.
inline void require(bool holds, const char* otherwise) {
  if (!holds) throw Error(Fault::protocol, otherwise);
}

}  // namespace stagewire
