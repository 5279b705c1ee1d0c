// Runs of block-scaled matrices.
#pragma once

#include <cuda_fp8.h>

#include "device/matmul/run.cuh"

namespace verglas::matmul {

/// The codes of a run: eight of 4 bits to a word, or four of the wider types.
template <int W>
struct Codes {
  uint32_t words[W / 4] = {};
};

template <int Words>
struct alignas(4 * Words) WordVector {
  uint32_t words[Words];
};

template <int Words, int W>
__device__ __forceinline__ void load_words(Codes<W>& codes, const std::byte* from) {
  const auto vector = *reinterpret_cast<const WordVector<Words>*>(from);
  unrolled<Words>([&](int i) { codes.words[i] = vector.words[i]; });
}

template <int Words, int W>
__device__ __forceinline__ void store_words(const Codes<W>& codes, std::byte* to) {
  WordVector<Words> vector;
  unrolled<Words>([&](int i) { vector.words[i] = codes.words[i]; });
  *reinterpret_cast<WordVector<Words>*>(to) = vector;
}

/// q s / `norm`. Values past the end are zero.
template <int W, bool Dense>
__device__ __forceinline__ Run<W> load_scaled_run(const Matrix& m, const Span& at, float norm) {
  Run<W> x;
  if (!is_vector<W, Dense>(m, at)) {
#pragma unroll 1
    for (int i = 0; i < W; ++i) {
      // The run moves down one place at a time, since registers cannot be indexed.
      unrolled<W - 1>([&](int j) { x[j] = x[j + 1]; });
      const int64_t column = at.column + i;
      x[W - 1] =
          column >= at.end ? 0 : m.element(at.batch, at.row, column) * (m.scale(at.batch, at.row, column) / norm);
    }
    return x;
  }
  Codes<W> codes;
  const std::byte* first = address_of<Dense>(m, at);
  m.encoding.packing() == 1 ? load_words<W / 8>(codes, first) : load_words<W / 4>(codes, first);
  float scale = m.scale(at.batch, at.row, at.column);
  if (norm != 1) scale /= norm;
  const auto widen = [&](__nv_fp8_interpretation_t type) {
    unrolled<W / 2>([&](int i) {
      const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes.words[i / 2] >> i % 2 * 16, type));
      x[2 * i] = pair.x * scale;
      x[2 * i + 1] = pair.y * scale;
    });
  };
  if (m.encoding.data == Number::e2m1) {
    unrolled<W>([&](int i) { x[i] = decode(Number::e2m1, codes.words[i / 8] >> i % 8 * 4 & 15) * scale; });
  } else if (m.encoding.data == Number::int4) {
    const float zero = m.zero_offset(at.batch, at.row, at.column);
    unrolled<W>([&](int i) { x[i] = (decode(Number::int4, codes.words[i / 8] >> i % 8 * 4 & 15) - zero) * scale; });
  } else if (m.encoding.data == Number::e4m3) {
    widen(__NV_E4M3);
  } else {
    widen(__NV_E5M2);
  }
  return x;
}

/// Unlike `fmaxf`, this keeps a NaN.
__device__ inline float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

/// The largest magnitude in each aligned group of `lanes` runs.
template <int W>
__device__ __forceinline__ float block_amax(const Run<W>& x, int lanes) {
  float amax = fabsf(x[0]);
  unrolled<W - 1>([&](int i) { amax = max_or_nan(amax, fabsf(x[i + 1])); });
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= lanes) break;
    amax = max_or_nan(amax, __shfl_xor_sync(gpu::kAllLanes, amax, distance));
  }
  return amax;
}

/// Within one unit in the last place. Unlike a division, this takes no steps for a subnormal x, which must not occur.
__device__ inline float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Divides by one number in three instructions. The exact remainder corrects the product with the reciprocal, which
/// alone would miss ties.
struct Divisor {
  float value, reciprocal;

  __device__ explicit Divisor(float x) : value(x), reciprocal(1 / x) {}
  __device__ float divide(float x) const {
    const float guess = x * reciprocal;
    return fmaf(-fmaf(guess, value, -x), reciprocal, guess);
  }
};

/// The E2M1 code of 2 h, for h from 0 to 3. Codes are the least of three lines in h, and float32's subnormals are
/// whole numbers in their bits, so the multiplications do the rounding.
__device__ inline uint32_t e2m1_of_half(float h) {
  constexpr float kUnit = 0x1p-149F;
  return min(min(bits_of(h * (4 * kUnit)), bits_of(fmaf(h, 2 * kUnit, 2 * kUnit))), bits_of(fmaf(h, kUnit, 4 * kUnit)));
}

/// The codes of `quotient(x[i])`.
template <int W, class Quotient>
__device__ __forceinline__ Codes<W> fp8_codes(__nv_fp8_interpretation_t type, const Run<W>& x, Quotient quotient) {
  Codes<W> codes;
  unrolled<W / 2>([&](int i) {
    const float2 pair{quotient(x[2 * i]), quotient(x[2 * i + 1])};
    codes.words[i / 2] |= uint32_t{__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, type)} << i % 2 * 16;
  });
  return codes;
}

/// The codes of x norm / scale.
template <int W>
__device__ __forceinline__ Codes<W> encode_run(Number number, const Run<W>& x, float norm, float scale) {
  Codes<W> codes;
  if (!(scale > 0)) {
    if (number == Number::int4) unrolled<W / 8>([&](int i) { codes.words[i] = kMiddleCode * 0x11111111; });
    return codes;
  }
  // Keeps the reciprocal finite and the remainder exact.
  const float boost = scale < 0x1p-60F ? 0x1p64F : 1.0F;
  const float factor = norm * boost;
  const auto narrow = [&](__nv_fp8_interpretation_t type) {
    const Divisor by(scale * boost);
    codes = fp8_codes(type, x, [&](float value) { return by.divide(value * factor); });
  };
  if (number == Number::e2m1) {
    const Divisor by(2 * scale * boost);
    const float ceiling = 3 * by.value;
    unrolled<W>([&](int from_end) {
      const int i = W - 1 - from_end;
      uint32_t& word = codes.words[i / 8];
      word =
          __funnelshift_l(bits_of(x[i]), word, 1) * 8 + e2m1_of_half(by.divide(fminf(fabsf(x[i]) * factor, ceiling)));
    });
  } else if (number == Number::int4) {
    const Divisor by(scale * boost);
    const float most = largest(Number::int4);
    unrolled<W>([&](int i) {
      codes.words[i / 8] |= int4_code(fminf(fmaxf(by.divide(x[i] * factor), -most), most)) << i % 8 * 4;
    });
  } else if (number == Number::e4m3) {
    narrow(__NV_E4M3);
  } else {
    narrow(__NV_E5M2);
  }
  return codes;
}

/// The same codes in half the instructions, for an `fp8_block` run of 16-bit values and the scale that their block
/// gives. Such a quotient is either a tie or at least 2^-40 of itself from where the code changes, so it is enough to
/// multiply by a reciprocal in two parts. The low part is positive, which keeps the sign of a zero.
template <int W>
__device__ __forceinline__ Codes<W> encode_halves_to_fp8(Run<W> x, float scale) {
  if (const bool is_moderate = 0x1p-60F < scale && scale < 0x1p60F; !is_moderate) {
    if (!(scale > 0)) return {};
    // Keeps both parts normal.
    const float boost = scale < 1 ? 0x1p64F : 0x1p-64F;
    scale *= boost;
    unrolled<W>([&](int i) { x[i] *= boost; });
  }
  const float high = fast_reciprocal(scale) * (1 - 0x1p-22F), low = fmaf(-scale, high, 1) * high;
  return fp8_codes(__NV_E4M3, x, [&](float value) { return fmaf(value, high, value * low); });
}

/// Stores a run of a block whose largest magnitude is `amax`, and the scale too if the run is the block's first.
/// `HalvesToFp8` promises what `encode_halves_to_fp8` needs.
template <int W, bool Dense, bool HalvesToFp8 = false>
__device__ __forceinline__ void store_scaled_run(const Matrix& m, const Span& at, const Run<W>& x, float amax,
                                                 float norm) {
  const Encoding encoding = m.encoding;
  const uint32_t scale = scale_code(encoding, amax, norm);
  const int low_row = static_cast<int>(at.row) & ((1 << m.scale_row_shift) - 1);
  if ((low_row | (static_cast<int>(at.column) & (encoding.block() - 1))) == 0)
    m.set_scale(at.batch, at.row, at.column, scale);

  const Codes<W> codes = HalvesToFp8 ? encode_halves_to_fp8(x, float_of(scale))
                                     : encode_run(encoding.data, x, norm, decode(encoding.scale, scale));
  std::byte* first = address_of<Dense>(m, at);
  if (is_vector<W, Dense>(m, at)) {
    encoding.packing() == 1 ? store_words<W / 8>(codes, first) : store_words<W / 4>(codes, first);
    return;
  }
  const int64_t bytes = min(at.end - at.column, int64_t{W}) >> encoding.packing();
  unrolled<W>([&](int i) {
    if (i < bytes) first[i * m.column_stride] = static_cast<std::byte>(codes.words[i / 4] >> i % 4 * 8);
  });
}

}  // namespace verglas::matmul
