#include "memory/bulk_copy.h"

#include <cstring>
namespace stagewire {
void bulk_copy(std::byte* to, const std::byte* from, size_t size) { std::memcpy(to, from, size); }
}  // namespace stagewire
