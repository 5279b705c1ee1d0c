// Dequantises stored weights in registers, to pairs of the activations' 16-bit type T. The arithmetic of each weight
// format is here, for both GEMM kernels.
//
// Each 32 weights of a row have a factor: one word that is made from their scales and zero point.
//
//   E2M1     the scales of the two groups of 16, in T
//   int4     the scale in T, and above it the zero point plus the power of two that `pair_of_nibbles` adds to a code
//   8 bits   the scale in float32
//
// With one-byte scales the result is exact in bfloat16, since it has at most six significant bits. Otherwise it is
// rounded to T.
#pragma once

#include <cuda_fp8.h>

#include "device/math.cuh"
#include "ops/matmul/matrix.h"

namespace verglas::hopper::gemm {

using namespace matmul;

/// `nvfp4` is E2M1 with scales whose range is so small that they can always absorb the exponent bias.
enum class Unpacking : uint8_t { none, nvfp4, e2m1, int4, e4m3, e5m2 };

__host__ __device__ inline Unpacking unpacking_of(const Matrix& w) {
  using enum Unpacking;
  const Number data = w.encoding.data;
  if (data == Number::e2m1) return w.encoding.scale == Number::e4m3 ? nvfp4 : e2m1;
  return data == Number::int4 ? int4 : data == Number::e4m3 ? e4m3 : data == Number::e5m2 ? e5m2 : none;
}

/// The unpacked weights are too small by this factor, which keeps them in T's range.
inline float unpacking_gain(const Matrix& w, DType dtype) {
  if (unpacking_of(w) == Unpacking::nvfp4) return 0x1p7F;
  return w.encoding.scale == Number::ue5m3 && dtype == DType::float16 ? 0x1p4F : 1;
}

/// The size of the scales of 32 weights.
__host__ __device__ inline int scale_bytes(const Encoding& encoding) {
  return encoding.block() == 16 ? 2 : bits_in(encoding.scale) / 8;
}

/// Whether each 32 weights have scales that one load reads, and offsets within an expert's scales fit an int.
inline bool has_loadable_scales(const Matrix& w) {
  const auto is_small = [](const int64_t* strides, int count, int64_t size) {
    return std::all_of(strides, strides + count,
                       [&](int64_t stride) { return 0 <= stride && stride * size < 1 << 29; });
  };
  const int64_t blocks = blocks_of(w.columns, w.encoding.block());
  return (w.encoding.block() > 16 || (w.scale_strides[w.swizzled ? 3 : 2] == 1 && w.scale_alignment >= 2)) &&
         is_small(w.scale_strides + 1, 1, w.swizzled ? blocks_of(w.rows, 128) : w.rows) &&
         is_small(w.scale_strides + 2, 1, blocks) && is_small(w.scale_strides + 3, 1, 512) &&
         is_small(w.zero_strides + 1, 1, w.rows) && is_small(w.zero_strides + 2, 1, blocks);
}

/// Calls `use` with a value of the unsigned type that has this many bytes.
template <class Use>
__device__ __forceinline__ void with_word_of(int bytes, Use use) {
  bytes == 1 ? use(uint8_t{}) : bytes == 2 ? use(uint16_t{}) : use(uint32_t{});
}

template <Unpacking U, class T>
class Unpack {
  static constexpr bool kIsBf16 = std::is_same_v<T, gpu::bf16>;
  using Pair = std::conditional_t<kIsBf16, __nv_bfloat162, __half2>;

 public:
  static constexpr int kBits = U == Unpacking::none ? 16 : U >= Unpacking::e4m3 ? 8 : 4;

  static constexpr Unpacking kUnpacking = U;

  /// `code` is the bytes of the scales.
  __device__ __forceinline__ static uint32_t factor(Number type, uint32_t code, uint32_t zero) {
    if constexpr (U == Unpacking::nvfp4) {
      const __half2 scales = __nv_cvt_fp8x2_to_halfraw2(code, __NV_E4M3);
      if constexpr (kIsBf16)
        return bits(__hmul2(__float22bfloat162_rn(__half22float2(scales)), both(0x1p119F)));
      else
        return bits(__hmul2(scales, both(0x1p7F)));
    } else if constexpr (U == Unpacking::e2m1) {
      // In bfloat16, the first code is subnormal and the last is NaN.
      if (kIsBf16 && type == Number::e8m0) return code * 0x00800080 | (code - 1 < 254 ? 0 : 0x00400040);
      if (type == Number::e8m0) return bits(both(decode(Number::e8m0, code)));
      constexpr float kDamping = kIsBf16 ? 1 : 0x1p-4F;
      return gpu::pack<T>(kDamping * decode(Number::ue5m3, code & 0xFF),
                          kDamping * decode(Number::ue5m3, code >> 8 & 0xFF));
    } else if constexpr (U == Unpacking::int4) {
      const uint32_t scale =
          type == (kIsBf16 ? Number::bfloat16 : Number::float16) ? code : bits(both(float_scale(type, code)));
      return __byte_perm(scale, and_or(zero, 15, kIntegerBase), 0x5410);
    } else {
      return bits_of(type == Number::e8m0 ? decode(Number::e8m0, code & 0xFF) : float_scale(type, code));
    }
  }

  /// With the sign at the top and the other bits at the end of the exponent, an E2M1 code reads as its value over 2^126
  /// in bfloat16, and over 2^14 in float16. Scales up to 2 can absorb that bias, which saves a multiplication.
  static constexpr uint32_t kBias = kIsBf16 ? 0x7E807E80 : 0x74007400;

  /// Two values times the scale of their group of 16, which is 0 or 1.
  __device__ static uint32_t scaled(uint32_t values, uint32_t factor, int sixteen) {
    const Pair scales = pair(factor);
    return bits(__hmul2(pair(values), sixteen == 0 ? Pair(scales.x, scales.x) : Pair(scales.y, scales.y)));
  }

  /// Two 4-bit weights, whose codes start at bit `Shift` (0 or 4) of each half of `codes`. For E2M1, `factor` includes
  /// the bias. If `IsAlone`, the other bits are zero.
  template <int Shift, bool IsAlone = false>
  __device__ __forceinline__ static uint32_t pair_of_nibbles(uint32_t codes, uint32_t factor, int sixteen) {
    if constexpr (U == Unpacking::int4) {
      const Pair offset_codes = pair(and_or(codes >> Shift, 0x000F000F, kIntegerBase)), zero = pair(factor);
      return scaled(bits(__hsub2(offset_codes, Pair(zero.y, zero.y))), factor, 0);
    } else if constexpr (kIsBf16) {
      return scaled((IsAlone ? codes : codes & 0x000F000F << Shift) * ((1 << 6 | 1 << 12) >> Shift) & 0x81C081C0,
                    factor, sixteen);
    } else {
      return scaled(and_or(codes << (9 - Shift), 0x0E000E00, codes << (12 - Shift) & 0x80008000), factor, sixteen);
    }
  }

  /// Two 8-bit weights, from the low half of `codes`.
  __device__ __forceinline__ static uint32_t pair_of_bytes(uint32_t codes, uint32_t factor) {
    const float2 values =
        __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, U == Unpacking::e4m3 ? __NV_E4M3 : __NV_E5M2));
    return gpu::pack<T>(values.x * float_of(factor), values.y * float_of(factor));
  }

 private:
  // In each half, the power of two whose last place is 1.
  static constexpr uint32_t kIntegerBase = kIsBf16 ? 0x43004300 : 0x64006400;

  __device__ static Pair pair(uint32_t word) { return reinterpret_cast<const Pair&>(word); }
  __device__ static uint32_t bits(const Pair& x) { return reinterpret_cast<const uint32_t&>(x); }
  __device__ static Pair both(float x) {
    if constexpr (kIsBf16)
      return __float2bfloat162_rn(x);
    else
      return __float2half2_rn(x);
  }

  // a & b | c. With two constants, the compiler would take two instructions.
  __device__ static uint32_t and_or(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
  }

  __device__ static float float_scale(Number type, uint32_t code) {
    return type == Number::float16 ? gpu::unpack<gpu::fp16>(code).x
                                   : float_of(type == Number::float32 ? code : code << 16);
  }
};

}  // namespace verglas::hopper::gemm
