// The Python face of the transport. src/stagewire/_native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "channel/ring_channel.h"
#include "channel/shared_carrier.h"
#include "channel/tcp_channel.h"
#include "core/endpoint.h"
#include "python/gil.h"
#include "python/gpu.h"
#include "python/packet.h"

namespace stagewire::python {
namespace {

using namespace nb::literals;

// By Fault. They are looked up at import, since nothing can be while the interpreter is ending.
constexpr const char* kErrorNames[] = {"CallTimeoutError", "PeerDiedError", "PeerSilentError",
                                       "PeerClosedError",  "ProtocolError", "ClosedError"};
nb::handle error_classes[std::size(kErrorNames)];

nb::object to_python(const Error& error) {
  const std::string_view what = error.what();
  const nb::object text =
      nb::steal(PyUnicode_DecodeUTF8(what.data(), Py_ssize_t(what.size()), "replace"));
  return error_classes[size_t(error.fault)](text);
}

void translate(const std::exception_ptr& thrown, void*) {
  nb::object exception;
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    exception = to_python(error);
  } catch (const std::system_error& error) {
    exception = nb::handle(PyExc_OSError)(error.code().value(), error.what());
  }
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
}

void refuse_in_child(bool inherited) {
  if (inherited) {
    throw Error(Fault::closed,
                "a forked child cannot use its parent's connections; make the call in the parent");
  }
}

Link& usable(Link& link) {
  refuse_in_child(link.inherited());
  return link;
}

// A forked child has none of the endpoint's threads, and perhaps some of their locks.
class OwnedEndpoint {
 public:
  OwnedEndpoint(size_t handlers, double longest_silence)
      : endpoint_(new Endpoint(handlers, Duration(int64_t(std::min(longest_silence, 1e9) * 1e9)))) {
  }
  OwnedEndpoint(const OwnedEndpoint&) = delete;
  ~OwnedEndpoint() {
    if (!inherited()) delete endpoint_;
  }

  bool inherited() const { return endpoint_->hub().born.inherited(); }
  Endpoint* operator->() const {
    refuse_in_child(inherited());
    return endpoint_;
  }

 private:
  Endpoint* endpoint_;
};

// One direction of a same-host link, until an endpoint takes it.
struct SharedMemory {
  Region region;
  Bell bell;
};

Route shared_route(Hub& hub, Fd socket, SharedMemory& out, SharedMemory& in) {
  auto arena = std::make_shared<Arena>(std::move(out.region));
  auto leases = std::make_shared<Leases>(std::move(in.region));
  Route route{std::make_unique<RingChannel>(
      std::move(socket), RingChannel::Way{{arena, &arena->region().control()}, std::move(out.bell)},
      RingChannel::Way{{leases, &leases->region().control()}, std::move(in.bell)})};
  route.carriers.push_back(std::make_unique<SharedCarrier>(arena, leases, hub.pool));
  return route;
}

void send(Link& link, Packet& packet, Kind kind, uint64_t id, double timeout = INFINITY) {
  const Outgoing message = packet.message(kind, id);
  PythonPatience patience(timeout);
  usable(link).send(message, patience);
  packet.mark_sent(patience);
}

std::optional<Parcel> parcel_of(Link& link, MessagePtr message) {
  if (!message) return std::nullopt;
  return Parcel({Task::Type::settled, link.shared_from_this(), std::move(message)});
}

std::optional<Parcel> call(Link& link, uint64_t id, Packet& packet, double timeout) {
  const Outgoing request = packet.message(Kind::request, id);
  PythonPatience patience(timeout);
  usable(link).start(request, false, patience);
  try {
    packet.mark_sent(patience);
    return parcel_of(link, link.collect(id, patience));
  } catch (const std::exception&) {
    link.forget(id);
    throw;
  }
}

std::optional<Parcel> next_task(OwnedEndpoint& endpoint, bool expect_more) {
  for (;;) {
    if (std::optional<Task> task = endpoint->take_task()) return Parcel(std::move(*task));
    PythonPatience patience;
    patience.before_delay();
    if (!endpoint->wait_for_task(expect_more)) return std::nullopt;
  }
}

void bind_values(nb::module_& module) {
  nb::dict slots;
  slots["__slots__"] = nb::tuple();
  slots["__module__"] = "stagewire._native";
  Packet::handle_type =
      nb::handle(reinterpret_cast<PyObject*>(&PyType_Type))("Handle", nb::tuple(), slots).release();
  module.attr("Handle") = Packet::handle_type;

  nb::class_<Packet>(module, "Packet")
      .def(nb::init<nb::handle, nb::handle, nb::handle>(), nb::arg().none(), nb::arg(),
           nb::arg().none())
      .def("set_note", &Packet::set_note)
      .def_ro("arrays", &Packet::arrays)
      .def_ro("handles", &Packet::handles)
      .def_ro("gpu_arrays", &Packet::gpu_arrays)
      .def("hold_until_sent", &Packet::hold_until_sent)
      .def_rw("when_sent", &Packet::when_sent)
      .def_rw("bytes_beside", &Packet::bytes_beside);

  nb::class_<Parcel>(module, "Parcel")
      .def_prop_ro("type", [](Parcel& self) { return int(self.task.type); })
      .def_prop_ro("id", [](Parcel& self) { return self.task.id; })
      .def_prop_ro("link_key", [](Parcel& self) { return self.task.link->key(); })
      .def_prop_ro("failed",
                   [](Parcel& self) {
                     return self.task.message && self.task.message->header.kind == Kind::failure;
                   })
      .def_prop_ro("note", &Parcel::note)
      .def_prop_ro("arrays", &Parcel::arrays)
      .def("load", &Parcel::load, nb::arg(), nb::arg(), nb::arg().none())
      .def("resume",
           [](Parcel& self) { usable(*self.task.link).resume(self.task.id, self.task.depth); })
      .def("reply", [](Parcel& self, Packet& packet, bool failed) {
        send(*self.task.link, packet, failed ? Kind::failure : Kind::reply, self.task.id);
      });
  module.attr("REQUEST") = int(Task::Type::request);
  module.attr("RESUMED") = int(Task::Type::resumed);
  module.attr("SETTLED") = int(Task::Type::settled);
  module.attr("NOTICE") = int(Task::Type::notice);
  module.attr("STRAY") = int(Task::Type::stray);
  module.attr("LOST") = int(Task::Type::lost);
}

void bind_link(nb::module_& module) {
  nb::class_<Link>(module, "Link")
      .def_prop_ro("key", &Link::key)
      .def("call", call)
      .def("start",
           [](Link& self, uint64_t id, Packet& packet, double timeout, bool announce) {
             const Outgoing request = packet.message(Kind::request, id);
             PythonPatience patience(timeout);
             usable(self).start(request, announce, patience);
             packet.mark_sent(patience);
           })
      .def("collect",
           [](Link& self, uint64_t id, double timeout) {
             PythonPatience patience(timeout);
             return parcel_of(self, usable(self).collect(id, patience));
           })
      .def("settled", [](Link& self, uint64_t id) { return usable(self).settled(id); })
      .def(
          "forget", [](Link& self, uint64_t id, bool wanted) { usable(self).forget(id, wanted); },
          "id"_a, "wanted"_a = false)
      .def("notify", [](Link& self, Packet& packet) { send(self, packet, Kind::notice, 0); })
      .def("put", [](Link& self, uint64_t tag, Packet& packet,
                     double timeout) { send(self, packet, Kind::stream, tag, timeout); })
      .def("get",
           [](Link& self, uint64_t tag, double timeout) {
             PythonPatience patience(timeout);
             return parcel_of(self, usable(self).receive(tag, patience));
           })
      .def("failure",
           [](Link& self) {
             const std::optional<Error> failure = usable(self).failure();
             return failure ? to_python(*failure) : nb::none();
           })
      .def("counts", [](Link& self) {
        const Link::Counts counts = usable(self).counts();
        nb::dict result;
        result["calls_sent"] = counts.calls_sent;
        result["calls_received"] = counts.calls_received;
        result["calls_pending"] = counts.calls_pending;
        result["calls_answered"] = counts.calls_answered;
        result["lending_received"] = counts.lending_received;
        result["bytes_sent"] = counts.bytes_sent;
        result["bytes_received"] = counts.bytes_received;
        return result;
      });
}

void bind_endpoint(nb::module_& module) {
  nb::class_<SharedMemory>(module, "SharedMemory")
      .def_static("create",
                  [](size_t bytes) { return SharedMemory{Region::create(bytes), Bell()}; })
      .def_static("attach",
                  [](int memory, int bell) {
                    return SharedMemory{Region::attach(Fd::duplicate(memory)),
                                        Bell(Fd::duplicate(bell))};
                  })
      .def_prop_ro("descriptors",
                   [](SharedMemory& self) { return std::pair(self.region.fd(), self.bell.fd()); });

  nb::class_<OwnedEndpoint>(module, "Endpoint")
      .def(nb::init<size_t, double>(), "handlers"_a, "longest_silence"_a)
      .def_prop_ro("inherited", &OwnedEndpoint::inherited)
      .def("add_tcp_link",
           [](OwnedEndpoint& self, std::string peer, int socket) {
             return self->add_link(peer, {std::make_unique<TcpChannel>(Fd::duplicate(socket))});
           })
      .def("add_shared_link",
           [](OwnedEndpoint& self, std::string peer, int socket, SharedMemory& out,
              SharedMemory& in) {
             return self->add_link(peer, shared_route(self->hub(), Fd::duplicate(socket), out, in));
           })
      .def("next_task", next_task)
      .def("claim_spare", [](OwnedEndpoint& self) { return self->hub().scheduler.claim_spare(); })
      .def("spare_failed", [](OwnedEndpoint& self) { self->hub().scheduler.spare_failed(); })
      .def("running_requests",
           [](OwnedEndpoint& self) { return self->hub().scheduler.running_requests(); })
      .def("retire", [](OwnedEndpoint& self) { self->hub().scheduler.retire(); })
      .def("disconnect",
           [](OwnedEndpoint& self, const std::string& reason) {
             PythonPatience patience;
             patience.before_delay();
             self->disconnect(reason);
           })
      .def("stop", [](OwnedEndpoint& self) { self->stop(); });

  module.def("begin_blocking", Scheduler::begin_blocking);
  module.def("end_blocking", Scheduler::end_blocking);
  module.def("pool_use", [] {
    nb::dict result;
    result["cached_bytes"] = BlockCache::bytes_in_process();
    result["shared_tensors"] = Leases::count_in_process();
    return result;
  });
}

}  // namespace
}  // namespace stagewire::python

NB_MODULE(_native, module) {
  using namespace stagewire::python;
  // Daemon threads still hold objects when the interpreter ends.
  nb::set_leak_warnings(false);
  const nb::module_ errors = nb::module_::import_("stagewire.errors");
  for (size_t i = 0; i < std::size(kErrorNames); ++i) {
    error_classes[i] = nb::getattr(errors, kErrorNames[i]).release();
  }
  nb::register_exception_translator(translate);
  bind_values(module);
  bind_link(module);
  bind_endpoint(module);
  bind_gpu(module);
}
