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
  /// `gain` undoes a power of two by which a mainloop keeps its operands in range.
  explicit Linear(const Gemm& p, float gain = 1)
      : prob_(p.prob),
        alpha_(p.alpha),
        row_scale_(p.row_scale),
        bias_scale_(p.bias_scale),
        bias_(p.bias),
        a_norms_(p.a.norms),
        b_norms_(p.b.norms),
        b_norm_stride_(p.b.norm_stride),
        second_norm_(p.b.second_norm),
        columns_(p.b.rows),
        gain_(gain),
        is_identity_(!p.prob && !p.alpha && !p.row_scale && !p.bias && a_norms_ == nullptr && b_norms_ == nullptr &&
                     gain == 1) {}

  __device__ bool changes(const Tile& tile) const { return !is_identity_ && tile.has_mainloop; }

  __device__ bool has_bias() const { return static_cast<bool>(bias_); }
  __device__ float bias_at(int expert, int64_t column) const { return bias_.at(expert, column); }
  /// Zero if there is none.
  __device__ float bias(int expert, int64_t column) const {
    return bias_ && column < columns_ ? bias_.at(expert, column) : 0;
  }

  __device__ float expert_scale(int expert) const {
    const float a_norm = a_norms_ != nullptr ? *a_norms_ : 1;
    const float b_norm = b_norms_ != nullptr && !scales_columns() ? b_norms_[expert * b_norm_stride_] : 1;
    return factor(alpha_, expert) / a_norm / b_norm * gain_;
  }

  /// Whether each half of the columns has a norm of its own. The sums are then multiplied by `column_scale` first.
  __device__ bool scales_columns() const { return second_norm_ != 0; }
  __device__ float column_scale(int expert, int64_t column) const {
    return 1 / b_norms_[expert * b_norm_stride_ + (2 * column >= columns_ ? second_norm_ : 0)];
  }

  /// The scale of a row, and that of its bias.
  __device__ float2 factors_of_row(int expert, int64_t row) const {
    const float prob = factor(prob_, row);
    return {prob * factor(row_scale_, row) * expert_scale(expert), prob * factor(bias_scale_, row)};
  }

  /// Fills them in for row `r` of the tile.
  template <int Rows>
  __device__ void find_factors(RowFactors<Rows>& factors, const Tile& tile, int r) const {
    if (r >= tile.rows) return;
    const auto [scale, bias] = factors_of_row(tile.expert, tile.begin + r);
    factors.scale[r] = scale, factors.bias[r] = bias;
  }

 private:
  __device__ static float factor(const gpu::Tensor<1>& x, int64_t i) { return x ? x.at(i) : 1.0F; }

  gpu::Tensor<1> prob_, alpha_, row_scale_, bias_scale_;
  gpu::Tensor<2> bias_;
  const float *a_norms_, *b_norms_;
  int64_t b_norm_stride_, second_norm_, columns_;
  float gain_;
  bool is_identity_;
};

}  // namespace verglas::matmul
