#include "engines/cpu/simd/rows.h"

#include "host/elements.h"
#include "host/half.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace verglas::cpu::VERGLAS_ISA {
namespace {

// The loop with unit strides is apart so that the compiler vectorises it.
template <class To, class From, class Convert>
void copy(To* __restrict to, int64_t to_stride, const From* __restrict from, int64_t from_stride, int64_t count,
          Convert convert) {
  if (to_stride == 1 && from_stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = convert(from[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = convert(from[i * from_stride]);
  }
}

// Compilers do not vectorise float16 conversions.
void load_halves(float* row, const host::Half* from, int64_t stride, int64_t count) {
#ifdef __F16C__
  for (; stride == 1 && count >= 8; count -= 8, row += 8, from += 8) {
    _mm256_storeu_ps(row, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
#endif
  copy(row, 1, from, stride, count, [](host::Half x) { return static_cast<float>(x); });
}

void store_halves(const float* row, host::Half* to, int64_t stride, int64_t count) {
#ifdef __F16C__
  for (; stride == 1 && count >= 8; count -= 8, row += 8, to += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(_mm256_loadu_ps(row), _MM_FROUND_TO_NEAREST_INT));
  }
#endif
  copy(to, stride, row, 1, count, [](float x) { return static_cast<host::Half>(x); });
}

}  // namespace

void load_row(float* row, const TensorView& x, int64_t offset, int64_t stride, int64_t count) {
  if (x.dtype == DType::bfloat16) {
    copy(row, 1, x.as<uint16_t>() + offset, stride, count, [](uint16_t bits) { return host::from_bfloat16(bits); });
  } else if (x.dtype == DType::float16) {
    load_halves(row, x.as<host::Half>() + offset, stride, count);
  } else {
    copy(row, 1, x.as<float>() + offset, stride, count, [](float value) { return value; });
  }
}

void store_row(const float* row, const TensorView& x, int64_t offset, int64_t stride, int64_t count) {
  if (x.dtype == DType::bfloat16) {
    copy(x.as<uint16_t>() + offset, stride, row, 1, count, [](float value) { return host::to_bfloat16(value); });
  } else if (x.dtype == DType::float16) {
    store_halves(row, x.as<host::Half>() + offset, stride, count);
  } else {
    copy(x.as<float>() + offset, stride, row, 1, count, [](float value) { return value; });
  }
}

}  // namespace verglas::cpu::VERGLAS_ISA
