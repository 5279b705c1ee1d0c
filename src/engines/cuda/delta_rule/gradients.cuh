// What the gradients of both kinds of gate start from, given the results of both scans:
//
//   dP = dO U'      dA = dZ U'      dQg = dO S'      dEg = dZ S'      dKr = U D'
//
// Each kind has `tile(j)`, which gives the gradients of one tile along K, then `offer()` and, after a barrier,
// `finish()`, which write what is left of the gate's own.
#pragma once

#include "engines/cuda/delta_rule/tiles.cuh"
#include "engines/cuda/delta_rule/triangle.cuh"

namespace verglas::cuda_engine::delta_rule {

/// What the earlier kernels kept for one chunk of one head.
struct Kept {
  const char *d_o, *d_z, *u, *state, *d_state, *pairs;
  /// The prepared chunk's, from the first.
  const float* steps;
  int key_blocks, value_blocks;
};

/// One chunk of one head, and its row of `parameter_parts` from that head on.
struct Differentiation {
  const Params& params;
  const Reader& reader;
  const Directory& directory;
  const Kept& kept;
  float* parameters;
};

/// dk leaves out the part that comes through e.
struct KeyGradients {
  Tile dq, dk, de;
};

/// Sums over channels, which are spread over the lanes and the warps.
struct StepSums {
  float parts[kChunkWarps][kChunk];

  /// Needs a barrier before `total`.
  __device__ void offer(const Quad& by_step) {
    unrolled<4>([&](int r) {
      const float sum = gpu::lane_sum<4>(by_step[r]);
      if (lane() % 4 == 0) parts[warp()][row_of(r)] = sum;
    });
  }
  __device__ float total(int step) const { return parts[0][step] + parts[1][step] + parts[2][step] + parts[3][step]; }
};

/// dP and dA, with garbage above the diagonal.
template <int Planes>
struct ScoreGradients {
  __device__ explicit ScoreGradients(const Kept& kept) {
    using F = Factor<Planes>;
#pragma unroll 2
    for (int v = 0; v < kept.value_blocks; ++v) {
      for_each_lower([&](int a, int b) {
        const F u = F::load(kept.u, 2 * v + b);
        multiply_add(dp.blocks[a + b], F::load(kept.d_o, 2 * v + a), u);
        multiply_add(da.blocks[a + b], F::load(kept.d_z, 2 * v + a), u);
      });
    }
  }

  Triangle dp{}, da{};
};

/// Tile j of dQg, dEg and dKr, and this lane's part of the sums of S * D over V.
template <int Planes>
struct StateGradients {
  __device__ StateGradients(const Kept& kept, int j) {
    using F = Factor<Planes>;
    // The states miss the cache, unlike the tiles, which all warps read. So they are loaded one iteration early.
    F next_s = F::load(kept.state, j), next_d = F::load(kept.d_state, j);
#pragma unroll 1
    for (int v = 0; v < kept.value_blocks; ++v) {
      const F s = next_s, d = next_d;
      F tiles[2][3];
      unrolled<6>([&](int n) {
        tiles[n % 2][n / 2] = F::load(n < 2 ? kept.d_o : n < 4 ? kept.d_z : kept.u, 2 * v + n % 2);
      });
      const int next = min(v + 1, kept.value_blocks - 1) * kept.key_blocks + j;
      next_s = F::load(kept.state, next), next_d = F::load(kept.d_state, next);
      unrolled<8>([&](int n) { overlap[n % 4] += s(n / 4, n % 4) * d(n / 4, n % 4); });
      const F s_by_key = s.transposed(), d_by_key = d.transposed();
      unrolled<2>([&](int a) {
        multiply_add(d_qg.blocks[a], tiles[a][0], s_by_key);
        multiply_add(d_eg.blocks[a], tiles[a][1], s_by_key);
        multiply_add(d_kr.blocks[a], tiles[a][2], d_by_key);
      });
    }
  }

  Tile d_qg{}, d_eg{}, d_kr{};
  Quad overlap{};
};

/// The gradients of a raw gate and of A_log, from that of the log decay g.
__device__ inline float2 undo_gate_activation(const Params& params, float rate, float input, float g, float dg) {
  const bool bounded = params.lower_bound != 0;
  const float d_input = dg * rate * (bounded ? g : -1) * gpu::sigmoid((bounded ? -rate : 1) * input);
  // An infinite input has no gradient, and must not turn the sum into NaN.
  return {d_input, d_input == 0 ? 0 : bounded ? d_input * input : dg * g};
}

}  // namespace verglas::cuda_engine::delta_rule
