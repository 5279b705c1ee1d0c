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

enum class Number : uint8_t { e2m1, e4m3, e5m2, ue5m3, e8m0, int4, float32, bfloat16, float16 };

VERGLAS_PORTABLE constexpr int bits_in(Number number) {
  using enum Number;
  return number == e2m1 || number == int4 ? 4 : number == float32 ? 32 : number > float32 ? 16 : 8;
}

/// How one tensor is stored.
struct Encoding {
  Number data = Number::float32, scale = Number::float32;
  /// log2 of the block's length.
  uint8_t block_shift = 0;

  VERGLAS_PORTABLE constexpr int block() const { return 1 << block_shift; }
  /// log2 of the values in one element of the data.
  VERGLAS_PORTABLE constexpr int packing() const { return bits_in(data) == 4 ? 1 : 0; }
};

/// The encoding that `Quantize` gives, and the ways in which a stored tensor may differ from it.
struct FormatTraits : Encoding {
  bool has_norm = false;
  /// Blocks may be shorter or a whole row, and scales may have any float dtype.
  bool has_free_scales = false;
  /// Rows may share a scale, which may also be E8M0.
  bool has_tall_blocks = false;
  bool has_zeros = false;
};

constexpr FormatTraits encoding_of(Format format) {
  using enum Number;
  // After the encoding: a norm, free scales, tall blocks, zero points.
  constexpr std::array<FormatTraits, 8> kFormats{{
      {},
      {{e2m1, e4m3, 4}, true},
      {{e2m1, ue5m3, 4}, true},
      {{e2m1, e8m0, 5}},
      {{e4m3, e8m0, 5}},
      {{e5m2, e8m0, 5}},
      {{e4m3, float32, 7}, false, true, true},
      {{int4, bfloat16, 7}, false, true, false, true},
  }};
  return kFormats[static_cast<size_t>(format)];
}

constexpr DType dtype_of(Number number) {
  using enum DType;
  constexpr std::array kDTypes{float4_e2m1fn_x2, float8_e4m3fn, float8_e5m2, uint8, float8_e8m0fnu, uint8,
                               float32,          bfloat16,      float16};
  return kDTypes[static_cast<size_t>(number)];
}

/// The type of free scales that have this dtype.
constexpr Number free_scale_type(DType dtype) {
  using enum Number;
  return dtype == DType::float32    ? float32
         : dtype == DType::bfloat16 ? bfloat16
         : dtype == DType::float16  ? float16
                                    : e8m0;
}

/// log2 of the side of the blocks of which `blocks` cover `count`: 128, 64 or 32, or -1 if none of them does. One block
/// for a whole axis counts as blocks of 128 whose scales have stride 0.
constexpr int free_block_shift(int64_t count, int64_t blocks) {
  for (const int shift : {7, 6, 5}) {
    if (blocks == 1 || blocks == blocks_of(count, 1 << shift)) return shift;
  }
  return -1;
}

/// The largest value that the quantiser gives in a type of data, or in UE5M3.
VERGLAS_PORTABLE constexpr float largest(Number number) {
  using enum Number;
  return number == e2m1 ? 6 : number == int4 ? 7 : number == e4m3 ? 448 : number == e5m2 ? 57344 : 114688;
}

/// The rows of a result whose experts are each padded to whole blocks. `experts` is 0 without offsets.
constexpr int64_t padded_rows(int64_t rows, int64_t experts, int64_t block) {
  return blocks_of(rows + experts * (block - 1), block) * block;
}

}  // namespace verglas::matmul
