// A Python value on its way out (Packet) and on its way in (Parcel).
//
//     payload = records_size:u32 note_size:u32 records note value
//     tensors = array* string* value?
//
// Each array has a record. Long strings follow the arrays, so that only the channel copies them on
// the way out. A long value is the last tensor, and its place in the payload is empty. The note is
// a *plain* value, made of built-in types alone, that can be read without loading the rest.
#pragma once

#include <nanobind/nanobind.h>

#include <tuple>

#include "core/link.h"
#include "python/arrays.h"
#include "python/bytes.h"
#include "python/gil.h"

namespace stagewire::python {

class Packet {
 public:
  // Instances of this class, such as RRefs, are set aside for the Python layer to account for. So
  // are arrays on a GPU: both are *handles*.
  static inline nb::handle handle_type;

  // `graded`, unless None, receives what Encoder::encode() returns.
  Packet(nb::handle value, nb::handle rules, nb::handle graded);
  void set_note(nb::handle note);

  // Sets a plain array or a handle aside, and returns its number. Handles count down from -1.
  std::optional<int32_t> attach(nb::handle object);
  // `owner` keeps the bytes where they are.
  void set_apart(nb::object owner, const void* data, size_t size);

  // Valid until the packet changes.
  Outgoing message(Kind kind, uint64_t id);

  void hold_until_sent(nb::list things) { unsent_.push_back(std::move(things)); }
  void mark_sent(PythonPatience& patience);

  // The handles of one library on one GPU: the library's name, the device, their places among the
  // handles, the arrays themselves, and the size of the largest.
  using GpuGroup = std::tuple<std::string_view, int, std::vector<size_t>, nb::list, size_t>;

  std::vector<nb::object> arrays, handles;
  std::vector<GpuGroup> gpu_arrays;
  nb::object when_sent = nb::none();
  uint64_t bytes_beside = 0;

 private:
  void add_to_group(nb::handle array, const GpuArray& about);

  std::vector<nb::list> unsent_;
  std::vector<Source> tensors_;
  std::vector<std::pair<nb::object, Source>> apart_;
  Output note_, value_;
  std::string records_, payload_;
};

class Parcel {
 public:
  explicit Parcel(Task task) : task(std::move(task)) {}
  Parcel(Parcel&&) = default;
  ~Parcel();

  nb::object note();
  // Once only: the memory of long strings, and of a long value, is given back as they are read.
  nb::object load(nb::handle handles, nb::handle find, nb::handle graded);
  nb::object arrays();  // made on first use
  Buffer take_apart(size_t index);

  Task task;

 private:
  struct Sections {
    std::string_view records, note, value;
  };

  Message& message() const;
  Sections sections() const;

  nb::object arrays_;
  bool note_read_ = false;
};

inline std::string_view view_of(const Buffer& buffer) {
  return {reinterpret_cast<const char*>(buffer.data()), buffer.size()};
}

}  // namespace stagewire::python
