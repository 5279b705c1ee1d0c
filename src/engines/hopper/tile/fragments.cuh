// Elementwise work on MMA accumulators, one 16 x 16 fragment at a time.
//
// A lane holds eight elements of each fragment, in two rows and four columns. Element e is in the lane's row e / 2 % 2
// and its column e % 2 + e / 4 * 2. A `Fragment` holds the same eight, rounded to 16 bits and packed in pairs.
#pragma once

#include "engines/hopper/tile/smem_tile.cuh"

namespace verglas::hopper {

/// The row and the column of the lane's element e within its fragment.
__device__ inline int row_of(int e) { return lane_index() / 4 + e / 2 % 2 * 8; }
__device__ inline int column_of(int e) { return lane_index() % 4 * 2 + e % 2 + e / 4 * 8; }

struct LaneRows {
  float values[2];
  __device__ float operator[](int e) const { return values[e / 2 % 2]; }
};

/// `value(e)` for each of the lane's two rows.
template <class Value>
__device__ LaneRows for_rows(Value value) {
  return {value(0), value(2)};
}

struct alignas(16) LaneColumns {
  float values[4];
  __device__ float operator[](int e) const { return values[e % 2 + e / 4 * 2]; }
};

/// One float for each token of a chunk, in shared memory. They are ordered so that one 16-byte load gives a lane the
/// values of its four columns of a fragment.
class PerToken {
 public:
  __device__ float& operator[](unsigned token) {
    return quads_[token / 16 * 4 + token / 2 % 4].values[token / 8 % 2 * 2 + token % 2];
  }
  __device__ float last() const { return quads_[kChunk / 4 - 1].values[3]; }

  /// Tokens 2 lane and 2 lane + 1.
  __device__ float2& lane_pair() { return reinterpret_cast<float2&>((*this)[2 * lane_index()]); }

  __device__ LaneColumns columns(int fragment) const { return quads_[fragment * 4 + lane_index() % 4]; }
  __device__ void set_columns(int fragment, LaneColumns columns) { quads_[fragment * 4 + lane_index() % 4] = columns; }
  __device__ LaneRows rows(int fragment) const {
    const float* first = quads_[fragment * 4 + lane_index() / 8].values + lane_index() / 4 % 2;
    return {first[0], first[2]};
  }
  __device__ void set_rows(int fragment, LaneRows rows) {
    float* first = quads_[fragment * 4 + lane_index() / 8].values + lane_index() / 4 % 2;
    if (lane_index() % 4 != 0) return;
    first[0] = rows[0];
    first[2] = rows[2];
  }

 private:
  LaneColumns quads_[kChunk / 4];
};

__device__ inline void copy(Fragment& to, const Fragment& from) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = from[i];
}

/// Stands in for a `PerToken` that is all ones.
struct Ones {
  __device__ LaneColumns columns(int /*fragment*/) const { return {1, 1, 1, 1}; }
};

/// A thread's part of a warpgroup's 64 x 64 accumulator, and the same rounded to 16 bits.
using Accumulators = float[8 * kFragments];
using FragmentRow = Fragment[kFragments];

/// Rounds `value(e)` to T, for each of the lane's eight elements.
template <class T, class Value>
__device__ void round_fragment(Fragment& x, Value value) {
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] = gpu::pack<T>(value(2 * i), value(2 * i + 1));
}

template <class T>
__device__ float element(const Fragment& x, int e) {
  const float2 pair = gpu::unpack<T>(x[e / 2]);
  return e % 2 == 0 ? pair.x : pair.y;
}

template <class T, int Count>
__device__ void round_all(Fragment (&x)[Count], const float (&acc)[8 * Count]) {
#pragma unroll
  for (int j = 0; j < Count; ++j) round_fragment<T>(x[j], [&](int e) { return acc[8 * j + e]; });
}

/// The lane's eight elements of a fragment, in float32.
using Values = float[8];

template <class T, bool Transposed = false>
__device__ void load_values(Values& x, const SmemTile* tiles, int row, int column) {
  Fragment fragment;
  load_fragment<Transposed>(fragment, tiles, row, column);
#pragma unroll
  for (int e = 0; e < 8; ++e) x[e] = element<T>(fragment, e);
}

template <class T, bool Transposed = false>
__device__ void store_values(SmemTile* tiles, int row, int column, const Values& x) {
  Fragment fragment;
  round_fragment<T>(fragment, [&](int e) { return x[e]; });
  store_fragment<Transposed>(tiles, row, column, fragment);
}

/// Sets each of the eight to `value(e)`.
template <class Value>
__device__ void assign(Values& x, Value value) {
#pragma unroll
  for (int e = 0; e < 8; ++e) x[e] = value(e);
}

/// The accumulators of a 16 x 16 mma.sync, which takes them as two halves of 16 x 8.
struct FragmentAccumulators {
  float halves[2][4] = {};

  FragmentAccumulators() = default;
  /// Every row starts as `row`.
  __device__ explicit FragmentAccumulators(LaneColumns row)
      : halves{{row[0], row[1], row[0], row[1]}, {row[4], row[5], row[4], row[5]}} {}

  __device__ float operator[](int e) const { return halves[e / 4][e % 4]; }
  __device__ LaneColumns first_row() const { return {halves[0][0], halves[0][1], halves[1][0], halves[1][1]}; }

  /// += A B'
  template <class T>
  __device__ void add(const Fragment& a, const Fragment& b) {
    gpu::mma_16x8x16<T>(halves[0], a, b[0], b[2]);
    gpu::mma_16x8x16<T>(halves[1], a, b[1], b[3]);
  }
};

/// Keeps the elements with column <= row + `diagonal`, which is 0 or -1. The rest are cleared, not multiplied by zero:
/// they may be inf.
__device__ inline void keep_lower(Fragment& x, int diagonal) {
  const int reach = row_of(0) + diagonal - column_of(0);
  const uint32_t kept = reach > 0 ? 0xFFFFFFFF : reach == 0 ? 0x0000FFFF : 0;
  x[0] &= kept;
  x[2] = 0;
  x[3] &= kept;
}

template <int Count>
__device__ void scale(float (&acc)[Count], float factor) {
#pragma unroll
  for (int i = 0; i < Count; ++i) acc[i] *= factor;
}

template <class Factors>
__device__ void scale_columns(Accumulators& acc, const Factors& factors) {
#pragma unroll
  for (int j = 0; j < kFragments; ++j) {
    const LaneColumns factor = factors.columns(j);
#pragma unroll
    for (int e = 0; e < 8; ++e) acc[8 * j + e] *= factor[e];
  }
}

/// Multiplies each column by its own factor.
template <int Count>
__device__ void scale(float (&acc)[8 * kFragments * Count], const PerToken (&factors)[Count]) {
#pragma unroll
  for (int j = 0; j < Count * kFragments; ++j) {
    const LaneColumns factor = factors[j / kFragments].columns(j % kFragments);
#pragma unroll
    for (int e = 0; e < 8; ++e) acc[8 * j + e] *= factor[e];
  }
}

/// The sums over a warp's 16 rows of `value(j, e)`, for columns 2 lane and 2 lane + 1.
template <class Value>
__device__ float2 column_sums(Value value) {
  float x[4 * kFragments];
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i)
    x[i] = value(i / 4, i % 2 + i / 2 % 2 * 4) + value(i / 4, i % 2 + i / 2 % 2 * 4 + 2);
  // A butterfly reduction. In each pass a lane keeps half of its columns, and hands the other half to its partner.
#pragma unroll
  for (int pass = 0; pass < 3; ++pass) {
    const int half = 8 >> pass;
    const bool upper = (lane_index() & 2 * half) != 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i >= half) break;
      const float low = x[i], high = x[i + half];
      x[i] = (upper ? high : low) + __shfl_xor_sync(gpu::kAllLanes, upper ? low : high, 2 * half);
    }
  }
  return {x[0], x[1]};
}

/// The lane's columns of a fragment, from values that are held for columns 2 lane and 2 lane + 1.
__device__ inline LaneColumns pair_as_columns(float2 pair, int fragment) {
  const auto from = [&](float x, int half) {
    return __shfl_sync(gpu::kAllLanes, x, 8 * fragment + 4 * half + lane_index() % 4);
  };
  return {from(pair.x, 0), from(pair.y, 0), from(pair.x, 1), from(pair.y, 1)};
}

/// The diagonal of a 64 x 64 result, for the lane's two rows.
__device__ inline LaneRows diagonal(const Accumulators& acc, int warp) {
  const int row = row_of(0);
  const auto from_quad = [&](int e) {
    float candidate = 0;
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      if (j == warp) candidate = row % 2 == 0 ? acc[8 * j + e] : acc[8 * j + e + 1];
    }
    return __shfl_sync(gpu::kAllLanes, candidate, row / 2, 4);
  };
  return {from_quad(0), from_quad(6)};
}

/// The sums over a row of `value(j, e)`, for the lane's two rows.
template <int Count = kFragments, class Value>
__device__ LaneRows row_sums(Value value) {
  float x[4] = {};
#pragma unroll
  for (int i = 0; i < 8 * Count; ++i) x[i % 4] += value(i / 8, i % 8);
  return for_rows([&](int e) { return gpu::lane_sum<4>(x[e] + x[e + 1]); });
}

/// Issues acc (+)= A B', where A is in registers and B is in shared memory. Here and below, the caller fences, commits
/// and waits.
template <class T, int Count, int Steps, class Matrix>
__device__ void multiply_by_transpose(float (&acc)[Count], const Fragment (&a)[Steps], const Matrix* b, bool add) {
#pragma unroll
  for (int step = 0; step < Steps; ++step) wgmma<T>(acc, a[step], along_rows(b, step), add || step > 0);
}

/// acc (+)= A B.
template <class T, int Count, int Steps, class Matrix>
__device__ void multiply(float (&acc)[Count], const Fragment (&a)[Steps], const Matrix* b, bool add) {
#pragma unroll
  for (int step = 0; step < Steps; ++step) wgmma<T>(acc, a[step], across_rows(b, step), add || step > 0);
}

/// acc = A B', with both in shared memory.
template <class T, int Count>
__device__ void multiply_by_transpose(Accumulators& acc, const SmemTile (&a)[Count], const SmemTile (&b)[Count]) {
#pragma unroll
  for (int step = 0; step < Count * kFragments; ++step)
    wgmma<T>(acc, along_rows(a, step), along_rows(b, step), step > 0);
}

}  // namespace verglas::hopper
