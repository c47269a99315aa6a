// Copying at the speed of memory.
#pragma once

#include <cstddef>

namespace stagewire {

void bulk_copy(std::byte* to, const std::byte* from, size_t size);

}  // namespace stagewire
