// Hyena's two causal convolutions, back to back. With `conv` as in causal_conv1d.h, from a zero history:
//
//   p    = conv(x, weights_proj)
//   u[c] = p[3c+1] p[3c+2]
//   y[c] = p[3c] (conv(u, weights_mixer)[c] + skip_bias[c] u[c])
#pragma once

#include "verglas/op.h"

namespace verglas {

struct B2bCausalConv1d {
  static constexpr std::string_view kName = "b2b_causal_conv1d";
  static constexpr int64_t kMinWidth = 2, kMaxProjWidth = 32, kMaxMixerWidth = 256;

  VERGLAS_FIELDS()

  /// Each is bfloat16, float16 or float32.
  template <class T>
  struct Inputs {
    T x{};              ///< [B,3D,T]
    T weights_proj{};   ///< [3D,Wp]
    T weights_mixer{};  ///< [D,Wm]
    T skip_bias{};      ///< [D]
    VERGLAS_FIELDS(x, weights_proj, weights_mixer, skip_bias)
  };

  template <class T>
  struct Outputs {
    T y{};  ///< [B,D,T] in x's dtype
    VERGLAS_FIELDS(y)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
};

/// The gradients of `B2bCausalConv1d`, each with the shape and dtype of its input.
struct B2bCausalConv1dBackward {
  static constexpr std::string_view kName = "b2b_causal_conv1d_backward";

  /// False gives `d_x` alone.
  bool output_d_weights = true;
  VERGLAS_FIELDS(output_d_weights)

  template <class T>
  struct Inputs {
    T x{}, weights_proj{}, weights_mixer{}, skip_bias{};
    T d_y{};  ///< [B,D,T] in x's dtype
    VERGLAS_FIELDS(x, weights_proj, weights_mixer, skip_bias, d_y)
  };

  template <class T>
  struct Outputs {
    T d_x{}, d_weights_proj{}, d_weights_mixer{}, d_skip_bias{};
    VERGLAS_FIELDS(d_x, d_weights_proj, d_weights_mixer, d_skip_bias)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
};

}  // namespace verglas
