// RMS norm over the last axis, computed in float32:
//
//   sum = x + residual, rounded to x's dtype
//   y   = sum / sqrt(mean(sum^2) + eps) * w * activation(gate)
//
// Without `norm_before_gate`, sum * activation(gate) takes the place of sum in y, and the last factor is left out.
#pragma once

#include "verglas/op.h"

namespace verglas {

enum class GateActivation : uint8_t { silu, sigmoid };

constexpr std::string_view enumerator_names(GateActivation /*tag*/) { return "silu, sigmoid"; }

struct RmsNorm {
  static constexpr std::string_view kName = "rms_norm";

  double eps = 1e-6;
  /// w is 1 + weight instead of weight.
  bool zero_centered = false;
  GateActivation gate_activation = GateActivation::silu;
  /// Take a mean for each run of this many channels, instead of one for all D. It divides D.
  std::optional<int64_t> group_size{};
  bool norm_before_gate = true;
  VERGLAS_FIELDS(eps, zero_centered, gate_activation, group_size, norm_before_gate)

  template <class T>
  struct Inputs {
    T x{};         ///< [...,D]: bfloat16, float16 or float32
    T weight{};    ///< [D], in any of those dtypes; without it w is 1
    T gate{};      ///< optional, like x
    T residual{};  ///< optional, like x
    VERGLAS_FIELDS(x, weight, gate, residual)
  };

  template <class T>
  struct Outputs {
    T y{};    ///< like x
    T sum{};  ///< like x, if there is a residual
    VERGLAS_FIELDS(y, sum)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
};

/// The gradients of `RmsNorm`, each with the shape and dtype of its input.
struct RmsNormBackward {
  static constexpr std::string_view kName = "rms_norm_backward";

  double eps = 1e-6;
  bool zero_centered = false;
  GateActivation gate_activation = GateActivation::silu;
  std::optional<int64_t> group_size{};
  bool norm_before_gate = true;
  VERGLAS_FIELDS(eps, zero_centered, gate_activation, group_size, norm_before_gate)

  template <class T>
  struct Inputs {
    T x{};  ///< what was normalised: `sum`, if there was a residual
    T weight{}, gate{};
    T d_y{};    ///< like x
    T d_sum{};  ///< optional, like x
    VERGLAS_FIELDS(x, weight, gate, d_y, d_sum)
  };

  template <class T>
  struct Outputs {
    T d_x{};  ///< also the residual's gradient
    T d_weight{}, d_gate{};
    VERGLAS_FIELDS(d_x, d_weight, d_gate)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
};

}  // namespace verglas
