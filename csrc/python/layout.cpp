#include "python/layout.h"

#include <algorithm>
#include <cstdlib>

namespace stagewire::python {

Source Layout::describe(const DlTensor& array, Library library, bool requires_grad,
                        std::string& records) {
  const auto ndim = size_t(array.ndim);
  const int64_t item = item_size(array.dtype);

  // The axes that are longer than one, innermost first.
  size_t axes[kMostDimensions], count = 0;
  int64_t strides[kMostDimensions], elements = 1;
  bool repeats = false;
  for (size_t axis = ndim; axis--;) {
    strides[axis] = std::abs(array.strides[axis]);
    elements *= array.shape[axis];
    if (array.shape[axis] <= 1) continue;
    axes[count++] = axis;
    repeats |= !strides[axis];
  }
  if (!repeats) {
    std::sort(axes, axes + count, [&](size_t a, size_t b) {
      return std::pair(strides[a], b) < std::pair(strides[b], a);
    });
  }

  Source source{static_cast<const std::byte*>(array.data) + array.byte_offset,
                size_t(elements * item)};
  int64_t dense = 1;
  for (const size_t axis : std::span(axes, elements ? count : 0)) {
    if (!source.grid.empty() || array.strides[axis] != dense) {
      source.grid.insert(source.grid.begin(), {array.shape[axis], array.strides[axis] * item});
    }
    strides[axis] = dense;
    dense *= array.shape[axis];
  }

  put(records, Head{array.dtype, library, requires_grad, uint16_t(ndim)});
  for (size_t axis = 0; axis < ndim; ++axis) {
    put(records, array.shape[axis]);
    put(records, strides[axis]);
  }
  return source;
}

Layout::Layout(Cursor& records, size_t size) : head(records.get<Head>()) {
  require(head.library <= Library::numpy, "an array is of no known library");
  require(head.ndim <= kMostDimensions, "an array has more than 64 dimensions");
  int64_t bytes = item_size(head.dtype), last = 0;
  const int64_t item = bytes;
  bool overflow = false, empty = false;
  for (size_t axis = 0; axis < head.ndim; ++axis) {
    shape[axis] = records.get<int64_t>();
    strides[axis] = records.get<int64_t>();
    require(shape[axis] >= 0 && strides[axis] >= 0, "an array has a negative size or stride");
    // The libraries multiply these out even for an empty array, or an axis of one element.
    const int64_t count = std::max<int64_t>(shape[axis], 1);
    int64_t step, reach;
    empty |= !shape[axis];
    overflow |= __builtin_mul_overflow(bytes, count, &bytes) ||
                __builtin_mul_overflow(strides[axis], item, &step) ||
                __builtin_mul_overflow(count - 1, strides[axis], &reach) ||
                __builtin_add_overflow(last, reach, &last);
  }
  const bool fits =
      item && !overflow && (empty ? !size : size_t(bytes) == size && last < bytes / item);
  require(fits, "an array's shape does not match its bytes");
}

}  // namespace stagewire::python
