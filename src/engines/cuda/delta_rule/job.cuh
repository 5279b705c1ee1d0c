// What every delta-rule kernel knows of a call.
#pragma once

#include "device/slots.cuh"
#include "engines/cuda/delta_rule/states.cuh"
#include "ops/delta_rule/steps.h"
#include "verglas/engine.h"

namespace verglas::cuda_engine::delta_rule {

/// The operands with a row for each step. beta is both kB and kW, and its gradient is kDb.
enum Kind : uint8_t { kQ, kK, kV, kG, kB, kW, kO, kDq, kDk, kDv, kDg, kDb, kDw, kKinds };

/// The steps of one sequence.
struct Span {
  int64_t batch, begin, end;
};

struct Job {
  Job(const DeltaRule& op, const DeltaRule::Inputs<TensorView>& in);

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

  /// `input` includes dt_bias.
  __device__ float log_decay(float input, float rate) const {
    if (!raw_gate) return input;
    return lower_bound != 0 ? lower_bound * gpu::sigmoid(rate * input) : -rate * softplus(input);
  }

  /// The largest b or w that the sigmoid gives.
  __device__ float most(Kind kind) const { return kind == kB ? most_b : most_w; }
  __device__ float strength(Kind kind, float input) const {
    return raw_strength ? most(kind) * gpu::sigmoid(input) : input;
  }

  __device__ float inverse_norm(float square) const {
    return normalise ? gpu::fast_rsqrt(square + static_cast<float>(delta::kNormEpsilon)) : 1;
  }

  /// As `gpu::softplus`, with a short series for the logarithm: log(1 + e) = 2 atanh(z), where z is at most 1/3.
  __device__ static float softplus(float x) {
    const float e = gpu::fast_exp2(-gpu::kLog2E * fabsf(x)), z = __fdividef(e, 2 + e), s = z * z;
    return fmaxf(x, 0) + z * (2 + s * (2.0F / 3 + s * (2.0F / 5 + s * (2.0F / 7 + s * (2.0F / 9 + s * (2.0F / 11))))));
  }

  delta::Sizes sizes;
  delta::Steps steps;
  gpu::Tensor<1> cu_seqlens;
  /// In a backward pass kO is the gradient of o.
  Rows rows[kKinds];
  Rows A_log, dt_bias;
  float scale;
  /// Zero for the softplus gate.
  float lower_bound;
  float most_b, most_w;
  bool normalise, raw_gate, raw_strength, bias_by_channel;
};

/// Where the states of a sweep come from and go to.
struct Ends {
  Ends() = default;
  Ends(const DeltaRule& op, const TensorView& first, const TensorView& last)
      : initial(first, op.state_v_first), final(last, op.state_v_first) {}
  /// For the forward op, which may use a pool and checkpoints.
  Ends(const DeltaRule& op, const DeltaRule::Inputs<TensorView>& in, const TensorView& final_state);

  /// The number of the first checkpoint of a sequence. All lanes of a warp call this together.
  __device__ int64_t first_checkpoint(const Job& job, int64_t sequence) const {
    int64_t count = 0;
    for (int64_t n = threadIdx.x % 32; n < sequence; n += 32) {
      const Span span = job.span(n);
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
void clear_padding(const Call& call, const Job& job, Kind first, Kind last);

}  // namespace verglas::cuda_engine::delta_rule
