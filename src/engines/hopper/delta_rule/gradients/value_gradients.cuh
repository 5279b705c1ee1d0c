// dV and dw for a vector gate, straight from and to global memory.
#pragma once

#include "engines/hopper/delta_rule/gradients/values.cuh"

namespace verglas::hopper::delta_rule {

template <class T>
class ValueGradients {
 public:
  /// Starts the loads.
  __device__ ValueGradients(const GradientArguments& args, Chunk chunk, int head)
      : args_(args), pieces_(args, chunk, head) {
#pragma unroll
    for (int i = 0; i < Pieces::kRounds; ++i) {
      v_[i] = pieces_.fetch(args.v, i);
      if (args.w) w_[i] = pieces_.fetch(args.w, i);
    }
  }

  /// With a scalar beta for w, `d_beta` receives the sums of dw. Past the end of the chunk or of V, dZ is zero.
  __device__ void finish(const Panel* d_z_panels, float d_z_scale, PerToken& beta, PerToken& d_beta,
                         const Activations& activations) const {
#pragma unroll
    for (int i = 0; i < Pieces::kRounds; ++i) {
      Values v, d_z;
      Pieces::widen(v, v_[i]);
      Pieces::read(d_z, d_z_panels, i);
      scale(d_z, d_z_scale);
      if (args_.w) {
        Values w;
        Pieces::widen(w, w_[i]);
        pieces_.store(args_.d_v, i, [&](int e) { return activations.w(w[e]) * d_z[e]; });
        pieces_.store(args_.d_w, i, [&](int e) { return activations.w_slope(w[e]) * v[e] * d_z[e]; });
        continue;
      }
      const float factor = beta[Pieces::token(i)];
      pieces_.store(args_.d_v, i, [&](int e) { return factor * d_z[e]; });
      float sum = 0;
#pragma unroll
      for (int e = 0; e < 8; ++e) sum += v[e] * d_z[e];
      sum = gpu::lane_sum<Pieces::kPerToken>(sum);
      if (Pieces::column() == 0) d_beta[Pieces::token(i)] = sum;
    }
  }

 private:
  using Pieces = ValuePieces<T>;

  const GradientArguments& args_;
  Pieces pieces_;
  uint4 v_[Pieces::kRounds], w_[Pieces::kRounds];
};

}  // namespace verglas::hopper::delta_rule
