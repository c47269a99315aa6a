// A Python value on its way out (Packet) and on its way in (Parcel).
//
//     payload = records_size:u32 note_size:u32 records note value
//
// Arrays travel as the message's tensors, with one record each. Most values are *plain*: arrays,
// handles, scalars, short strings, and small trees of tuples, lists and dicts of these. They are
// encoded here in less time than pickle takes to start. Any other value is pickled by the Python
// layer, and the pickle is the message's last tensor. The note is a plain value that can be read
// without loading the rest.
#pragma once

#include <nanobind/nanobind.h>

#include <unordered_map>

#include "core/link.h"
#include "python/bytes.h"
#include "python/gil.h"

namespace stagewire::python {

class Packet {
 public:
  // Instances of this class, such as RRefs, are set aside for the Python layer to account for. So
  // are arrays on a GPU: both are *handles*.
  static inline nb::handle handle_type;

  bool set_plain(nb::handle value);
  void set_pickle(nb::bytes pickle);
  void set_note(nb::handle note);

  // Sets an array or a handle aside, once, and returns its number. Handles count down from -1.
  std::optional<int32_t> attach(nb::handle object);

  // Valid until the packet changes.
  Outgoing message(Kind kind, uint64_t id);

  void mark_sent(PythonPatience& patience) {
    if (until_sent.is_none()) return;
    patience.resume();
    until_sent.attr("clear")();
  }

  std::vector<nb::object> arrays, handles;
  nb::object until_sent = nb::none();
  uint64_t bytes_beside = 0;

 private:
  bool encode(nb::handle value, std::string& out, int depth);
  bool encode_container(nb::handle value, std::string& out, int depth);
  std::optional<int32_t> find(nb::handle object);

  std::unordered_map<PyObject*, int32_t> numbers_;  // filled once there are too many to scan
  std::vector<PyObject*> containers_;
  std::vector<Source> tensors_;
  nb::object pickle_;
  std::string records_, note_, value_, payload_;
};

class Parcel {
 public:
  explicit Parcel(Task task) : task(std::move(task)) {}
  Parcel(Parcel&&) = default;
  ~Parcel();

  nb::object note();
  nb::object pickle();  // None for a plain value
  nb::object plain(nb::handle handles);
  nb::object arrays();  // made on first use

  Task task;

 private:
  struct Sections {
    std::string_view records, note, value;
  };

  Message& message() const;
  Sections sections() const;
  nb::object decode(Cursor& cursor, nb::handle handles, int depth);

  nb::object arrays_;
  bool note_read_ = false;
};

}  // namespace stagewire::python
