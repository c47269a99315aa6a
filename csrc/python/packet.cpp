#include "python/packet.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <bit>

#include "python/arrays.h"

namespace stagewire::python {
namespace {

enum class Tag : uint8_t {
  none,
  yes,
  no,
  integer,
  real,
  text,
  bytes,
  tuple,
  list,
  dict,
  attachment
};

// Past these, pickle's memo starts to matter: a value that is repeated must not be sent each time.
constexpr int kDeepest = 12;
constexpr size_t kLongestValue = size_t(64) << 10;
constexpr size_t kMostContainers = 256;
constexpr size_t kFewAttachments = 8;

nb::object made(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

bool put_string(std::string& out, Tag tag, const char* data, Py_ssize_t size) {
  if (size_t(size) > kLongestValue) return false;
  put(out, tag);
  put(out, uint32_t(size));
  out.append(data, size_t(size));
  return true;
}

bool put_text(std::string& out, PyObject* text) {
  Py_ssize_t size;
  if (const char* data = PyUnicode_AsUTF8AndSize(text, &size)) {
    return put_string(out, Tag::text, data, size);
  }
  PyErr_Clear();  // A lone surrogate, which only pickle can carry.
  return false;
}

}  // namespace

bool Packet::set_plain(nb::handle value) { return encode(value, value_, 0); }

void Packet::set_pickle(nb::bytes pickle) {
  tensors_.push_back({static_cast<const std::byte*>(pickle.data()), pickle.size()});
  pickle_ = std::move(pickle);
}

void Packet::set_note(nb::handle note) {
  note_.clear();
  if (!encode(note, note_, 0)) throw nb::type_error("a note must be a plain value");
}

bool Packet::encode(nb::handle value, std::string& out, int depth) {
  PyObject* object = value.ptr();
  // A note may be as long as it needs to be, since it has no other way to travel.
  if (&out == &value_ && out.size() > kLongestValue) return false;
  if (object == Py_None || PyBool_Check(object)) {
    put(out, object == Py_None ? Tag::none : object == Py_True ? Tag::yes : Tag::no);
  } else if (PyTuple_CheckExact(object) || PyList_CheckExact(object) || PyDict_CheckExact(object)) {
    return depth < kDeepest && encode_container(value, out, depth + 1);
  } else if (PyUnicode_CheckExact(object)) {
    return put_text(out, object);
  } else if (PyLong_CheckExact(object)) {
    int overflow;
    put(out, Tag::integer);
    put(out, int64_t(PyLong_AsLongLongAndOverflow(object, &overflow)));
    return !overflow;
  } else if (PyFloat_CheckExact(object)) {
    put(out, Tag::real);
    put(out, PyFloat_AS_DOUBLE(object));
  } else if (PyBytes_CheckExact(object)) {
    return put_string(out, Tag::bytes, PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object));
  } else if (const auto number = attach(value)) {
    put(out, Tag::attachment);
    put(out, *number);
  } else {
    return false;
  }
  return true;
}

bool Packet::encode_container(nb::handle value, std::string& out, int depth) {
  PyObject* object = value.ptr();
  if (!PyTuple_CheckExact(object)) {
    // Only pickle can say that a list or a dict is the same one as before.
    if (containers_.size() == kMostContainers || std::ranges::count(containers_, object))
      return false;
    containers_.push_back(object);
  }
  if (&out == &value_ && nb::len(value) > kLongestValue) return false;
  const bool is_dict = PyDict_CheckExact(object);
  // A snapshot: asking torch about a tensor lets other threads run, and they might change these.
  const nb::object items = made(is_dict ? PyDict_Copy(object) : PySequence_Tuple(object));
  put(out, is_dict ? Tag::dict : PyList_CheckExact(object) ? Tag::list : Tag::tuple);
  put(out, uint32_t(nb::len(items)));
  if (is_dict) {
    for (const auto [key, item] : nb::borrow<nb::dict>(items)) {
      if (!encode(key, out, depth) || !encode(item, out, depth)) return false;
    }
    return true;
  }
  for (nb::handle item : nb::borrow<nb::tuple>(items)) {
    if (!encode(item, out, depth)) return false;
  }
  return true;
}

std::optional<int32_t> Packet::find(nb::handle object) {
  if (!numbers_.empty()) {
    const auto found = numbers_.find(object.ptr());
    return found == numbers_.end() ? std::nullopt : std::optional(found->second);
  }
  const bool index_them = arrays.size() + handles.size() >= kFewAttachments;
  std::optional<int32_t> found;
  for (auto number = -int32_t(handles.size()); number < int32_t(arrays.size()); ++number) {
    const nb::handle known = number < 0 ? handles[size_t(~number)] : arrays[size_t(number)];
    if (known.is(object)) found = number;
    if (index_them) numbers_[known.ptr()] = number;
  }
  return found;
}

std::optional<int32_t> Packet::attach(nb::handle object) {
  const bool array = is_array(object);
  if (!array &&
      !PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(handle_type.ptr())) &&
      !is_gpu_array(object)) {
    return std::nullopt;
  }
  if (const auto number = find(object)) return number;
  std::optional<Source> source = array ? export_array(object, records_) : std::nullopt;
  if (array && !source && !is_gpu_array(object)) return std::nullopt;
  const int32_t number = source ? int32_t(arrays.size()) : ~int32_t(handles.size());
  if (source) {
    if (source->size > kLargestTensor) throw nb::value_error("cannot send an array of over 1 TiB");
    if (tensors_.size() + 1 == kMostTensors || records_.size() > kLargestPayload / 2) {
      throw nb::value_error("too many arrays for one message; send them in parts, or stack them");
    }
    tensors_.push_back(std::move(*source));
  }
  (source ? arrays : handles).push_back(nb::borrow(object));
  if (!numbers_.empty()) numbers_[object.ptr()] = number;
  return number;
}

Outgoing Packet::message(Kind kind, uint64_t id) {
  const size_t size = 2 * sizeof(uint32_t) + records_.size() + note_.size() + value_.size();
  if (size > kLargestPayload) throw nb::value_error("too many handles for one message");
  payload_.clear();
  payload_.reserve(size);
  put(payload_, uint32_t(records_.size()));
  put(payload_, uint32_t(note_.size()));
  payload_.append(records_).append(note_).append(value_);
  const auto bits = uint8_t(kind == Kind::request ? std::bit_width(bytes_beside / 2) : 0);
  const MessageHeader header{
      .kind = kind, .lends = !handles.empty(), .large = std::min(bits, kMostBesideBits), .id = id};
  return {header, payload_, tensors_};
}

// An interrupt can come between a reply's return and its reading. Its loans must still end.
Parcel::~Parcel() {
  if (!task.message || task.type != Task::Type::settled || note_read_) return;
  if (!task.link->inherited()) task.link->drop_reply(std::move(task.message));
}

Message& Parcel::message() const {
  if (!task.message) throw nb::value_error("this task has no message");
  return *task.message;
}

Parcel::Sections Parcel::sections() const {
  Cursor cursor(message().payload);
  const auto records_size = cursor.get<uint32_t>();
  const auto note_size = cursor.get<uint32_t>();
  return {cursor.take(records_size), cursor.take(note_size), cursor.rest()};
}

nb::object Parcel::note() {
  note_read_ = true;
  Cursor cursor(sections().note);
  if (cursor.rest().empty()) return nb::none();
  return as_described([&] { return decode(cursor, nb::tuple(), 0); });
}

nb::object Parcel::pickle() {
  if (!sections().value.empty()) return nb::none();
  require(!message().tensors.empty(), "a message has no value");
  Buffer buffer = std::move(message().tensors.back());
  if (buffer.size() <= kLongestValue) return nb::bytes(buffer.data(), buffer.size());
  const std::byte* data = buffer.data();
  const size_t size = buffer.size();
  return nb::ndarray<nb::memview, const uint8_t>(data, {size}, owner_of(std::move(buffer))).cast();
}

nb::object Parcel::plain(nb::handle handles) {
  Cursor cursor(sections().value);
  return as_described([&] { return decode(cursor, handles, 0); });
}

nb::object Parcel::arrays() {
  if (arrays_) return arrays_;
  nb::list arrays;
  Cursor records(sections().records);
  for (Buffer& buffer : message().tensors) {
    if (records.rest().empty()) break;
    const Layout layout(records, buffer.size());
    arrays.append(as_described([&] { return import_array(layout, std::move(buffer)); }));
  }
  require(records.rest().empty(), "a message describes more arrays than it has");
  return arrays_ = std::move(arrays);
}

nb::object Parcel::decode(Cursor& cursor, nb::handle handles, int depth) {
  switch (const auto tag = cursor.get<Tag>()) {
    case Tag::none:
      return nb::none();
    case Tag::yes:
    case Tag::no:
      return nb::bool_(tag == Tag::yes);
    case Tag::integer:
      return made(PyLong_FromLongLong(cursor.get<int64_t>()));
    case Tag::real:
      return made(PyFloat_FromDouble(cursor.get<double>()));
    case Tag::text:
    case Tag::bytes: {
      const std::string_view text = cursor.take(cursor.get<uint32_t>());
      const auto make = tag == Tag::text ? PyUnicode_FromStringAndSize : PyBytes_FromStringAndSize;
      return made(make(text.data(), Py_ssize_t(text.size())));
    }
    case Tag::tuple:
    case Tag::list:
    case Tag::dict: {
      const auto size = cursor.get<uint32_t>();
      require(depth < kDeepest && size <= cursor.rest().size(), "a value is too deep or too long");
      nb::object whole = made(tag == Tag::dict   ? PyDict_New()
                              : tag == Tag::list ? PyList_New(size)
                                                 : PyTuple_New(size));
      for (uint32_t i = 0; i < size; ++i) {
        nb::object item = decode(cursor, handles, depth + 1);
        if (tag == Tag::dict) {
          whole[item] = decode(cursor, handles, depth + 1);
        } else {
          PySequence_Fast_ITEMS(whole.ptr())[i] = item.release().ptr();
        }
      }
      return whole;
    }
    case Tag::attachment: {
      const auto number = cursor.get<int32_t>();
      const nb::object among = number < 0 ? nb::borrow(handles) : arrays();
      const auto index = size_t(number < 0 ? ~number : number);
      require(index < nb::len(among), "a value refers to an array or handle that is not there");
      return among[index];
    }
  }
  throw Error(Fault::protocol, "a value is of no known type");
}

}  // namespace stagewire::python
