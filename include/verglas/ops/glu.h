// Gated linear units. A row of c holds I gates G and I values U, and y = prob activation(G, U).
#pragma once

#include "verglas/op.h"

namespace verglas {

enum class Activation : uint8_t {
  /// U G sigmoid(G).
  swiglu,
  /// (U' + offset) G' sigmoid(slope G'), with G' = min(G, limit) and U' = clamp(U, lower_limit, limit).
  clamped_swiglu,
  /// U gelu(G), in the tanh form.
  geglu,
  /// relu(c)^2, or with a `cap` (cap tanh(relu(c) / cap))^2. It has no gate half, so c is [M,I] and the layout has no
  /// effect.
  srelu,
  /// U gelu(G), in the exact form, with erf.
  geglu_erf,
  /// cap tanh(G / cap) sigmoid(G) value_cap tanh(U / value_cap).
  situglu,
};

constexpr std::string_view enumerator_names(Activation /*tag*/) {
  return "swiglu, clamped_swiglu, geglu, srelu, geglu_erf, situglu";
}

/// Where G and U lie in a row. G comes first in each.
enum class GluLayout : uint8_t {
  halves,
  /// Blocks of 32, which must divide I.
  interleaved32,
  /// Alternating columns.
  interleaved,
};

constexpr std::string_view enumerator_names(GluLayout /*tag*/) { return "halves, interleaved32, interleaved"; }

struct Glu {
  static constexpr std::string_view kName = "glu";
  /// Those of gpt-oss.
  static constexpr double kDefaultLimit = 7, kDefaultOffset = 1, kDefaultSlope = 1.702;
  /// Those of Kimi K3, for `situglu`.
  static constexpr double kDefaultCap = 4, kDefaultValueCap = 25;

  Activation activation = Activation::swiglu;
  GluLayout glu_layout = GluLayout::halves;
  /// Only `clamped_swiglu` takes these, `clamp_gate_below` and `lower_limit`.
  std::optional<double> limit{}, offset{}, slope{};
  /// G' = clamp(G, lower_limit, limit).
  bool clamp_gate_below = false;
  /// By default -limit.
  std::optional<double> lower_limit{};
  /// `situglu` takes both, and `srelu` the first.
  std::optional<double> cap{}, value_cap{};
  VERGLAS_FIELDS(activation, glu_layout, limit, offset, slope, clamp_gate_below, lower_limit, cap, value_cap)

  template <class T>
  struct Inputs {
    T c{};        ///< [M,2I]: bfloat16, float16 or float32
    T prob{};     ///< optional, of a float dtype: [M]
    T offsets{};  ///< optional: [E] end rows. Rows past the last are not read, and their results are zero
    VERGLAS_FIELDS(c, prob, offsets)
  };

  template <class T>
  struct Outputs {
    T y{};  ///< [M,I] in c's dtype
    VERGLAS_FIELDS(y)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

/// The gradients of `Glu`, whose options it repeats.
struct GluBackward {
  static constexpr std::string_view kName = "glu_backward";

  Activation activation = Activation::swiglu;
  GluLayout glu_layout = GluLayout::halves;
  std::optional<double> limit{}, offset{}, slope{};
  bool clamp_gate_below = false;
  bool output_d_bias = false;
  bool output_y = false;
  std::optional<double> lower_limit{}, cap{}, value_cap{};
  VERGLAS_FIELDS(activation, glu_layout, limit, offset, slope, clamp_gate_below, output_d_bias, output_y, lower_limit,
                 cap, value_cap)

  template <class T>
  struct Inputs {
    T d_y{};  ///< [M,I] in c's dtype
    T c{}, prob{}, offsets{};
    VERGLAS_FIELDS(d_y, c, prob, offsets)
  };

  template <class T>
  struct Outputs {
    T d_c{};     ///< like c
    T d_prob{};  ///< with `prob`: [M], float32
    T d_bias{};  ///< if asked for: [E,2I], float32, the sum of d_c over each expert's rows. E is 1 without offsets
    T y{};       ///< if asked for: the forward result, which the next layer's weight gradient needs
    VERGLAS_FIELDS(d_c, d_prob, d_bias, y)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

}  // namespace verglas
