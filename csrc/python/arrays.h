// torch tensors and NumPy arrays in and out of the transport, without copies and without linking
// to either library. Neither is imported until one of its arrays arrives.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "python/layout.h"

namespace stagewire::python {

// Returns nothing unless `object` is a plain array, fully described by its layout and its bytes.
// The Python layer rebuilds every other kind from plain ones.
std::optional<Source> export_array(nanobind::handle object, std::string& records);

// Whether export_array() could take `object`, going by its type alone.
bool is_array(nanobind::handle object);

nanobind::object import_array(const Layout& layout, Buffer buffer);

struct GpuArray {
  std::string_view library;
  int device;
  size_t size;
};

// Returns nothing unless `object` is a plain array on a GPU, torch's or CuPy's.
std::optional<GpuArray> as_gpu_array(nanobind::handle object);

// For torch's tensors, on any device. A view is valid until its tensor changes.
DlTensor view_tensor(nanobind::handle tensor);
Source describe_tensor(nanobind::handle tensor, const DlTensor& view, std::string& records);
nanobind::handle torch_dtype(nanobind::dlpack::dtype dtype);
nanobind::object with_grad_flag(nanobind::object tensor, const Layout& layout);

}  // namespace stagewire::python
