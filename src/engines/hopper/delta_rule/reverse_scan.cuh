// The reverse scan, as the backward pass and the backward summary run it.
#pragma once

#include "engines/hopper/delta_rule/gradients/initial_state.cuh"
#include "engines/hopper/delta_rule/scans.cuh"

namespace verglas::hopper::delta_rule {

struct ReverseScan {
  TensorView d_o, d_final_state, d_initial_state;
  /// Both may be left out if only `d_initial_state` is wanted, except in float16.
  TensorView d_z{};
  SavedChunks saved{};
  bool runs_beside_forward_scan = false;

  /// The chunks must have been prepared for it.
  void run(const Setup& setup, const Scans& scans, const KeyInputs& keys, const DeltaRule::Inputs<TensorView>& in,
           const Call& call) const {
    scans.run(keys,
              {.values = ChunkMap(d_o),
               .w = {},
               .results = ChunkMap(d_z),
               .writes_results = static_cast<bool>(d_z),
               .ends = {.first = setup.state(d_final_state), .last = setup.state(d_initial_state)},
               .saved = saved,
               .runs_beside = runs_beside_forward_scan},
              true, call);
    if (setup.dtype != DType::float16 || !d_initial_state) return;
    const InitialGradientArguments args{.q = gpu::Tensor<4>(in.q),
                                        .k = gpu::Tensor<4>(in.k),
                                        .g = gpu::Tensor<4>(in.g),
                                        .b = gpu::Tensor<4>(in.b ? in.b : in.beta),
                                        .d_o = gpu::Tensor<4>(d_o),
                                        .d_z = gpu::Tensor<4>(d_z),
                                        .reverse = saved,
                                        .result = setup.state(d_initial_state)};
    launch_initial_gradient(keys, args, setup.schedule.sequences, call);
  }
};

}  // namespace verglas::hopper::delta_rule
