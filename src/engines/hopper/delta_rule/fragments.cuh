// Elementwise work on the sums of a product, 16 x 16 block by block.
//
// Of each block a lane holds eight sums: sum e is in its row e / 2 % 2 (of two) and its column e % 2 + e / 4 * 2 (of
// four). A `Block` holds the same eight in pairs.
#pragma once

#include "engines/hopper/delta_rule/panels.cuh"

namespace verglas::hopper::delta_rule {

/// Where sum e lies within its block.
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

/// One float for each token of a chunk, ordered so that a lane reads its four columns of a block at once.
class PerToken {
 public:
  __device__ float& operator[](unsigned token) {
    return quads_[token / 16 * 4 + token / 2 % 4].values[token / 8 % 2 * 2 + token % 2];
  }
  __device__ float last() const { return quads_[kChunk / 4 - 1].values[3]; }

  /// Tokens 2 lane and 2 lane + 1.
  __device__ float2& lane_pair() { return reinterpret_cast<float2&>((*this)[2 * lane_index()]); }

  __device__ LaneColumns columns(int block) const { return quads_[block * 4 + lane_index() % 4]; }
  __device__ LaneRows rows(int block) const {
    const float* first = quads_[block * 4 + lane_index() / 8].values + lane_index() / 4 % 2;
    return {first[0], first[2]};
  }
  __device__ void set_rows(int block, LaneRows rows) {
    float* first = quads_[block * 4 + lane_index() / 8].values + lane_index() / 4 % 2;
    if (lane_index() % 4 != 0) return;
    first[0] = rows[0];
    first[2] = rows[2];
  }

 private:
  LaneColumns quads_[kChunk / 4];
};

__device__ inline void copy(Block& to, const Block& from) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = from[i];
}

/// Rounds `value(e)`, for each of a block's eight sums, to T.
template <class T, class Value>
__device__ void round_block(Block& x, Value value) {
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] = gpu::pack<T>(value(2 * i), value(2 * i + 1));
}

template <class T>
__device__ float element(const Block& x, int e) {
  const float2 pair = gpu::unpack<T>(x[e / 2]);
  return e % 2 == 0 ? pair.x : pair.y;
}

template <class T, int Count>
__device__ void round_all(Block (&x)[Count], const float (&sums)[8 * Count]) {
#pragma unroll
  for (int j = 0; j < Count; ++j) round_block<T>(x[j], [&](int e) { return sums[8 * j + e]; });
}

/// Keeps the elements with column <= row + `diagonal`, which is 0 or -1. The rest are cleared, not multiplied by zero:
/// they may be inf.
__device__ inline void keep_lower(Block& x, int diagonal) {
  const int reach = row_of(0) + diagonal - column_of(0);
  const uint32_t kept = reach > 0 ? 0xFFFFFFFF : reach == 0 ? 0x0000FFFF : 0;
  x[0] &= kept;
  x[2] = 0;
  x[3] &= kept;
}

template <int Count>
__device__ void scale(float (&sums)[Count], float factor) {
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] *= factor;
}

__device__ inline void scale_columns(float (&sums)[8 * kBlocks], const PerToken& factors) {
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    const LaneColumns factor = factors.columns(j);
#pragma unroll
    for (int e = 0; e < 8; ++e) sums[8 * j + e] *= factor[e];
  }
}

/// sums (+)= A B', where A is in registers and each row of `panels` is a row of B.
template <class T, int Sums, int Steps>
__device__ void multiply_by_transpose(float (&sums)[Sums], const Block (&a)[Steps], const Panel* panels, bool add) {
#pragma unroll
  for (int step = 0; step < Steps; ++step) wgmma<T>(sums, a[step], along_rows(panels, step), add || step > 0);
}

/// sums (+)= A B.
template <class T, int Sums, int Steps>
__device__ void multiply(float (&sums)[Sums], const Block (&a)[Steps], const Panel* panels, bool add) {
#pragma unroll
  for (int step = 0; step < Steps; ++step) wgmma<T>(sums, a[step], across_rows(panels, step), add || step > 0);
}

/// sums = A B', with both in shared memory.
template <class T, int Count>
__device__ void multiply_by_transpose(float (&sums)[8 * kBlocks], const Panel (&a)[Count], const Panel (&b)[Count]) {
#pragma unroll
  for (int step = 0; step < Count * kBlocks; ++step) wgmma<T>(sums, along_rows(a, step), along_rows(b, step), step > 0);
}

}  // namespace verglas::hopper::delta_rule
