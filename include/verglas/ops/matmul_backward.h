// The gradients of `GroupedMatmul`. They take two GEMMs:
//
//   dgrad[m] = d_y[m] w[e]        wgrad[e] = sum over the rows m of expert e of (prob[m] row_scale[m] d_y[m])' x[m]
//
// Each may have a format, to which both of its operands are quantised along the axis that it sums over: N for dgrad,
// and the tokens for wgrad. Sums are in float32 either way.
#pragma once

#include "verglas/graph.h"
#include "verglas/ops/quantize.h"

namespace verglas {

/// Computes the gradients that are asked for, with at most one dgrad and one wgrad. Block-scaled operands count as
/// their values. Rows past the last offset affect nothing, and their gradients are zero.
///
/// It expands into the grouped matmuls, `Quantize`, `Dequantize`, `ScaleRows` and the two ops below, which is what a
/// plan shows.
struct GroupedMatmulBackward {
  static constexpr std::string_view kName = "grouped_matmul_backward";

  Format x_format = Format::none, w_format = Format::none;
  bool output_d_x = true, output_d_w = true;
  /// Each needs its operand.
  bool output_d_prob = false, output_d_alpha = false, output_d_row_scale = false;
  bool output_d_bias = false, output_d_bias_scale = false;
  /// A 4-bit dgrad needs an even N.
  Format dgrad_format = Format::none, wgrad_format = Format::none;
  VERGLAS_FIELDS(x_format, w_format, output_d_x, output_d_w, output_d_prob, output_d_alpha, output_d_row_scale,
                 output_d_bias, output_d_bias_scale, dgrad_format, wgrad_format)

  /// After d_y, those of `GroupedMatmul`.
  template <class T>
  struct Inputs {
    T d_y{};  ///< [M,N], of any float dtype. It is first rounded to that of x or w, if either is a float tensor
    T x{}, w{}, offsets{}, x_scales{}, x_norm{}, w_scales{}, w_norm{};
    /// dgrad reads separately allocated experts only if there is neither a `w_format` nor a `dgrad_format`.
    T w_pointers{}, w_scale_pointers{};
    T prob{}, alpha{}, row_scale{}, bias{}, bias_scale{}, w_zeros{};
    VERGLAS_FIELDS(d_y, x, w, offsets, x_scales, x_norm, w_scales, w_norm, w_pointers, w_scale_pointers, prob, alpha,
                   row_scale, bias, bias_scale, w_zeros)
  };

  template <class T>
  struct Outputs {
    T d_x{}, d_w{};  ///< [M,K] and [E,N,K], in the dtype of the rounded d_y
    /// float32, with the shapes of their operands.
    T d_prob{}, d_alpha{}, d_row_scale{}, d_bias{}, d_bias_scale{};
    VERGLAS_FIELDS(d_x, d_w, d_prob, d_alpha, d_row_scale, d_bias, d_bias_scale)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

/// The gradients of a grouped matmul that follow from dgrad and d_y with no further GEMM. With
/// p[m] = dgrad[m] . x[m] and b[m] = d_y[m] . bias[e], and sums over the rows of an expert:
///
///   d_x = prob alpha row_scale dgrad        d_prob = alpha row_scale p + bias_scale b
///   d_row_scale = prob alpha p              d_alpha = sum of prob row_scale p
///   d_bias_scale = prob b                   d_bias = sum of prob bias_scale d_y
///
/// An absent factor is 1, and without a bias b is 0. Rows past the last offset are not read, and their results are 0.
struct MatmulFactorsBackward {
  static constexpr std::string_view kName = "matmul_factors_backward";

  /// The first four need dgrad, and the last two a bias.
  bool output_d_x = false, output_d_prob = false, output_d_alpha = false, output_d_row_scale = false;
  bool output_d_bias = false, output_d_bias_scale = false;
  VERGLAS_FIELDS(output_d_x, output_d_prob, output_d_alpha, output_d_row_scale, output_d_bias, output_d_bias_scale)

  /// Each float has any float dtype.
  template <class T>
  struct Inputs {
    T offsets{};      ///< [E], int32 or int64
    T dgrad{}, x{};   ///< both [M,K], or neither
    T d_y{}, bias{};  ///< [M,N] and [E,N], or neither
    T prob{}, alpha{}, row_scale{}, bias_scale{};
    VERGLAS_FIELDS(offsets, dgrad, x, d_y, bias, prob, alpha, row_scale, bias_scale)
  };

  template <class T>
  struct Outputs {
    T d_x{};                                                         ///< like x
    T d_prob{}, d_alpha{}, d_row_scale{}, d_bias{}, d_bias_scale{};  ///< float32
    VERGLAS_FIELDS(d_x, d_prob, d_alpha, d_row_scale, d_bias, d_bias_scale)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

/// Splits prob[m] alpha[e] into a factor for each row and one for each expert. The power of two that brings the
/// expert's largest |prob| into (0.5, 1] moves from the first to the second. A float16 gradient times its row's factor
/// then cannot overflow, and the rows that matter most keep their size.
struct NormalizeProb {
  static constexpr std::string_view kName = "normalize_prob";

  VERGLAS_FIELDS()

  template <class T>
  struct Inputs {
    T prob{};     ///< [M], of a float dtype
    T offsets{};  ///< [E], as `GroupedMatmul`'s
    T alpha{};    ///< [E], of a float dtype; by default 1
    VERGLAS_FIELDS(prob, offsets, alpha)
  };

  template <class T>
  struct Outputs {
    T by_row{};     ///< [M], float32; zero past the last offset
    T by_expert{};  ///< [E], float32
    VERGLAS_FIELDS(by_row, by_expert)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

}  // namespace verglas
