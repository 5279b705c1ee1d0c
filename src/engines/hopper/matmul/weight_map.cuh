// How TMA sees expert weights.
#pragma once

#include "engines/hopper/ptx/tensor_map.cuh"
#include "ops/matmul/matrix.h"

namespace verglas::hopper::gemm {

inline bool is_mappable(const matmul::Matrix& m) {
  const auto fits = [](int64_t stride) { return 0 <= stride && stride < int64_t{1} << 40; };
  return m.dense_rows && fits(m.row_stride) && fits(m.batch_stride);
}

/// With separately allocated experts, the two outer coordinates of the map are the digits of an expert's distance from
/// `w.data`, modulo 2^64. For an expert below `w.data` this assumes that TMA's address arithmetic wraps at 2^64, which
/// it does on sm_90, though NVIDIA does not promise it.
constexpr int kDigitValues = 1 << 30;
constexpr int64_t kHighDigitBytes = int64_t{16} * kDigitValues;

struct ExpertAddress {
  int low, high = 0;

  __device__ ExpertAddress(const matmul::Matrix& w, int expert) : low(expert) {
    if (!w.has_pointers) return;
    const uint64_t distance = w.pointers[expert] - w.data;
    low = distance % kHighDigitBytes / 16;
    high = distance / kHighDigitBytes;
  }
};

/// Bytes of a row, rows, and the expert. Only boxes of 128 bytes are swizzled.
inline CUtensorMap map_of_weights(const matmul::Matrix& w, int box_rows, int box_bytes = 128) {
  const MapAxis bytes{(w.columns >> w.encoding.packing()) * w.column_stride, 1, box_bytes};
  const MapAxis rows{w.rows, w.row_stride, box_rows};
  const MapAxis low = w.has_pointers ? MapAxis{kDigitValues, 16} : MapAxis{w.batch, w.batch_stride};
  return make_tensor_map(w.data, 1, {bytes, rows, low, {w.has_pointers ? kDigitValues : 1, kHighDigitBytes}},
                         box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace verglas::hopper::gemm
