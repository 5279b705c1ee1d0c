// Division by a number that the host knows. It takes three instructions, where the GPU's own takes 30.
#pragma once

#include <bit>
#include <cstdint>

namespace verglas::gpu {

/// The divisor is from 1 to 2^31, and the dividends are below 2^31.
class FastDivisor {
 public:
  FastDivisor() = default;
  explicit FastDivisor(uint32_t value)
      : value_(value), shift_(std::bit_width(value - 1)), factor_((uint64_t{1} << (31 + shift_)) / value + 1) {}

  __device__ uint32_t value() const { return value_; }
  __device__ uint32_t quotient(uint32_t x) const { return __umulhi(2 * x, factor_) >> shift_; }
  __device__ uint32_t remainder(uint32_t x) const { return x - quotient(x) * value_; }

 private:
  uint32_t value_, shift_, factor_;
};

}  // namespace verglas::gpu
