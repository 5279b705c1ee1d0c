// The last kernel of the backward pass. Once the scans have left U, dZ, and the S and D at each chunk's edges, the
// chunks are independent. With q and k scaled and normalised, e = b * k, and G the prefix sum of the chunk's log
// decays:
//
//   dP = lower(dO U')                        dA = -strict_lower(dZ U')
//   dQ = exp(G) * (dO S') + dP . K           dE = -exp(G) * (dZ S') + dA . K
//   X  = dP' . Q + dA' . E                   Y  = exp(G[63] - G) * (U D')
//   dK = X + Y + b * dE      db = K * dE     dV = w * dZ      dw = V * dZ
//   dg = suffix_sum(Q * dQ + E * dE - K * X) + exclusive_prefix_sum(K * Y) + exp(G[63]) * sum_over_V(S * D)
//
// "." is a matrix product in which the pair (i, j) also decays by exp(G[i] - G[j]). dP's diagonal is left out of dg,
// where its two parts cancel exactly.
//
// With a scalar gate the scan leaves R, where U = beta * R. The gradient of beta is then the diagonal of dZ R'.
//
// All of this is the balanced recurrence of inverse.cuh. The kernels call 1 / s a key's `length`, which is 1 if the
// keys are normalised.
#pragma once

#include "engines/hopper/delta_rule/scan/scan.cuh"

namespace verglas::hopper::delta_rule {

/// Two warpgroups compute. Each has half of the keys.
constexpr int kGradientThreads = 2 * kWarpgroupThreads, kGradientWarps = kGradientThreads / 32;

/// Each chunk's part of the gradients of dt_bias and A_log: [chunk index, value head, channel].
struct ParameterSums {
  float2* data = nullptr;
  int channels;
};

/// A scalar gate takes more than `kHead` keys in two passes. Each block keeps the results of the first here.
struct FirstPass {
  /// dq and dk, by thread.
  using Gradients = float4[2 * kChunk / 8][kGradientThreads];

  Gradients* gradients = nullptr;
  /// dg: [block, head of the group, lane].
  float2* d_g = nullptr;
};

struct GradientArguments {
  ChunkMap d_o, d_z;
  SavedChunks forward, reverse;
  gpu::Tensor<4> v, w, d_v, d_w;
  /// For prefetching.
  ChunkMap v_map, w_map;
  int values, chunk_count;
  /// GDP's updates for each token, each of which is a row of a chunk.
  int updates;
  /// With a vector gate, d_q and d_k have one head for each value head.
  ChunkMap d_q, d_k, d_vector_g, d_b;
  gpu::Tensor<3> d_g, d_beta;
  /// Without a gate activation, its data is null.
  ParameterSums parameters;
  FirstPass first_pass;
};

/// Each has at most one block for each SM.
template <class T>
void launch_scalar_gradients(const KeyInputs& in, const GradientArguments& args, const Call& call);
template <class T>
void launch_vector_gradients(const KeyInputs& in, const GradientArguments& args, const Call& call);

/// `d_dt_bias` is by head and channel. If it has no stride along the channels, they are summed.
void launch_parameter_gradients(const KeyInputs& in, ParameterSums sums, int chunk_count, const gpu::Tensor<1>& d_A_log,
                                const gpu::Tensor<2>& d_dt_bias, const Call& call);

/// Sums each group of heads of `by_value_head`, which is dense, over the tokens of every chunk.
void launch_group_sums(const KeyInputs& in, const TensorView& by_value_head, const TensorView& by_key_head,
                       int chunk_count, const Call& call);

}  // namespace verglas::hopper::delta_rule
