// The codes of the narrow number types, and the scale of a block.
#pragma once

#include <bit>
#include <limits>

#include "ops/matmul/formats.h"

namespace verglas::matmul {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargestFloat = std::numeric_limits<float>::max();
constexpr uint32_t kNanBits = 0x7FC00000;

VERGLAS_PORTABLE constexpr uint32_t bits_of(float x) { return std::bit_cast<uint32_t>(x); }
VERGLAS_PORTABLE constexpr float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

/// The finite magnitudes of a type with subnormals.
template <int Mantissa, int Bias>
struct Magnitudes {
  static constexpr int kShift = 23 - Mantissa;

  /// Moved under float32's binary point, a code differs from its value only by the two biases.
  VERGLAS_PORTABLE static constexpr float decode(uint32_t code) {
    return float_of(code << kShift) * float_of((254 - Bias) << 23);
  }

  /// Rounds to nearest even, by adding a power of two whose last place is the spacing of the codes around x.
  VERGLAS_PORTABLE static constexpr uint32_t encode(float x) {
    constexpr uint32_t kSmallestNormal = (128 - Bias) << 23;
    const uint32_t binade = bits_of(x) < kSmallestNormal ? kSmallestNormal : bits_of(x) & 0x7F800000;
    const uint32_t rounder = binade + (kShift << 23);
    return bits_of(x + float_of(rounder)) - rounder + ((binade - kSmallestNormal) >> kShift);
  }
};

using E2M1 = Magnitudes<1, 1>;
using E4M3 = Magnitudes<3, 7>;
using E5M2 = Magnitudes<2, 15>;
using UE5M3 = Magnitudes<3, 15>;

/// The code of `int4` that stands for zero, unless there are zero points.
constexpr uint32_t kMiddleCode = 8;

/// The `int4` code of x, which is from -7 to 7. The addition rounds to nearest even, and leaves the code in the low
/// bits.
VERGLAS_PORTABLE constexpr uint32_t int4_code(float x) { return bits_of(x + (0x1.8p23F + kMiddleCode)) & 15; }

VERGLAS_PORTABLE constexpr float decode(Number number, uint32_t code) {
  const auto with_sign = [](float magnitude, uint32_t sign) { return float_of(bits_of(magnitude) | sign << 31); };
  const uint32_t low = code & 0x7F;
  switch (number) {
    case Number::e2m1:
      return with_sign(E2M1::decode(code & 7), code >> 3);
    case Number::e4m3:
      return low == 0x7F ? float_of(kNanBits) : with_sign(E4M3::decode(low), code >> 7);
    case Number::e5m2:
      return low > 0x7C ? float_of(kNanBits) : with_sign(low == 0x7C ? kInfinity : E5M2::decode(low), code >> 7);
    case Number::ue5m3:
      return code == 0xFF ? float_of(kNanBits) : UE5M3::decode(code);
    case Number::e8m0:
      return float_of(code == 0xFF ? kNanBits : code == 0 ? 0x00400000 : code << 23);
    case Number::int4:
      return static_cast<float>(code) - kMiddleCode;
    case Number::bfloat16:
      return float_of(code << 16);
    case Number::float16:
      return with_sign((code & 0x7C00) == 0x7C00 ? float_of((code & 0x3FF) << 13 | bits_of(kInfinity))
                                                 : Magnitudes<10, 15>::decode(code & 0x7FFF),
                       code >> 15);
    default:
      return float_of(code);
  }
}

/// The code of the scale of a block whose largest magnitude is `amax`. That of a float scale is its bits.
VERGLAS_PORTABLE constexpr uint32_t scale_code(Encoding encoding, float amax, float norm) {
  const float wanted = amax * norm / largest(encoding.data);
  const bool is_number = amax < kInfinity && norm > 0 && wanted >= 0;
  const float saturated = wanted < largest(encoding.scale) ? wanted : largest(encoding.scale);
  switch (encoding.scale) {
    case Number::e4m3:
      return is_number ? E4M3::encode(saturated) : 0x7F;
    case Number::ue5m3:
      return is_number ? UE5M3::encode(saturated) : 0xFF;
    case Number::e8m0:
      return !is_number ? 0xFF : bits_of(wanted) <= 0x00400000 ? 0 : (bits_of(wanted) + 0x7FFFFF) >> 23;
    case Number::bfloat16:
      return (is_number ? bits_of(wanted) + 0x7FFF + (bits_of(wanted) >> 16 & 1) : kNanBits) >> 16;
    default:
      return is_number ? bits_of(wanted) : kNanBits;
  }
}

/// The constant that maps `amax` to the largest value times the largest scale.
VERGLAS_PORTABLE constexpr float norm_for(Encoding encoding, float amax) {
  if (amax == 0) return 1;
  const float norm = largest(encoding.data) * largest(encoding.scale) / amax;
  return norm < kLargestFloat ? norm : kLargestFloat;
}

}  // namespace verglas::matmul
