// What each block-scaled format is made of.
#pragma once

#include "verglas/ops/quantize.h"

/// Marks a function that host code and GPU kernels both call.
#ifdef __CUDACC__
#define VERGLAS_PORTABLE __host__ __device__ __forceinline__
#else
#define VERGLAS_PORTABLE inline
#endif

namespace verglas::matmul {

/// How many blocks cover `count`.
VERGLAS_PORTABLE constexpr int64_t blocks_of(int64_t count, int64_t block) { return (count + block - 1) / block; }

enum class Number : uint8_t { e2m1, e4m3, e5m2, ue5m3, e8m0, float32 };

struct Encoding {
  Number data = Number::float32, scale = Number::float32;
  /// log2 of the block's length.
  uint8_t block_shift = 0;
  bool has_norm = false;

  VERGLAS_PORTABLE constexpr int block() const { return 1 << block_shift; }
  /// log2 of the values in one element of the data.
  VERGLAS_PORTABLE constexpr int packing() const { return data == Number::e2m1 ? 1 : 0; }
};

constexpr Encoding encoding_of(Format format) {
  using enum Number;
  constexpr std::array<Encoding, 7> kEncodings{{
      {},
      {e2m1, e4m3, 4, true},
      {e2m1, ue5m3, 4, true},
      {e2m1, e8m0, 5, false},
      {e4m3, e8m0, 5, false},
      {e5m2, e8m0, 5, false},
      {e4m3, float32, 7, false},
  }};
  return kEncodings[static_cast<size_t>(format)];
}

constexpr DType dtype_of(Number number) {
  constexpr std::array kDTypes{DType::float4_e2m1fn_x2, DType::float8_e4m3fn, DType::float8_e5m2, DType::uint8,
                               DType::float8_e8m0fnu,   DType::float32};
  return kDTypes[static_cast<size_t>(number)];
}

/// The largest finite value of a type of data, or of UE5M3.
VERGLAS_PORTABLE constexpr float largest(Number number) {
  return number == Number::e2m1 ? 6 : number == Number::e4m3 ? 448 : number == Number::e5m2 ? 57344 : 114688;
}

/// The rows of a result whose experts are each padded to whole blocks. `experts` is 0 without offsets.
constexpr int64_t padded_rows(int64_t rows, int64_t experts, int64_t block) {
  return blocks_of(rows + experts * (block - 1), block) * block;
}

}  // namespace verglas::matmul
