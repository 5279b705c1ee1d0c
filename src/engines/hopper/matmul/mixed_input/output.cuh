// From a work tile's accumulators to y. Each warp stores its own, with no barrier and no shared memory.
#pragma once

#include "device/predicated.cuh"
#include "engines/hopper/matmul/mixed_input/tokens.cuh"

namespace verglas::hopper::mixed_input {

/// Four for each eight tokens: two tokens of the lane's first row of the weights, and then of its second.
using Accumulators = float[kMostTokens / 2];

/// The whole warp calls this.
__device__ __forceinline__ void find_factors(const Params& a, const RowTile& tile, TokenFactors* factors) {
#pragma unroll 1
  for (int r = threadIdx.x % 32; r < tile.rows; r += 32) {
    const int row = static_cast<int>(tile.begin) + r;
    const float prob = a.prob ? a.prob.at(row) : 1;
    const auto [scale, bias] = a.linear.factors_of_row(tile.expert, row);
    factors[r] = {scale, bias, prob, row};
  }
}

/// The epilogue of one warp in one work tile. Its stores are predicated, because one divergent branch would stop the
/// compiler from keeping the mainloop's state in uniform registers.
class Output {
 public:
  __device__ __forceinline__ Output(const Params& a, const LanePlace& place, int expert, int column_tile) {
    // Once its 16-bit values are transposed, a lane has four adjacent columns of one token, or two of an activation.
    const bool is_wide = a.y.dtype == DType::float32;
    const int column = column_tile * a.partition.tile_width +
                       (is_wide ? place.column : place.warp_column + threadIdx.x % 4 * (a.is_gated() ? 2 : 4));
    first_ = a.y.data + column * (is_wide ? 4 : 2);
    token_ = column >= static_cast<int>(a.y.columns) ? kMostTokens
             : is_wide                               ? threadIdx.x % 4 * 2
                                                     : threadIdx.x % 32 / 4;
    gpu::make_opaque(first_, token_);
    if (!a.linear.has_bias() && !a.linear.scales_columns()) return;
    const int row = place.weight_row(a, column_tile);
    unrolled<2>([&](int i) {
      if (a.linear.has_bias()) biases_[i] = a.linear.bias_at(expert, row + i * a.pairs.distance);
      if (a.linear.scales_columns()) scales_[i] = a.linear.column_scale(expert, row + i * a.pairs.distance);
    });
  }

  /// `x` is the accumulators of eight tokens, of which `count` or more exist.
  __device__ __forceinline__ void finish(const Params& a, Run<4> x, const TokenFactors* factors, int count) const {
    const TokenFactors own[2] = {factors[threadIdx.x % 4 * 2], factors[threadIdx.x % 4 * 2 + 1]};
    unrolled<4>([&](int i) { x[i] = fmaf(own[i % 2].scale, scales_[i / 2] * x[i], own[i % 2].bias * biases_[i / 2]); });
    if (a.has_glu) {
      round_run(a.y.dtype, x);
      if (a.is_gated()) {
        activate_run(a.options, Run<2>{{x[0], x[1]}}, Run<2>{{x[2], x[3]}},
                     [&](int i, const Activated<float>& activated) { x[i] = own[i].prob * activated.y; });
      } else {
        with_ungated_formula(a.options, [&]<class Formula>(Formula) VERGLAS_INLINED {
          unrolled<4>([&](int i) { x[i] = own[i % 2].prob * Formula::template of<FastMath>(a.options, x[i], 0.0F).y; });
        });
      }
    }
    if (a.y.dtype == DType::float32) return store_floats(a, x, own, count);
    with_half_type(a.y.dtype,
                   [&]<class T>(T) { store(a, gpu::pack<T>(x[0], x[1]), gpu::pack<T>(x[2], x[3]), factors, count); });
  }

 private:
  __device__ float* in_row(const Params& a, int row) const {
    return reinterpret_cast<float*>(first_ + uint64_t{static_cast<uint32_t>(row)} * a.y.row_stride);
  }

  __device__ __forceinline__ void store(const Params& a, uint32_t first, uint32_t second, const TokenFactors* factors,
                                        int count) const {
    float* at = in_row(a, factors[token_ & 7].target);
    const float low = float_of(gpu::transpose_8x8(first));
    if (a.is_gated()) return gpu::store_if(token_ < count, at, low);
    gpu::store_if(token_ < count, reinterpret_cast<float2*>(at), {low, float_of(gpu::transpose_8x8(second))});
  }

  __device__ __forceinline__ void store_floats(const Params& a, const Run<4>& x, const TokenFactors (&own)[2],
                                               int count) const {
    unrolled<4>([&](int i) {
      gpu::store_if(token_ + i % 2 < count && (i < 2 || !a.is_gated()), in_row(a, own[i % 2].target) + i / 2 * 2, x[i]);
    });
  }

  // The lane's first column in row 0 of y, and the first of the eight tokens that it stores, unless it has no column.
  std::byte* first_;
  int token_;
  float scales_[2] = {1, 1}, biases_[2] = {};
};

/// The whole block calls this.
__device__ __forceinline__ void clear_rows_past_the_offsets(const Params& a) {
#pragma unroll 1
  for (uint32_t index = a.table.counts->live + blockIdx.x; index < a.table.counts->all; index += gridDim.x) {
    const RowTile tile = a.table.tiles[index];
#pragma unroll 1
    for (int r = 0; r < tile.rows; ++r) {
#pragma unroll 1
      for (int column = threadIdx.x * 8; column < a.y.columns; column += kThreads * 8)
        store_run<8, true>(a.y, {0, tile.begin + r, column, a.y.columns}, Run<8>{});
    }
  }
}

}  // namespace verglas::hopper::mixed_input
