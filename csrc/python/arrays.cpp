#include "python/arrays.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/wire.h"
#include "python/calls.h"

namespace stagewire::python {
namespace {

using nb::dlpack::dtype_code;

// The parts of DLPack 1.x that nanobind does not declare, as its specification lays them out.
struct ManagedTensor {
  uint32_t major, minor;
  void* context;
  void (*deleter)(ManagedTensor*);
  uint64_t flags;
  DlTensor tensor;
};

struct ExchangeTable {
  uint32_t major, minor;
  const ExchangeTable* older;
  void* allocate;
  void* managed_from_object;
  int (*managed_to_object)(ManagedTensor*, PyObject**);
  int (*view_of_object)(PyObject*, DlTensor*);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

// References that are kept for the life of the process, so no destructor outlives the interpreter.
struct Torch {
  explicit Torch(nb::handle module)
      : tensor_type(nb::object(module.attr("Tensor")).release()),
        int8(nb::object(module.attr("int8")).release()),
        uint8(nb::object(module.attr("uint8")).release()),
        table(static_cast<const ExchangeTable*>(
            PyCapsule_GetPointer(nb::object(tensor_type.attr("__dlpack_c_exchange_api__")).ptr(),
                                 "dlpack_exchange_api"))) {
    if (!table) throw nb::python_error();
    while (table && table->major != 1) table = table->older;
    if (!table) throw nb::import_error("this torch does not speak DLPack 1; upgrade Stagewire");
  }

  nb::handle tensor_type, int8, uint8;
  const ExchangeTable* table;
  nb::handle is_neg = interned("is_neg"), is_conj = interned("is_conj"), dtype = interned("dtype"),
             requires_grad = interned("requires_grad"), attributes = interned("__dict__"),
             storage_offset = interned("storage_offset");
};

std::optional<Torch> torch;
nb::handle ndarray_type;

Torch& loaded_torch() {
  if (!torch) torch = Torch(nb::module_::import_("torch"));
  return *torch;
}

// Finds out which library's type this is, without importing anything.
void recognise(nb::handle type) {
  const std::string_view name = reinterpret_cast<PyTypeObject*>(type.ptr())->tp_name;
  if (!ndarray_type && name == "numpy.ndarray") ndarray_type = type.inc_ref();
  if (!torch && name == "Tensor") {
    const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (module && nb::getattr(module, "Tensor", nb::none()).is(type)) torch = Torch(module);
  }
}

bool ask(nb::handle tensor, nb::handle method) { return tensor.attr(method)().is(Py_True); }

// Once its storage is freed, a view's address is just its offset. Real memory is seldom that low,
// so torch is seldom asked.
bool has_bytes(nb::handle tensor, const DlTensor& view) {
  const uintptr_t address = uintptr_t(view.data) + view.byte_offset;
  if (address > kLargestTensor || std::count(view.shape, view.shape + view.ndim, 0)) return true;
  if (!view.data) return false;
  const auto offset = nb::cast<size_t>(tensor.attr(torch->storage_offset)());
  return address != offset * view.dtype.bits * view.dtype.lanes / 8;
}

// Fills `view` and returns true if the tensor is no more than that, on a device of that type.
bool view_plain(nb::handle tensor, uint16_t device_type, DlTensor& view) {
  // DLPack silently drops the negative and conjugate bits, and calls sub-byte integers 8 bits wide.
  const nb::object attributes = tensor.attr(torch->attributes);
  if (nb::len(attributes) || ask(tensor, torch->is_neg)) return false;
  if (torch->table->view_of_object(tensor.ptr(), &view)) {
    PyErr_Clear();
    return false;
  }
  const auto code = dtype_code(view.dtype.code);
  if (code == dtype_code::Complex && ask(tensor, torch->is_conj)) return false;
  if (code <= dtype_code::UInt && view.dtype.bits <= 8) {
    const nb::object dtype = tensor.attr(torch->dtype);
    if (!dtype.is(torch->int8) && !dtype.is(torch->uint8)) return false;
  }
  return view.device.device_type == device_type && has_bytes(tensor, view) &&
         size_t(view.ndim) <= Layout::kMostDimensions;
}

std::optional<Source> export_tensor(nb::handle tensor, std::string& records) {
  DlTensor view;
  if (!view_plain(tensor, Device::kCpu, view)) return std::nullopt;
  return describe_tensor(tensor, view, records);
}

bool numpy_has(nb::dlpack::dtype dtype) {
  if (dtype.lanes != 1 || !std::has_single_bit(dtype.bits)) return false;
  switch (dtype_code(dtype.code)) {
    case dtype_code::Int:
    case dtype_code::UInt:
      return dtype.bits >= 8 && dtype.bits <= 64;
    case dtype_code::Float:
      return dtype.bits >= 16 && dtype.bits <= 64;
    case dtype_code::Complex:
      return dtype.bits >= 64;
    case dtype_code::Bool:
      return dtype.bits == 8;
    default:
      return false;
  }
}

std::optional<Source> export_ndarray(nb::handle object, std::string& records) {
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(object, array, false) || !numpy_has(array.dtype())) return std::nullopt;
  const DlTensor view{array.data_handle(),
                      {Device::kCpu, 0},
                      int32_t(array.ndim()),
                      array.dtype(),
                      const_cast<int64_t*>(array.shape_ptr()),
                      const_cast<int64_t*>(array.stride_ptr()),
                      array.byte_offset()};
  return Layout::describe(view, Library::numpy, false, records);
}

// `view` describes the bytes of `buffer`. torch copies its shape and strides.
nb::object adopt(const DlTensor& view, Buffer buffer) {
  struct Owner : ManagedTensor {
    Buffer buffer;
    bool* deleted;  // set while torch has yet to say whether it takes this
  };
  const auto deleter = [](ManagedTensor* self) {
    const std::unique_ptr<Owner> owner(static_cast<Owner*>(self));
    if (owner->deleted) *owner->deleted = true;
  };
  bool deleted = false;
  auto* owner = new Owner{{1, 0, nullptr, deleter, 0, view}, std::move(buffer), &deleted};
  PyObject* made;
  if (loaded_torch().table->managed_to_object(owner, &made)) {
    // Whether torch has called the deleter depends on how far it got.
    if (!deleted) delete owner;
    throw nb::python_error();
  }
  if (!deleted) owner->deleted = nullptr;
  return nb::steal(made);
}

nb::object import_tensor(const Layout& layout, Buffer buffer) {
  const DlTensor view{buffer.data(),
                      {Device::kCpu, 0},
                      layout.head.ndim,
                      layout.head.dtype,
                      const_cast<int64_t*>(layout.shape),
                      const_cast<int64_t*>(layout.strides),
                      0};
  return with_grad_flag(adopt(view, std::move(buffer)), layout);
}

nb::object import_ndarray(const Layout& layout, Buffer buffer) {
  require(numpy_has(layout.head.dtype), "an array is of no known dtype");
  std::byte* data = buffer.data();
  const nb::capsule owner(new Buffer(std::move(buffer)),
                          [](void* self) noexcept { delete static_cast<Buffer*>(self); });
  nb::object array =
      nb::ndarray<nb::numpy>(data, layout.head.ndim, reinterpret_cast<const size_t*>(layout.shape),
                             owner, layout.strides, layout.head.dtype)
          .cast(nb::rv_policy::reference);
  if (!array) throw nb::python_error();
  // nanobind makes these `longlong`, whose elements are not instances of `int64`.
  if (layout.head.dtype == nb::dtype<int64_t>()) return array.attr("view")("l");
  if (layout.head.dtype == nb::dtype<uint64_t>()) return array.attr("view")("L");
  return array;
}

}  // namespace

bool is_array(nb::handle object) {
  const nb::handle type = object.type();
  if (!torch || !ndarray_type) recognise(type);
  return type.is(ndarray_type) || (torch && type.is(torch->tensor_type));
}

std::optional<Source> export_array(nb::handle object, std::string& records) {
  return object.type().is(ndarray_type) ? export_ndarray(object, records)
                                        : export_tensor(object, records);
}

nb::object import_array(const Layout& layout, Buffer buffer) {
  return layout.head.library == Library::torch ? import_tensor(layout, std::move(buffer))
                                               : import_ndarray(layout, std::move(buffer));
}

std::optional<GpuArray> as_gpu_array(nb::handle object) {
  const nb::handle type = object.type();
  if (DlTensor view; torch && type.is(torch->tensor_type)) {
    if (!view_plain(object, Device::kCuda, view)) return std::nullopt;
    const int64_t size =
        std::reduce(view.shape, view.shape + view.ndim, item_size(view.dtype), std::multiplies());
    return GpuArray{"torch", view.device.device_id, size_t(size)};
  }
  // A class has the prefix only if it was written in C.
  const std::string_view name = Py_TYPE(object.ptr())->tp_name;
  if (name != "ndarray" && name != "cupy.ndarray") return std::nullopt;
  const nb::handle cupy = PyDict_GetItemString(PyImport_GetModuleDict(), "cupy");
  if (!cupy || !nb::getattr(cupy, "ndarray", nb::none()).is(type)) return std::nullopt;
  return GpuArray{"cupy", nb::cast<int>(nb::getattr(object, "device").attr("id")),
                  nb::cast<size_t>(object.attr("nbytes"))};
}

DlTensor view_tensor(nb::handle tensor) {
  DlTensor view;
  if (loaded_torch().table->view_of_object(tensor.ptr(), &view)) throw nb::python_error();
  if (size_t(view.ndim) > Layout::kMostDimensions) throw nb::value_error("too many dimensions");
  return view;
}

Source describe_tensor(nb::handle tensor, const DlTensor& view, std::string& records) {
  const bool requires_grad = nb::object(tensor.attr(torch->requires_grad)).is(Py_True);
  return Layout::describe(view, Library::torch, requires_grad, records);
}

// DLPack has no call for this, so torch is given an empty tensor of that type.
nb::handle torch_dtype(nb::dlpack::dtype dtype) {
  static std::vector<std::pair<nb::dlpack::dtype, nb::handle>> known;
  for (const auto& [each, found] : known) {
    if (each == dtype) return found;
  }
  int64_t length = 0, stride = 1;
  const nb::object empty = adopt({nullptr, {Device::kCpu, 0}, 1, dtype, &length, &stride, 0}, {});
  const nb::handle found = nb::getattr(empty, torch->dtype).release();
  return known.emplace_back(dtype, found).second;
}

nb::object with_grad_flag(nb::object tensor, const Layout& layout) {
  if (layout.head.requires_grad) tensor.attr(loaded_torch().requires_grad) = true;
  return tensor;
}

}  // namespace stagewire::python
