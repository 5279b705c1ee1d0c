// The power of two of `NormalizeProb`, for host and device code.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace verglas::matmul {

/// The least power of two from 2^-126 to 2^126 that is at least `largest`, or 1 if that is 0.
constexpr float power_of_two_above(float largest) {
  constexpr uint32_t kMantissa = (1U << 23) - 1;
  const uint32_t exponent = (std::bit_cast<uint32_t>(largest) + kMantissa) >> 23;
  return largest == 0 ? 1 : std::bit_cast<float>(std::min(exponent, 253U) << 23);
}

}  // namespace verglas::matmul
