// dV and dw for a vector gate, straight from and to global memory.
#pragma once

#include "engines/hopper/delta_rule/gradients/values.cuh"

namespace verglas::hopper::delta_rule {

template <class T>
class ValueGradients {
 public:
  /// Starts the loads.
  __device__ ValueGradients(const GradientArguments& args, Chunk chunk, int head)
      : args_(args), vecs_(args, chunk, head) {
#pragma unroll
    for (int i = 0; i < Vectors::kPasses; ++i) {
      v_[i] = vecs_.fetch(args.v, i);
      if (args.w) w_[i] = vecs_.fetch(args.w, i);
    }
  }

  /// With a scalar beta for w, `d_beta` receives the sums of dw. Past the end of the chunk or of V, dZ is zero.
  __device__ void finish(const SmemTile* d_z_tiles, float d_z_scale, PerToken& beta, PerToken& d_beta,
                         const Activations& activations) const {
#pragma unroll
    for (int i = 0; i < Vectors::kPasses; ++i) {
      Values v, d_z;
      Vectors::widen(v, v_[i]);
      Vectors::read(d_z, d_z_tiles, i);
      scale(d_z, d_z_scale);
      if (args_.w) {
        Values w;
        Vectors::widen(w, w_[i]);
        vecs_.store(args_.d_v, i, [&](int e) { return activations.w(w[e]) * d_z[e]; });
        vecs_.store(args_.d_w, i, [&](int e) { return activations.w_slope(w[e]) * v[e] * d_z[e]; });
        continue;
      }
      const float factor = beta[Vectors::token(i)];
      vecs_.store(args_.d_v, i, [&](int e) { return factor * d_z[e]; });
      float sum = 0;
#pragma unroll
      for (int e = 0; e < 8; ++e) sum += v[e] * d_z[e];
      sum = gpu::lane_sum<Vectors::kPerToken>(sum);
      if (Vectors::column() == 0) d_beta[Vectors::token(i)] = sum;
    }
  }

 private:
  using Vectors = ValueVectors<T>;

  const GradientArguments& args_;
  Vectors vecs_;
  uint4 v_[Vectors::kPasses], w_[Vectors::kPasses];
};

}  // namespace verglas::hopper::delta_rule
