// What every delta-rule kernel knows of a call.
#pragma once

#include "device/slots.cuh"
#include "engines/cuda/delta_rule/activations.cuh"
#include "engines/cuda/delta_rule/states.cuh"
#include "ops/delta_rule/steps.h"
#include "verglas/engine.h"

namespace verglas::cuda_engine::delta_rule {

/// The steps of one sequence.
struct Span {
  int64_t batch, begin, end;
};

struct Params : Activations {
  Params(const DeltaRule& op, const DeltaRule::Inputs<TensorView>& in);

  __device__ Span span(int64_t sequence) const {
    const auto [batch, begin, end] = gpu::sequence_at(cu_seqlens, sequence, sizes.tokens);
    return {batch, begin * steps.per_token(), end * steps.per_token()};
  }

  /// Null where the step does not use that operand.
  __device__ char* row(Kind kind, int64_t batch, const delta::Step& step, int head) const {
    const int input = kind > kO ? kind - kDq : kind;
    if (input == kQ || input == kO) {
      return step.out_head >= 0 ? rows[kind].row(batch, step.token, input == kQ ? step.q_head : step.out_head)
                                : nullptr;
    }
    if (input == kG) return step.decays ? rows[kind].row(batch, step.token, head) : nullptr;
    return step.update >= 0 ? rows[kind].row(batch, step.update, input == kK ? head / steps.k_group() : head) : nullptr;
  }

  __device__ uint4 fetch_bias(int head, int channel) const { return dt_bias.fetch(dt_bias.row(0, 0, head), channel); }
  __device__ uint4 fetch_rate(int head) const { return A_log.fetch(A_log.row(0, 0, head), 0); }
  /// exp(A_log).
  __device__ float rate(uint4 bits) const { return gpu::fast_exp2(gpu::kLog2E * A_log.convert(bits)[0]); }

  delta::Sizes sizes;
  delta::Steps steps;
  gpu::Tensor<1> cu_seqlens;
  /// In a backward pass kO is the gradient of o.
  Rows rows[kKinds];
  Rows A_log, dt_bias;
  bool bias_by_channel;
};

/// Where the states of a scan come from and go to.
struct Ends {
  Ends() = default;
  Ends(const DeltaRule& op, const TensorView& first, const TensorView& last)
      : initial(first, op.state_v_first), final(last, op.state_v_first) {}
  /// For the forward op, which may use a pool and checkpoints.
  Ends(const DeltaRule& op, const DeltaRule::Inputs<TensorView>& in, const TensorView& final_state);

  /// The number of the first checkpoint of a sequence. All lanes of a warp call this together.
  __device__ int64_t first_checkpoint(const Params& params, int64_t sequence) const {
    int64_t count = 0;
    for (int64_t n = threadIdx.x % 32; n < sequence; n += 32) {
      const Span span = params.span(n);
      count += (span.end - span.begin) / checkpoint_steps;
    }
    for (int distance = 16; distance > 0; distance /= 2) count += __shfl_xor_sync(gpu::kAllLanes, count, distance);
    return count;
  }

  States initial, final, checkpoints;
  gpu::Slots slots;
  int64_t checkpoint_steps = INT64_MAX, checkpoint_count = 0;
};

/// Zeros the rows of tokens that are in no sequence, for the kinds from `first` to `last`.
void clear_padding(const Call& call, const Params& params, Kind first, Kind last);

}  // namespace verglas::cuda_engine::delta_rule
