#include "python/gpu.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "gpu/copier.h"
#include "python/arrays.h"
#include "python/gil.h"

namespace stagewire::python {
namespace {

// Tensors. Their layouts are a run of `size:u64 record`.

Layout next_layout(Cursor& layouts, size_t& size) {
  size = layouts.get<uint64_t>();
  return {layouts, size};
}

nb::object tuple_of(const int64_t* numbers, Py_ssize_t count) {
  nb::object tuple = checked(PyTuple_New(count));
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(numbers[i]).release().ptr());
  }
  return tuple;
}

// From torch's own allocator, which alone lets `record_stream` protect a tensor.
nb::object allocate(const Layout& layout, nb::handle empty_strided, nb::handle device) {
  static const nb::handle names = nb::make_tuple(interned("dtype"), interned("device")).release();
  const nb::object shape = tuple_of(layout.shape, layout.head.ndim),
                   strides = tuple_of(layout.strides, layout.head.ndim);
  PyObject* arguments[] = {shape.ptr(), strides.ptr(), torch_dtype(layout.head.dtype).ptr(),
                           device.ptr()};
  return api(PyObject_Vectorcall, empty_strided.ptr(), arguments, size_t(2), names.ptr());
}

uintptr_t address_of(nb::handle tensor) {
  const DlTensor view = view_tensor(tensor);
  return uintptr_t(view.data) + view.byte_offset;
}

nb::tuple describe_tensors(nb::list tensors, nb::handle empty_strided) {
  std::string layouts, record;
  Pieces pieces;
  nb::list copies;
  for (const nb::handle tensor : tensors) {
    record.clear();
    const Source source = describe_tensor(tensor, view_tensor(tensor), record);
    put(layouts, uint64_t(source.size));
    layouts += record;
    if (source.grid.empty()) {
      pieces.add(uintptr_t(source.data), source.size);
      continue;
    }
    Cursor cursor(record);
    const nb::object device = tensor.attr("device");
    const nb::object dense = allocate(Layout(cursor, source.size), empty_strided, device);
    invoke(nb::getattr(dense, "copy_"), invoke(nb::getattr(tensor, "detach")));
    pieces.add(address_of(dense), source.size);
    copies.append(dense);
  }
  return nb::make_tuple(nb::bytes(layouts.data(), layouts.size()), std::move(pieces), copies);
}

std::pair<nb::list, Pieces> make_tensors(nb::bytes layouts, nb::handle empty_strided,
                                         nb::handle device) {
  nb::list tensors;
  Pieces pieces;
  for (Cursor cursor({layouts.c_str(), layouts.size()}); !cursor.rest().empty();) {
    size_t size;
    const Layout layout = next_layout(cursor, size);
    const nb::object tensor = allocate(layout, empty_strided, device);
    pieces.add(address_of(tensor), size);
    tensors.append(with_grad_flag(tensor, layout));
  }
  return {std::move(tensors), std::move(pieces)};
}

nb::object tensor_over(nb::bytes layouts, nb::handle from_dlpack, uintptr_t address, int device,
                       nb::handle owner) {
  Cursor cursor({layouts.c_str(), layouts.size()});
  size_t size;
  const Layout layout = next_layout(cursor, size);
  const nb::object memory =
      nb::ndarray<nb::array_api>(reinterpret_cast<void*>(address), layout.head.ndim,
                                 reinterpret_cast<const size_t*>(layout.shape), owner,
                                 layout.strides, layout.head.dtype, Device::kCuda, device)
          .cast(nb::rv_policy::reference);
  if (!memory) throw nb::python_error();
  // The capsule, since torch would otherwise order streams that are in order already.
  return with_grad_flag(invoke(from_dlpack, invoke(nb::getattr(memory, "__dlpack__"))), layout);
}

// Copies

// `driver` is a `stagewire.cuda.Driver`.
class PythonCopier {
 public:
  PythonCopier(nb::object driver, uintptr_t context)
      : driver_(std::move(driver)), copier_(functions_of(driver_), context) {}

  template <Copier::Way way>
  void copy(const Pieces& pieces, uintptr_t buffer, uintptr_t stream, uintptr_t gather) const {
    run([&] { copier_.copy(way, pieces, buffer, stream, gather); });
  }

  void write(uintptr_t word, uint32_t value, uintptr_t stream) const {
    run([&] { copier_.write(word, value, stream); });
  }

 private:
  static Driver functions_of(nb::handle driver) {
    Driver found;
    const auto find = [&]<class Function>(Function& function, const char* name) {
      function = Function(nb::cast<uintptr_t>(driver.attr("address_of")(name)));
    };
    find(found.cuCtxPushCurrent, "cuCtxPushCurrent");
    find(found.cuCtxPopCurrent, "cuCtxPopCurrent");
    find(found.cuMemcpyAsync, "cuMemcpyAsync");
    find(found.cuLaunchKernel, "cuLaunchKernel");
    find(found.cuStreamWriteValue32, "cuStreamWriteValue32");
    return found;
  }

  // The driver may wait for room in a stream's queue, or for a thread that frees memory.
  void run(auto calls) const {
    try {
      PythonPatience patience;
      patience.before_delay();
      calls();
    } catch (const DriverError& failed) {
      const nb::object error = driver_.attr("error")(failed.function, failed.result);
      PyErr_SetObject(error.type().ptr(), error.ptr());
      throw nb::python_error();
    }
  }

  nb::object driver_;
  Copier copier_;
};

}  // namespace

void bind_gpu(nb::module_& module) {
  nb::class_<Pieces>(module, "Pieces")
      .def("__init__",
           [](Pieces* self, const std::vector<std::pair<uintptr_t, size_t>>& spans) {
             new (self) Pieces;
             for (const auto& [address, size] : spans) self->add(address, size);
           })
      .def_prop_ro("size", &Pieces::size)
      .def("chunks",
           [](const Pieces& self, size_t length) {
             if (!length) throw nb::value_error("a chunk cannot be empty");
             return self.chunks(length);
           })
      .def("fill_from", [](const Pieces& self, uintptr_t source) {
        PythonPatience patience;
        patience.before_delay();
        self.fill_from(source);
      });

  nb::class_<PythonCopier>(module, "Copier")
      .def(nb::init<nb::object, uintptr_t>())
      .def("pack", &PythonCopier::copy<Copier::Way::pack>)
      .def("unpack", &PythonCopier::copy<Copier::Way::unpack>)
      .def("write", &PythonCopier::write);

  module.def("describe_tensors", describe_tensors);
  module.def("make_tensors", make_tensors);
  module.def("tensor_over", tensor_over);
}

}  // namespace stagewire::python
