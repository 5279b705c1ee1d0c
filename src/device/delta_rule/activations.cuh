// What a call's options do to its operands on their way into the recurrence.
#pragma once

#include "device/math.cuh"
#include "ops/delta_rule/sizes.h"

namespace verglas::gpu::delta_rule {

/// The operands with a row for each step. beta is both kB and kW, and its gradient is kDb.
enum Kind : uint8_t { kQ, kK, kV, kG, kB, kW, kO, kDq, kDk, kDv, kDg, kDb, kDw, kKinds };

struct Activations {
  Activations(const DeltaRule& op, const delta::Sizes& sizes)
      : scale(static_cast<float>(delta::scale_of(op, sizes))),
        lower_bound(static_cast<float>(op.lower_bound.value_or(0))),
        most_b(op.allow_neg_eigval ? 2 : 1),
        most_w(op.variant == DeltaVariant::gated_delta_net_v2 ? 1 : most_b),
        normalise(op.use_qk_l2norm_in_kernel),
        raw_gate(op.use_gate_in_kernel),
        raw_strength(op.use_beta_sigmoid_in_kernel) {}

  /// `input` includes dt_bias.
  __device__ float log_decay(float input, float rate) const {
    if (!raw_gate) return input;
    return lower_bound != 0 ? lower_bound * sigmoid(rate * input) : -rate * softplus(input);
  }

  /// The largest b or w that the sigmoid gives.
  __device__ float most(Kind kind) const { return kind == kB ? most_b : most_w; }
  __device__ float strength(Kind kind, float input) const { return raw_strength ? most(kind) * sigmoid(input) : input; }

  __device__ float inverse_norm(float square) const {
    return normalise ? fast_rsqrt(square + static_cast<float>(delta::kNormEpsilon)) : 1;
  }

  /// As `softplus`, with a short series for the logarithm: log(1 + e) = 2 atanh(z), where z is at most 1/3.
  __device__ static float softplus(float x) {
    const float e = fast_exp2(-kLog2E * fabsf(x)), z = __fdividef(e, 2 + e), s = z * z;
    return fmaxf(x, 0) + z * (2 + s * (2.0F / 3 + s * (2.0F / 5 + s * (2.0F / 7 + s * (2.0F / 9 + s * (2.0F / 11))))));
  }

  float scale;
  /// Zero for the softplus gate.
  float lower_bound;
  float most_b, most_w;
  bool normalise, raw_gate, raw_strength;
};

}  // namespace verglas::gpu::delta_rule
