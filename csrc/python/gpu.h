// What transport/gpu does for each array of a shipment, which Python would be too slow for.
#pragma once

#include <nanobind/nanobind.h>

namespace stagewire::python {

void bind_gpu(nanobind::module_& module);

}  // namespace stagewire::python
