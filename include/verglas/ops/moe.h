// A mixture-of-experts layer. With e = topk_indices[t,j] and p = topk_weights[t,j]:
//
//   y[t] = sum over j of p (activation(x[t] gate_up[e]' + gate_up_bias[e]) down[e]' + down_bias[e])
//
// An index outside [0,E) adds nothing. These ops expand into `Route`, the grouped matmuls and `Combine`, which is what
// a plan shows. Weights may be block-scaled. Those in `fp8_block`, with blocks of 128 x 128 or 1 x 128, multiply
// activations that are quantised to it too.
#pragma once

#include "verglas/graph.h"
#include "verglas/ops/glu.h"
#include "verglas/ops/quantize.h"

namespace verglas {

struct Moe {
  static constexpr std::string_view kName = "moe";

  /// As in `Glu`.
  Activation activation = Activation::swiglu;
  GluLayout glu_layout = GluLayout::halves;
  std::optional<double> limit{}, offset{}, slope{};
  Format gate_up_format = Format::none, down_format = Format::none;
  bool output_c = false;
  /// For float weights: both operands of each GEMM are first quantised to it.
  Format compute_format = Format::none;
  /// As in `Glu`.
  std::optional<double> lower_limit{}, cap{}, value_cap{};
  VERGLAS_FIELDS(activation, glu_layout, limit, offset, slope, gate_up_format, down_format, output_c, compute_format,
                 lower_limit, cap, value_cap)

  template <class T>
  struct Inputs {
    T x{};             ///< [T,H]: bfloat16, float16 or float32
    T topk_indices{};  ///< [T,k], int32 or int64
    T topk_weights{};  ///< [T,k], of any float dtype
    T gate_up{};       ///< [E,2I,H], or [E,I,H] for `srelu`; in x's dtype unless it has a format
    T down{};          ///< [E,H,I], likewise
    /// Each is optional, and of any float dtype: [E,2I] and [E,H].
    T gate_up_bias{}, down_bias{};
    T gate_up_scales{}, gate_up_norm{}, down_scales{}, down_norm{}, gate_up_zeros{}, down_zeros{};
    VERGLAS_FIELDS(x, topk_indices, topk_weights, gate_up, down, gate_up_bias, down_bias, gate_up_scales, gate_up_norm,
                   down_scales, down_norm, gate_up_zeros, down_zeros)
  };

  template <class T>
  struct Outputs {
    T y{};  ///< like x
    T c{};  ///< if asked for: [T k,2I] in x's dtype, the pre-activation in `Route`'s order
    VERGLAS_FIELDS(y, c)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

/// The first half of `Moe`'s backward pass, from y to c. The halves are apart so that c can be freed between them.
struct MoeDownBackward {
  static constexpr std::string_view kName = "moe_down_backward";

  Activation activation = Activation::swiglu;
  GluLayout glu_layout = GluLayout::halves;
  std::optional<double> limit{}, offset{}, slope{};
  Format down_format = Format::none;
  bool output_d_down = false, output_d_gate_up_bias = false;
  /// As in `GroupedMatmulBackward`, for the GEMM with `down` and for d_down. A 4-bit dgrad needs an even H.
  Format dgrad_format = Format::none, wgrad_format = Format::none;
  std::optional<double> lower_limit{}, cap{}, value_cap{};
  VERGLAS_FIELDS(activation, glu_layout, limit, offset, slope, down_format, output_d_down, output_d_gate_up_bias,
                 dgrad_format, wgrad_format, lower_limit, cap, value_cap)

  template <class T>
  struct Inputs {
    T d_y{}, c{}, topk_indices{}, topk_weights{}, down{}, down_bias{}, down_scales{}, down_norm{}, down_zeros{};
    VERGLAS_FIELDS(d_y, c, topk_indices, topk_weights, down, down_bias, down_scales, down_norm, down_zeros)
  };

  template <class T>
  struct Outputs {
    T d_c{};
    T d_topk_weights{};  ///< float32
    T d_down{};          ///< if asked for, in d_y's dtype
    T d_gate_up_bias{};  ///< if asked for, float32
    T d_down_bias{};     ///< with `down_bias`, float32
    VERGLAS_FIELDS(d_c, d_topk_weights, d_down, d_gate_up_bias, d_down_bias)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

/// The second half, from c to x.
struct MoeUpBackward {
  static constexpr std::string_view kName = "moe_up_backward";

  Format gate_up_format = Format::none;
  bool output_d_x = true, output_d_gate_up = false;
  /// As in `GroupedMatmulBackward`, for d_x and for d_gate_up. A 4-bit dgrad needs an even number of columns in d_c.
  Format dgrad_format = Format::none, wgrad_format = Format::none;
  VERGLAS_FIELDS(gate_up_format, output_d_x, output_d_gate_up, dgrad_format, wgrad_format)

  template <class T>
  struct Inputs {
    T d_c{}, x{}, topk_indices{}, gate_up{}, gate_up_scales{}, gate_up_norm{}, gate_up_zeros{};
    VERGLAS_FIELDS(d_c, x, topk_indices, gate_up, gate_up_scales, gate_up_norm, gate_up_zeros)
  };

  template <class T>
  struct Outputs {
    T d_x{}, d_gate_up{};  ///< each if asked for, in x's dtype
    VERGLAS_FIELDS(d_x, d_gate_up)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

}  // namespace verglas
