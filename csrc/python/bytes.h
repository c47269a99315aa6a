// Writing and reading the fields of a payload.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>
#include <string>
#include <string_view>

#include "error.h"

namespace stagewire::python {

template <class Field>
void put(std::string& out, const Field& field) {
  out.append(reinterpret_cast<const char*>(&field), sizeof field);
}

// Returns make(), which builds objects as a peer described them. If Python or a library refuses
// the description, the peer is at fault.
template <class Make>
nanobind::object as_described(Make make) {
  try {
    return make();
  } catch (const nanobind::python_error& error) {
    const bool ours = error.matches(PyExc_MemoryError) || error.matches(PyExc_ImportError);
    if (ours || !error.matches(PyExc_Exception)) throw;
    const nanobind::str why(error.value());
    throw Error(Fault::protocol, std::string("a value cannot be built as sent: ") + why.c_str());
  }
}

class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  std::string_view take(size_t size) {
    require(size <= rest_.size(), "a payload is cut short");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <class Field>
  Field get() {
    Field field;
    std::memcpy(&field, take(sizeof field).data(), sizeof field);
    return field;
  }

  std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

}  // namespace stagewire::python
