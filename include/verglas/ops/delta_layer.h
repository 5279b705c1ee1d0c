// A whole GDN or KDA layer, on the tokens of one sequence or of packed ones:
//
//   y = delta_mixer(x in_proj') out_proj'
//
// It expands into those ops, with no copy between them. For a batch axis or state pools, use `DeltaMixer` itself.
#pragma once

#include "verglas/graph.h"
#include "verglas/ops/delta_rule.h"
#include "verglas/ops/rms_norm.h"

namespace verglas {

struct DeltaLayer {
  static constexpr std::string_view kName = "delta_layer";

  /// `gated_delta_net` or `kimi_delta_attention`.
  DeltaVariant variant = DeltaVariant::gated_delta_net;
  /// H and K. HV and V follow from `A_log` and `norm_weight`.
  int64_t k_heads = 0, key_size = 128;
  double eps = 1e-6;
  GateActivation gate_activation = GateActivation::silu;
  bool allow_neg_eigval = false;
  bool output_final_state = false;
  /// Also give what `DeltaLayerBackward` needs.
  bool output_saved = false;
  VERGLAS_FIELDS(variant, k_heads, key_size, eps, gate_activation, allow_neg_eigval, output_final_state, output_saved)

  /// With D the hidden size, C = 2 H K + HV V, and G = HV for GDN or HV K for KDA. x and the projections share a dtype.
  template <class T>
  struct Inputs {
    T x{};            ///< [T,D]
    T in_proj{};      ///< [HV V + C + HV + G, D]: the rows of z, q, k, v, beta and g
    T conv_weight{};  ///< [C,W]
    T A_log{};        ///< [HV]
    T dt_bias{};      ///< [G]
    T norm_weight{};  ///< [V]
    T out_proj{};     ///< [D, HV V]
    /// Optional, for a gate of low rank R as in Kimi-Linear: [HV V, R] and [G,R]. `in_proj` then has R rows for it.
    T z_proj{}, g_proj{};
    /// Optional, as in `CausalConv1d` and `DeltaRule`: [C], [N+1], [N,C,W] and [N,HV,K,V].
    T conv_bias{}, cu_seqlens{}, conv_state{}, initial_state{};
    VERGLAS_FIELDS(x, in_proj, conv_weight, A_log, dt_bias, norm_weight, out_proj, z_proj, g_proj, conv_bias,
                   cu_seqlens, conv_state, initial_state)
  };

  template <class T>
  struct Outputs {
    T y{};                                ///< like x
    T final_conv_state{}, final_state{};  ///< if asked for
    /// If asked for: [T, in_proj's rows], [1,T,C] and [1,T,HV,V]. The first two can only be written dense.
    T projection{}, convolved{}, o{};
    VERGLAS_FIELDS(y, final_conv_state, final_state, projection, convolved, o)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

/// The gradients of `DeltaLayer`, whose options it has, as in `DeltaLayerBackward{layer}`.
struct DeltaLayerBackward : DeltaLayer {
  static constexpr std::string_view kName = "delta_layer_backward";

  template <class T>
  struct Inputs {
    T x{}, in_proj{}, conv_weight{}, A_log{}, dt_bias{}, norm_weight{}, out_proj{}, z_proj{}, g_proj{};
    T conv_bias{}, cu_seqlens{}, conv_state{}, initial_state{};
    T projection{}, convolved{}, o{};         ///< what the layer saved
    T d_y{};                                  ///< like y
    T d_final_conv_state{}, d_final_state{};  ///< optional
    VERGLAS_FIELDS(x, in_proj, conv_weight, A_log, dt_bias, norm_weight, out_proj, z_proj, g_proj, conv_bias,
                   cu_seqlens, conv_state, initial_state, projection, convolved, o, d_y, d_final_conv_state,
                   d_final_state)
  };

  /// Each has its input's shape and dtype, and is absent if that is.
  template <class T>
  struct Outputs {
    T d_x{}, d_in_proj{}, d_conv_weight{}, d_A_log{}, d_dt_bias{}, d_norm_weight{}, d_out_proj{}, d_z_proj{};
    T d_g_proj{}, d_conv_bias{}, d_conv_state{}, d_initial_state{};
    VERGLAS_FIELDS(d_x, d_in_proj, d_conv_weight, d_A_log, d_dt_bias, d_norm_weight, d_out_proj, d_z_proj, d_g_proj,
                   d_conv_bias, d_conv_state, d_initial_state)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

}  // namespace verglas
