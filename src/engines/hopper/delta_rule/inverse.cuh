// The inverse of I - N, for a strictly lower triangular 64 x 64 matrix N, by one warpgroup. With N = -A this is the T
// of the WY representation (docs/delta_rule.md).
//
// Diagonal blocks of 8 x 8 are inverted by substitution, and merged into larger inverses by MMAs, which is as stable as
// substitution. Everything is held in fp16, so the kernels run a balanced recurrence that has the same states and
// outputs: each key and value is multiplied by the s of `balance`, and each beta is divided by s^2. While the
// recurrence is stable, the entries of N and of the inverse are then at most 2, whatever the size of the keys.
//
// The scan must multiply by this inverse exactly as it is, in fp16. With repeated keys every row of it holds the same
// entries. Rounding them again, after a scaling or to bfloat16, gives errors that add up over the chunk instead of
// cancelling, and the state can even diverge.
#pragma once

#include "engines/hopper/tile/fragments.cuh"

namespace verglas::hopper::delta_rule {

/// The blocks of a 64 x 64 matrix that are on or below its diagonal, in shared memory.
class LowerFragments {
 public:
  __device__ void store(int row, int column, const Fragment& x) { stmatrix(address(row, column), x); }
  __device__ void load(Fragment& x, int row, int column) const { gpu::ldmatrix(x, address(row, column)); }
  /// The block as the B operands of two MMAs: x[0] and x[1] give its left half, and x[2] and x[3] its right.
  __device__ void load_as_right_factor(Fragment& x, int row, int column) const {
    gpu::ldmatrix<true>(x, address(row, column));
  }

 private:
  __device__ uint32_t address(unsigned row, unsigned column) const {
    return shared_address(&rows_[row * (row + 1) / 2 + column][lane_index()]);
  }

  uint4 rows_[kFragments * (kFragments + 1) / 2][32];
};

/// How many fp16 terms hold each entry of N, and each intermediate of the merge. With one term the inverse is more
/// accurate than the rest of a bfloat16 call. An fp16 call needs two.
template <class T>
constexpr int kInverseTerms = std::is_same_v<T, gpu::fp16> ? 2 : 1;

/// A fragment as the sum of a high fp16 term and, if `Terms` is 2, a low one.
template <int Terms>
struct TwoTermFragment {
  Fragment terms[Terms];

  template <class Value>
  __device__ explicit TwoTermFragment(Value value) {
    round_fragment<gpu::fp16>(terms[0], value);
    if constexpr (Terms > 1)
      round_fragment<gpu::fp16>(terms[1], [&](int e) { return value(e) - element<gpu::fp16>(terms[0], e); });
  }

  __device__ void store(LowerFragments (&blocks)[Terms], int row, int column) const {
#pragma unroll
    for (int i = 0; i < Terms; ++i) blocks[i].store(row, column, terms[i]);
  }
};

namespace detail {

/// The inverse of I - N for an 8 x 8 block, by substitution on the CUDA cores. On the tensor cores each dependent step
/// would queue behind the consumers' wgmmas.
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
  float acc[4] = {};
  gpu::mma_16x8x8<gpu::fp16>(acc, a, 0, gpu::transpose_8x8(b));
  return gpu::pack<gpu::fp16>(acc[0], acc[1]);
}

/// acc += a B, where B is block (`row`, `column`).
__device__ inline void multiply_add(float (&acc)[2][4], const Fragment& a, const LowerFragments& blocks, int row,
                                    int column) {
  Fragment b;
  blocks.load_as_right_factor(b, row, column);
  gpu::mma_16x8x16<gpu::fp16>(acc[0], a, b[0], b[1]);
  gpu::mma_16x8x16<gpu::fp16>(acc[1], a, b[2], b[3]);
}

}  // namespace detail

/// The balancing factor s of each key: 1 / |k| for a key that is not normalised and is longer than 1, and otherwise 1.
__device__ inline LaneRows balance(bool normalised, LaneRows inverse_norm) {
  return for_rows([&](int e) { return normalised ? 1 : fminf(inverse_norm[e], 1); });
}

/// Whether no update I - beta k k' can lengthen a state, which holds if its step size beta |k|^2 is from 0 to 2. Each
/// lane of a warp has two of the step sizes.
__device__ inline bool all_contract(float2 step_sizes) {
  const auto contracts = [](float x) { return x >= 0 && x <= 2; };
  return __all_sync(gpu::kAllLanes, contracts(step_sizes.x) && contracts(step_sizes.y)) != 0;
}

/// Replaces a diagonal block of N by that block's inverse. Only the part below the diagonal is read.
__device__ inline void invert_diagonal(Fragment& x) {
  keep_lower(x, -1);
  x[0] = detail::invert_8x8(x[0]);
  x[3] = detail::invert_8x8(x[3]);
  x[1] = detail::multiply_8x8(detail::multiply_8x8(x[3], x[1]), x[0]);
}

/// `blocks` holds the terms of N below the diagonal, `blocks[0]` the inverses on it, and `x[0]` this warp's. Makes the
/// rest of this warp's row of the inverse X: `x[d]` is the block d places left of the diagonal, for d up to `warp`.
template <int Terms>
__device__ void invert_row(Fragment (&x)[kFragments], const LowerFragments (&blocks)[Terms], int warp) {
  // X (I - N) = I gives X[i][j] = (the sum over j < k <= i of X[i][k] N[k][j]) X[j][j].
#pragma unroll
  for (int d = 1; d < kFragments; ++d) {
    if (d > warp) break;
    float coupled[2][4] = {}, solved[2][4] = {};
#pragma unroll
    for (int i = 0; i < d * Terms; ++i)
      detail::multiply_add(coupled, x[i / Terms], blocks[i % Terms], warp - i / Terms, warp - d);
    const TwoTermFragment<Terms> left([&](int e) { return coupled[e / 4][e % 4]; });
#pragma unroll
    for (const Fragment& term : left.terms) detail::multiply_add(solved, term, blocks[0], warp - d, warp - d);
    round_fragment<gpu::fp16>(x[d], [&](int e) { return solved[e / 4][e % 4]; });
  }
}

/// Calls `emit(j, block)` with the blocks of the row that `invert_row` made.
template <class Emit>
__device__ void emit_inverse(const Fragment (&x)[kFragments], int warp, Emit emit) {
#pragma unroll
  for (int d = 0; d < kFragments; ++d) {
    if (d <= warp) emit(warp - d, x[d]);
  }
}

}  // namespace verglas::hopper::delta_rule
