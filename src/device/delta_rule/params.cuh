// What the delta-rule kernels that take any layout know of a call.
#pragma once

#include "device/delta_rule/activations.cuh"
#include "device/delta_rule/states.cuh"
#include "device/offsets.cuh"
#include "device/slots.cuh"
#include "ops/delta_rule/steps.h"
#include "ops/slot_checkpoints.h"
#include "verglas/engine.h"

namespace verglas::gpu::delta_rule {

/// The steps of one sequence.
struct Span {
  int64_t batch, begin, end;
};

struct Params : Activations {
  Params(const DeltaRule& op, const DeltaRule::Inputs<TensorView>& in);

  __device__ Span span(int64_t sequence) const {
    const auto [batch, begin, end] = cu_seqlens.sequence(sequence, sizes.tokens);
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
  __device__ float rate(uint4 bits) const { return fast_exp2(kLog2E * A_log.convert(bits)[0]); }

  delta::Sizes sizes;
  delta::Steps steps;
  Offsets cu_seqlens;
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

  /// A sequence stores `count` checkpoints, `steps` apart, as the states from `first` on.
  struct Checkpoints {
    int64_t count, steps, first;
  };

  /// All lanes of a warp call these together.
  __device__ Checkpoints checkpoints_of(const Params& params, int64_t sequence, const Span& span) const {
    const int64_t length = span.end - span.begin;
    if (in_slots) {
      const int64_t tokens = in_slots.offset_within(sequence, length / params.steps.per_token());
      const int64_t steps = tokens % kCheckpointMultiple == 0 ? tokens * params.steps.per_token() : 0;
      return {steps > 0 ? 1 : 0, steps, in_slots.slot(sequence)};
    }
    const int64_t count = length / checkpoint_steps;
    return {count, checkpoint_steps, count > 0 ? first_checkpoint(params, sequence) : 0};
  }
  __device__ int64_t first_checkpoint(const Params& params, int64_t sequence) const {
    int64_t count = 0;
    for (int64_t n = threadIdx.x % 32; n < sequence; n += 32) {
      const Span span = params.span(n);
      count += (span.end - span.begin) / checkpoint_steps;
    }
    for (int distance = 16; distance > 0; distance /= 2) count += __shfl_xor_sync(kAllLanes, count, distance);
    return count;
  }

  States initial, final, checkpoints;
  Slots slots;
  /// With these, `checkpoints` is the pool.
  SlotCheckpoints in_slots;
  int64_t checkpoint_steps = INT64_MAX, checkpoint_count = 0;
};

/// Zeros the rows of tokens that are in no sequence, for the kinds from `first` to `last`.
void clear_padding(const Call& call, const Params& params, Kind first, Kind last);

}  // namespace verglas::gpu::delta_rule
