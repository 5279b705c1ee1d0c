// The inverse of I - N, for a strictly lower triangular 64 x 64 matrix N, by one warpgroup.
//
// Small inverses are merged into larger ones by products, which is as stable as substitution. All is held in fp16, so
// the caller inverts diag(1 / s) N diag(s) instead, with s from `balance`: that matrix and its inverse are at most 2 in
// magnitude while the recurrence is stable, whatever the size of the keys.
#pragma once

#include "engines/hopper/delta_rule/fragments.cuh"

namespace verglas::hopper::delta_rule {

/// The blocks of a 64 x 64 matrix that are on or below its diagonal, in shared memory.
class LowerBlocks {
 public:
  __device__ void store(int row, int column, const Block& x) { store_matrices(address(row, column), x); }
  __device__ void load(Block& x, int row, int column) const { gpu::load_matrices(x, address(row, column)); }
  /// The block as the B operands of two products: x[0] and x[1] give its left half, and x[2] and x[3] its right.
  __device__ void load_as_right_factor(Block& x, int row, int column) const {
    gpu::load_matrices<true>(x, address(row, column));
  }

 private:
  __device__ uint32_t address(unsigned row, unsigned column) const {
    return shared_address(&rows_[row * (row + 1) / 2 + column][lane_index()]);
  }

  uint4 rows_[kBlocks * (kBlocks + 1) / 2][32];
};

namespace detail {

/// The inverse of I - N for an 8 x 8 block, by substitution. This is not for the tensor cores: each dependent step
/// there would wait behind the scan's products.
__device__ inline uint32_t invert_8x8(uint32_t block) {
  const int lane = lane_index();
  const auto n = reinterpret_cast<const __half2&>(block);
  __half2 x = __floats2half2_rn(row_of(0) == column_of(0) ? 1 : 0, row_of(0) == column_of(1) ? 1 : 0);
#pragma unroll
  for (int k = 0; k < 7; ++k) {
    // Row k is final. Each later row gains N[row][k] times it.
    const __half2 pair = __shfl_sync(gpu::kAllLanes, n, k / 2, 4);
    x = __hfma2(k % 2 == 0 ? __low2half2(pair) : __high2half2(pair), __shfl_sync(gpu::kAllLanes, x, 4 * k + lane % 4),
                x);
  }
  return reinterpret_cast<const uint32_t&>(x);
}

/// a b for 8 x 8 matrices.
__device__ inline uint32_t multiply_8x8(uint32_t a, uint32_t b) {
  float sums[4] = {};
  gpu::mma_16x8x8<gpu::fp16>(sums, a, 0, gpu::transpose_8x8(b));
  return gpu::pack<gpu::fp16>(sums[0], sums[1]);
}

/// sums += a B, where B is block (`row`, `column`).
__device__ inline void multiply_add(float (&sums)[2][4], const Block& a, const LowerBlocks& blocks, int row,
                                    int column) {
  Block b;
  blocks.load_as_right_factor(b, row, column);
  gpu::mma_16x8x16<gpu::fp16>(sums[0], a, b[0], b[1]);
  gpu::mma_16x8x16<gpu::fp16>(sums[1], a, b[2], b[3]);
}

__device__ inline void round_sums(Block& x, const float (&sums)[2][4]) {
  round_block<gpu::fp16>(x, [&](int e) { return sums[e / 4][e % 4]; });
}

}  // namespace detail

/// s: the inverse norm of a key that is used with a norm above 1, and otherwise 1.
__device__ inline LaneRows balance(bool normalised, LaneRows inverse_norm) {
  return for_rows([&](int e) { return normalised ? 1 : fminf(inverse_norm[e], 1); });
}

/// Replaces a diagonal block of N by that block's inverse. Only the part below the diagonal is read.
__device__ inline void invert_diagonal(Block& x) {
  keep_lower(x, -1);
  x[0] = detail::invert_8x8(x[0]);
  x[3] = detail::invert_8x8(x[3]);
  x[1] = detail::multiply_8x8(detail::multiply_8x8(x[3], x[1]), x[0]);
}

/// `blocks` holds N below the diagonal and the inverses on it, and `x[0]` this warp's. Makes the rest of this warp's
/// row of the inverse X: `x[d]` is the block d places left of the diagonal, for d up to `warp`.
__device__ inline void invert_row(Block (&x)[kBlocks], const LowerBlocks& blocks, int warp) {
  // X (I - N) = I gives X[i][j] = (the sum over j < k <= i of X[i][k] N[k][j]) X[j][j].
#pragma unroll
  for (int d = 1; d < kBlocks; ++d) {
    if (d > warp) break;
    float coupled[2][4] = {};
#pragma unroll
    for (int nearer = 0; nearer < d; ++nearer)
      detail::multiply_add(coupled, x[nearer], blocks, warp - nearer, warp - d);
    Block left;
    detail::round_sums(left, coupled);
    float solved[2][4] = {};
    detail::multiply_add(solved, left, blocks, warp - d, warp - d);
    detail::round_sums(x[d], solved);
  }
}

/// Calls `emit(j, block)` with the blocks of diag(rows) X diag(columns) that `invert_row` made.
template <class T, class Emit>
__device__ void scaled_inverse(const Block (&x)[kBlocks], int warp, LaneRows rows, const PerToken& columns, Emit emit) {
  LaneColumns next = columns.columns(warp);
#pragma unroll
  for (int d = 0; d < kBlocks; ++d) {
    if (d > warp) break;
    const LaneColumns column = next;
    if (d + 1 < kBlocks) next = columns.columns(max(warp - d - 1, 0));
    Block block;
    round_block<T>(block, [&](int e) { return element<gpu::fp16>(x[d], e) * rows[e] * column[e]; });
    emit(warp - d, block);
  }
}

}  // namespace verglas::hopper::delta_rule
