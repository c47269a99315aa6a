#include "python/packet.h"

#include <algorithm>
#include <bit>

#include "python/decoder.h"
#include "python/encoder.h"

namespace stagewire::python {
namespace {

// A longer value travels as a tensor, which spares it a copy on each side.
constexpr size_t kLongestInPayload = size_t(32) << 10;

Source source_of(const void* data, size_t size) {
  if (size > kLargestTensor) throw nb::value_error("cannot send a value of over 1 TiB");
  return {static_cast<const std::byte*>(data), size};
}

}  // namespace

Packet::Packet(nb::handle value, nb::handle rules, nb::handle graded) {
  const nb::object rebuilt = Encoder(*this, value_, rules).encode(value);
  if (rebuilt && !graded.is_none()) graded.attr("extend")(rebuilt);
  for (const auto& [owner, source] : apart_) tensors_.push_back(source);
  if (value_.size() > kLongestInPayload) {
    tensors_.push_back(source_of(value_.view().data(), value_.size()));
  }
  if (tensors_.size() > kMostTensors) throw nb::value_error("too many strings for one message");
}

void Packet::set_note(nb::handle note) {
  note_.clear();
  Encoder(*this, note_, nb::none()).encode(note);
}

std::optional<int32_t> Packet::attach(nb::handle object) {
  const bool array = is_array(object);
  std::optional<Source> source = array ? export_array(object, records_) : std::nullopt;
  if (!source) {
    const bool is_handle =
        PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(handle_type.ptr()));
    if (!is_handle) {
      const std::optional<GpuArray> about = as_gpu_array(object);
      if (!about) return std::nullopt;
      add_to_group(object, *about);
    }
    handles.push_back(nb::borrow(object));
    return -int32_t(handles.size());
  }
  if (source->size > kLargestTensor) throw nb::value_error("cannot send an array of over 1 TiB");
  if (tensors_.size() + 1 == kMostTensors || records_.size() > kLargestPayload / 2) {
    throw nb::value_error("too many arrays for one message; send them in parts, or stack them");
  }
  tensors_.push_back(std::move(*source));
  arrays.push_back(nb::borrow(object));
  return int32_t(arrays.size() - 1);
}

void Packet::add_to_group(nb::handle array, const GpuArray& about) {
  auto group = std::ranges::find_if(gpu_arrays, [&](const GpuGroup& each) {
    return std::get<0>(each) == about.library && std::get<1>(each) == about.device;
  });
  if (group == gpu_arrays.end()) {
    group = gpu_arrays.insert(group, {about.library, about.device, {}, nb::list(), 0});
  }
  auto& [library, device, places, members, largest] = *group;
  places.push_back(handles.size());
  members.append(array);
  largest = std::max(largest, about.size);
}

// No Python code runs until the lists are empty, so an interrupt cannot leave one to be taken back.
void Packet::mark_sent(PythonPatience& patience) {
  if (unsent_.empty()) return;
  patience.resume();
  for (nb::list& things : unsent_) things.clear();
  if (!when_sent.is_none()) invoke(when_sent);
}

void Packet::set_apart(nb::object owner, const void* data, size_t size) {
  apart_.emplace_back(std::move(owner), source_of(data, size));
}

Outgoing Packet::message(Kind kind, uint64_t id) {
  const std::string_view value = value_.size() > kLongestInPayload ? "" : value_.view();
  const size_t size = 2 * sizeof(uint32_t) + records_.size() + note_.size() + value.size();
  if (size > kLargestPayload) throw nb::value_error("too many handles for one message");
  payload_.clear();
  payload_.reserve(size);
  put(payload_, uint32_t(records_.size()));
  put(payload_, uint32_t(note_.size()));
  payload_.append(records_).append(note_.view()).append(value);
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
  const std::string_view note = sections().note;
  return note.empty() ? nb::none() : Decoder(*this, note, nb::tuple(), nb::none()).decode();
}

nb::object Parcel::load(nb::handle handles, nb::handle find, nb::handle graded) {
  std::string_view bytes = sections().value;
  Buffer apart;
  if (bytes.empty()) {
    require(message().tensors.size() > nb::len(arrays()), "a message has no value");
    bytes = view_of(apart = std::move(message().tensors.back()));
  }
  Decoder decoder(*this, bytes, handles, find);
  nb::object value = decoder.decode();
  if (!graded.is_none() && !decoder.done()) graded.attr("extend")(decoder.decode());
  return value;
}

Buffer Parcel::take_apart(size_t index) {
  std::vector<Buffer>& tensors = message().tensors;
  index += nb::len(arrays());
  require(index < tensors.size() && tensors[index].size(), "a long string is not there");
  return std::move(tensors[index]);
}

nb::object Parcel::arrays() {
  if (arrays_) return arrays_;
  nb::list arrays;
  Cursor records(sections().records);
  for (Buffer& buffer : message().tensors) {
    if (records.rest().empty()) break;
    const Layout layout(records, buffer.size());
    try {
      arrays.append(import_array(layout, std::move(buffer)));
    } catch (const nb::python_error& error) {
      blame_peer(error);
      throw;
    }
  }
  require(records.rest().empty(), "a message describes more arrays than it has");
  return arrays_ = std::move(arrays);
}

}  // namespace stagewire::python
