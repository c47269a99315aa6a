// Time, as every deadline in the transport measures it.
#pragma once

#include <algorithm>
#include <chrono>
#include <ctime>

namespace stagewire {

using namespace std::chrono_literals;
using Duration = std::chrono::nanoseconds;
using Time = std::chrono::steady_clock::time_point;

inline constexpr Time kNever = Time::max();

inline Time now() { return std::chrono::steady_clock::now(); }

inline timespec time_left(Time until) {
  const auto left = std::max(until - now(), Duration::zero()).count();
  return {left / 1'000'000'000, left % 1'000'000'000};
}

}  // namespace stagewire
