// The arguments of the forward kernels.
#pragma once

#include "engines/hopper/delta_rule/cuts.cuh"
#include "engines/hopper/delta_rule/gates.cuh"

namespace verglas::hopper::delta_rule {

struct ForwardArguments {
  ChunkMap q, k, v, o;
  gpu::Tensor<3> g, beta;
  Activations activations;
  StateTensor initial_state, final_state;
  Segments segments;
  Summaries summaries;
  /// Blocks go by slice of V, then by head, then by segment.
  int slices, heads;
  /// How many of `heads` share one head of each tensor.
  int per_q_head, per_k_head, per_v_head;
  float scale;
  bool normalise;
};

/// A block's work.
struct Task {
  Segment segment;
  int slice, head, q_head, k_head, v_head;

  __device__ static Task of_block(const ForwardArguments& args, bool summary) {
    const int block = static_cast<int>(blockIdx.x);
    const int segment = block / args.slices / args.heads;
    const int head = block / args.slices % args.heads;
    return {.segment = (summary ? args.segments.before_cuts[segment] : args.segments[segment]).uniform(),
            .slice = uniform(block % args.slices),
            .head = uniform(head),
            .q_head = uniform(head / args.per_q_head),
            .k_head = uniform(head / args.per_k_head),
            .v_head = uniform(head / args.per_v_head)};
  }
};

/// Which instance of a forward kernel to run.
struct ForwardShape {
  int key_panels;
  /// Panels of V in a block's slice: one warpgroup for each.
  int value_panels;
  /// Compute the summary of each segment that ends at a cut, and no output.
  bool summary;
};

template <class T>
void launch_gdn_forward(const ForwardArguments& arguments, ForwardShape shape, int segments, const Call& call);

}  // namespace verglas::hopper::delta_rule
