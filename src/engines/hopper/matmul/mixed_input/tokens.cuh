// The tokens: into a stage by cp.async, and there into the order in which the lanes hold the weights.
#pragma once

#include "device/cp_async.cuh"
#include "engines/hopper/matmul/mixed_input/shared.cuh"

namespace verglas::hopper::mixed_input {

/// A line is one token's values in one k-tile. Each lane of a quad multiplies `Eights` consecutive vectors of eight of
/// them. After the permutation, the line's 16-byte vector number `Eights j + e` holds pair j of each lane's e-th
/// vector, which is where wgmma's B expects it.
///
/// In a stage, each group of eight tokens is [segment][token][128 bytes].
template <int Eights>
struct TokenLayout {
  static constexpr int kSegmentBytes = 8 * 128, kGroupBytes = Eights / 2 * kSegmentBytes;

  /// The descriptor of wgmma's B.
  __device__ static SharedOperand<Major::k> operand(uint32_t stage) {
    return {SharedOperand<Major::k>::at(stage + kWeightBytes).low, kGroupBytes >> 4 | 1U << 30};
  }
};

/// One warp's groups of tokens. A thread copies one vector of a line, and `stmatrix` then spreads its four pairs.
///
/// The warp gets no more issue slots than a consumer does, so it must take fewer instructions for a k-tile. That is why
/// its addresses are constant distances from a few registers.
template <int Eights>
class TokenLoader : TokenLayout<Eights> {
  using TokenLayout<Eights>::kSegmentBytes, TokenLayout<Eights>::kGroupBytes;

 public:
  __device__ explicit TokenLoader(int warp) : first_token_(8 * warp) {
    const int lane = threadIdx.x % 32, line = lane / (4 * Eights), vec = lane % (4 * Eights);
    const int matrix_line = lane % 8 / Eights, matrix_vec = lane / 8 * Eights + lane % Eights;
    const int origin = kWeightBytes + warp * kGroupBytes;
    copied_ = origin + line * 128 + vec / 8 * kSegmentBytes + vec % 8 * 16;
    permuted_ = origin + matrix_line * 128 + matrix_vec / 8 * kSegmentBytes + (matrix_vec % 8 ^ matrix_line) * 16;
    k_ = lane % 4 * 8 * Eights + lane / 4 % Eights * 8;
    gpu::make_opaque(copied_, permuted_, k_);
  }

  /// Lane 8 g + i finds the row of x for token i of the warp's group g.
  __device__ __forceinline__ void start(const Params& a, const RowTile& tile) {
    const int r = first_token_ + threadIdx.x % 32 / 8 * 8 * kTokenWarps + threadIdx.x % 8;
    const int row = static_cast<int>(tile.begin) + r;
    source_ = r >= tile.rows ? kNone : a.x_rows ? a.x_rows.at(row) : row;
  }

  /// Starts the copies of one k-tile. Values past the end of a row are zero.
  __device__ __forceinline__ void request(const Params& a, uint32_t stage, int k_tile, int rows) const {
    const int k = k_tile * kLineValues + k_, own_token = threadIdx.x % 32 / (4 * Eights);
    const std::byte* column = a.x.data + 2 * k;
    uint32_t stride = a.x.row_stride;
    gpu::make_opaque(column, stride);
    int of_group = kNone;
    for_each_batch(rows, [&](int group, auto first, auto count) VERGLAS_INLINED {
      if (first == 0) of_group = __shfl_down_sync(gpu::kAllLanes, source_, 8 * group);
      unrolled<count>([&](int i) {
        const int line = (first + i) * kLinesAtOnce;
        const int source = __shfl_sync(gpu::kAllLanes, of_group, line + own_token);
        gpu::cp_async_zfill(stage + copied_ + group * kGroupStride + line * 128,
                            column + uint64_t{static_cast<uint32_t>(source)} * stride,
                            source != kNone && k < static_cast<int>(a.x.columns));
      });
    });
  }

  /// Permutes the lines of a k-tile whose copies are in.
  __device__ __forceinline__ void permute(uint32_t stage, int rows) const {
    for_each_batch(rows, [&](int group, auto first, auto count) VERGLAS_INLINED {
      const uint32_t from = stage + copied_ + group * kGroupStride, to = stage + permuted_ + group * kGroupStride;
      uint4 x[count];
      unrolled<count>([&](int i) { x[i] = gemm::load_shared(from + (first + i) * kLinesAtOnce * 128); });
      unrolled<count>([&](int i) {
        const int line = (first + i) * kLinesAtOnce;
        const uint4 y = Eights == 8 ? gemm::paired_as_nibbles(x[i]) : x[i];
        stmatrix((to ^ line * 16) + line * 128, {y.x, y.y, y.z, y.w});
      });
    });
    fence_proxy_async();
  }

 private:
  static constexpr int kLinesAtOnce = 8 / Eights, kLineValues = 32 * Eights, kNone = -1;
  static constexpr int kGroupStride = kTokenWarps * kGroupBytes;

  // An item is the `kLinesAtOnce` lines of one instruction. Calls `visit(group, first, count)` for batches of them that
  // cover each group's tokens: all at once, or for few tokens 1, 1 and 2.
  template <class Visit>
  __device__ __forceinline__ void for_each_batch(int rows, Visit visit) const {
#pragma unroll 1
    for (int group = 0, left = rows - first_token_; left > 0; ++group, left -= 8 * kTokenWarps) {
      const auto in_group = [&](auto first, auto count) VERGLAS_INLINED { visit(group, first, count); };
      if (left > 4) {
        in_group(std::integral_constant<int, 0>{}, std::integral_constant<int, Eights>{});
      } else {
        batches_from<0>(left, in_group);
      }
    }
  }

  template <int First, class Visit>
  __device__ __forceinline__ static void batches_from(int lines, Visit visit) {
    constexpr int kCount = std::max(First, 1);
    visit(std::integral_constant<int, First>{}, std::integral_constant<int, kCount>{});
    if constexpr (First + kCount < Eights / 2) {
      if ((First + kCount) * kLinesAtOnce < lines) batches_from<First + kCount>(lines, visit);
    }
  }

  int first_token_, source_ = kNone;
  // In a stage: where this thread copies its vector of the first item, and its row address for `stmatrix`.
  uint32_t copied_, permuted_;
  // Of that vector's first value, in a k-tile.
  int k_;
};

}  // namespace verglas::hopper::mixed_input
