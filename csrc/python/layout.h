// The shape of an array on the wire, whichever library it belongs to.
//
// Only visible elements travel, in the order in which they lie in memory. So a transposed or
// channels-last tensor is one plain copy and keeps its strides, and a view with gaps arrives dense.
#pragma once

#include <nanobind/ndarray.h>

#include "memory/buffer.h"
#include "python/bytes.h"

namespace stagewire::python {

using DlTensor = nanobind::dlpack::dltensor;

enum class Library : uint8_t { torch, numpy };

inline int64_t item_size(nanobind::dlpack::dtype dtype) {
  return (dtype.bits * dtype.lanes + 7) / 8;
}

struct Layout {
  static constexpr size_t kMostDimensions = 64;

  struct Head {
    nanobind::dlpack::dtype dtype;
    Library library;
    uint8_t requires_grad;
    uint16_t ndim;
  };

  // Appends the record of `array` to `records`, and says where its bytes are.
  static Source describe(const DlTensor& array, Library library, bool requires_grad,
                         std::string& records);

  // Reads a record, and checks that it describes exactly `size` bytes.
  Layout(Cursor& records, size_t size);

  Head head;
  int64_t shape[kMostDimensions];
  int64_t strides[kMostDimensions];  // in elements
};

}  // namespace stagewire::python
