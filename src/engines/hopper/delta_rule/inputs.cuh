// The operands from which the kernels make a chunk's factors.
#pragma once

#include "engines/hopper/delta_rule/gates.cuh"
#include "engines/hopper/delta_rule/head.cuh"
#include "engines/hopper/varlen/segments.cuh"
#include "ops/delta_rule/sizes.h"

namespace verglas::hopper::delta_rule {

struct KeyInputs {
  ChunkMap q, k;
  /// Vector gates come by TMA, and scalar ones by plain loads.
  ChunkMap vector_g, b;
  gpu::Tensor<3> g, beta;
  /// k again, for plain loads.
  gpu::Tensor<4> raw_k;
  Activations activations;
  Segments segments;
  int keys, v_heads;
  /// Value heads for each key head.
  int group;
  /// The number of SMs. A kernel with one block on each SM prefetches for the block that is this much later.
  int processors;
  float scale;
  bool normalise;

  /// GDN-2 has b and w where the others have beta.
  __host__ __device__ bool has_b() const { return !beta; }
};

}  // namespace verglas::hopper::delta_rule
