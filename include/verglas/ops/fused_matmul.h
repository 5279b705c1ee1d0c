// A grouped matmul with its epilogue, as one op for a framework to call and to differentiate:
//
//   c = grouped_matmul(x, w)        y = quantize(hadamard(glu(c)))
//
// Each step after the GEMM is optional. It expands into those ops, which is what a plan shows.
#pragma once

#include "verglas/graph.h"
#include "verglas/ops/glu.h"
#include "verglas/ops/quantize.h"

namespace verglas {

struct FusedMatmul {
  static constexpr std::string_view kName = "fused_matmul";

  /// As in `GroupedMatmul`.
  Format x_format = Format::none, w_format = Format::none;
  std::optional<DType> out_dtype{};
  /// For float operands: both are quantised to it before the GEMM.
  Format compute_format = Format::none;
  /// As in `Glu`. Without an activation there is no such step.
  std::optional<Activation> activation{};
  GluLayout glu_layout = GluLayout::halves;
  std::optional<double> limit{}, offset{}, slope{}, lower_limit{}, cap{}, value_cap{};
  /// Needs an activation.
  bool output_c = false;
  /// The size of a transform along features.
  std::optional<int64_t> hadamard{};
  /// As `format` and `scale_layout` in `Quantize`.
  Format out_format = Format::none;
  ScaleLayout scale_layout = ScaleLayout::row_major;
  VERGLAS_FIELDS(x_format, w_format, out_dtype, compute_format, activation, glu_layout, limit, offset, slope,
                 lower_limit, cap, value_cap, output_c, hadamard, out_format, scale_layout)

  /// Those of `GroupedMatmul` but `x_rows`, then `Hadamard`'s signs and `Quantize`'s norm. With an activation, `prob`
  /// multiplies its result instead of c.
  template <class T>
  struct Inputs {
    T x{}, w{}, offsets{}, x_scales{}, x_norm{}, w_scales{}, w_norm{}, w_pointers{}, w_scale_pointers{};
    T prob{}, alpha{}, row_scale{}, bias{}, bias_scale{}, w_zeros{}, signs{}, norm{};
    VERGLAS_FIELDS(x, w, offsets, x_scales, x_norm, w_scales, w_norm, w_pointers, w_scale_pointers, prob, alpha,
                   row_scale, bias, bias_scale, w_zeros, signs, norm)
  };

  template <class T>
  struct Outputs {
    T y{};                             ///< without an `out_format`
    T c{};                             ///< if asked for: [M,N], which backward needs
    T data{}, scales{}, found_norm{};  ///< with an `out_format`: `Quantize`'s data, scales and norm
    VERGLAS_FIELDS(y, c, data, scales, found_norm)
  };

  std::string_view label() const { return activation ? "grouped_matmul_glu" : "grouped_matmul"; }
  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

/// The gradients of a `FusedMatmul` whose result is not quantised. It expands into `HadamardBackward`, `GluBackward`
/// and `GroupedMatmulBackward`, and has the outputs of the last.
struct FusedMatmulBackward {
  static constexpr std::string_view kName = "fused_matmul_backward";

  /// As in `GroupedMatmulBackward`.
  Format x_format = Format::none, w_format = Format::none;
  bool output_d_x = true, output_d_w = true;
  bool output_d_prob = false, output_d_alpha = false, output_d_row_scale = false;
  bool output_d_bias = false, output_d_bias_scale = false;
  /// As in `FusedMatmul`. `compute_format` is that of both dgrad and wgrad.
  Format compute_format = Format::none;
  std::optional<Activation> activation{};
  GluLayout glu_layout = GluLayout::halves;
  std::optional<double> limit{}, offset{}, slope{}, lower_limit{}, cap{}, value_cap{};
  std::optional<int64_t> hadamard{};
  VERGLAS_FIELDS(x_format, w_format, output_d_x, output_d_w, output_d_prob, output_d_alpha, output_d_row_scale,
                 output_d_bias, output_d_bias_scale, compute_format, activation, glu_layout, limit, offset, slope,
                 lower_limit, cap, value_cap, hadamard)

  template <class T>
  struct Inputs {
    T d_y{};  ///< like y. Without an activation it has any float dtype
    T c{};    ///< with an activation: as the forward op gave it
    T x{}, w{}, offsets{}, x_scales{}, x_norm{}, w_scales{}, w_norm{}, w_pointers{}, w_scale_pointers{};
    T prob{}, alpha{}, row_scale{}, bias{}, bias_scale{}, w_zeros{}, signs{};
    VERGLAS_FIELDS(d_y, c, x, w, offsets, x_scales, x_norm, w_scales, w_norm, w_pointers, w_scale_pointers, prob, alpha,
                   row_scale, bias, bias_scale, w_zeros, signs)
  };

  template <class T>
  struct Outputs {
    T d_x{}, d_w{}, d_prob{}, d_alpha{}, d_row_scale{}, d_bias{}, d_bias_scale{};
    VERGLAS_FIELDS(d_x, d_w, d_prob, d_alpha, d_row_scale, d_bias, d_bias_scale)
  };

  std::string_view label() const { return activation ? "grouped_matmul_glu_backward" : "grouped_matmul_backward"; }
  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

}  // namespace verglas
