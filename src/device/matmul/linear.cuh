// The factors and the bias of a GEMM, which a kernel applies to its accumulators.
#pragma once

#include "device/matmul/epilogue.cuh"
#include "device/matmul/schedule.cuh"

namespace verglas::matmul {

/// y[m, n] = scale[m] sum[m, n] + bias[m] bias_row[n]. `prob` is the GLU's.
template <int Rows>
struct RowFactors {
  float scale[Rows], bias[Rows], prob[Rows];
};

/// The GLU's `prob` for row `r` of the tile.
__device__ inline float glu_prob(const Epilogue& e, const Tile& tile, int r) {
  return r >= tile.rows || !tile.has_mainloop ? 0 : e.prob ? e.prob.at(tile.begin + r) : 1;
}

class Linear {
 public:
  explicit Linear(const Gemm& p)
      : prob_(p.prob),
        alpha_(p.alpha),
        row_scale_(p.row_scale),
        bias_scale_(p.bias_scale),
        bias_(p.bias),
        a_norms_(p.a.norms),
        b_norms_(p.b.norms),
        b_norm_stride_(p.b.norm_stride),
        columns_(p.b.rows),
        is_identity_(!p.prob && !p.alpha && !p.row_scale && !p.bias && a_norms_ == nullptr && b_norms_ == nullptr) {}

  __device__ bool changes(const Tile& tile) const { return !is_identity_ && tile.has_mainloop; }

  __device__ float bias(const Tile& tile, int64_t column) const {
    return bias_ && column < columns_ ? bias_.at(tile.expert, column) : 0;
  }

  __device__ float expert_scale(const Tile& tile) const {
    const float a_norm = a_norms_ != nullptr ? *a_norms_ : 1;
    const float b_norm = b_norms_ != nullptr ? b_norms_[tile.expert * b_norm_stride_] : 1;
    return factor(alpha_, tile.expert) / a_norm / b_norm;
  }

  /// Fills in the scale and bias of row `r` of the tile.
  template <int Rows>
  __device__ void find_factors(RowFactors<Rows>& factors, const Tile& tile, int r) const {
    if (r >= tile.rows) return;
    const int64_t row = tile.begin + r;
    const float prob = factor(prob_, row);
    factors.scale[r] = prob * factor(row_scale_, row) * expert_scale(tile);
    factors.bias[r] = prob * factor(bias_scale_, row);
  }

 private:
  __device__ static float factor(const gpu::Tensor<1>& x, int64_t i) { return x ? x.at(i) : 1.0F; }

  gpu::Tensor<1> prob_, alpha_, row_scale_, bias_scale_;
  gpu::Tensor<2> bias_;
  const float *a_norms_, *b_norms_;
  int64_t b_norm_stride_, columns_;
  bool is_identity_;
};

}  // namespace verglas::matmul
