#include "device/launch.cuh"
#include "engines/cuda/delta_rule/params.cuh"
#include "ops/serving.h"

namespace verglas::cuda_engine::delta_rule {
namespace {

constexpr int kClearWarps = 8, kClearBlocks = 128;

// As [1,1,HV] or [1,1,HV,K].
Rows parameter_rows(const TensorView& parameter, const delta::Sizes& sizes) {
  TensorView x = delta::by_channel(parameter, sizes);
  if (!x) return {};
  const bool scalar = x.strides[1] == 0;
  x.strides = scalar ? Dims{0, 0, x.strides[0]} : Dims{0, 0, x.strides[0], x.strides[1]};
  x.shape = scalar ? Dims{1, 1, sizes.v_heads} : Dims{1, 1, sizes.v_heads, sizes.key_size};
  return Rows(x);
}

// A warp takes one step of one head at a time.
__global__ void clear_rows(const __grid_constant__ Params params, Kind first, Kind last) {
  const int64_t tokens = params.sizes.tokens, heads = params.sizes.v_heads, per_token = params.steps.per_token();
  const int64_t begin = gpu::clamp(params.cu_seqlens.index_at(0), 0, tokens) * per_token;
  const int64_t end = max(begin, gpu::clamp(params.cu_seqlens.index_at(params.sizes.sequences), 0, tokens) * per_token);
  const int64_t count = (tokens * per_token - (end - begin)) * heads;
  for (int64_t i = blockIdx.x * kClearWarps + threadIdx.x / 32; i < count; i += kClearBlocks * kClearWarps) {
    const auto head = static_cast<int>(i % heads);
    const delta::Step step = params.steps.at(i / heads < begin ? i / heads : i / heads + end - begin, head);
    for (int kind = first; kind <= last; ++kind) {
      const Rows& rows = params.rows[kind];
      char* row = params.row(static_cast<Kind>(kind), 0, step, head);
      if (!rows.is_scalar()) {
        for (int c = 4 * (threadIdx.x % 32); c < rows.width(); c += 128) rows.store(row, c, {});
      } else if (row != nullptr) {
        rows.store_one(row, 0);
      }
    }
  }
}

}  // namespace

Params::Params(const DeltaRule& op, const DeltaRule::Inputs<TensorView>& in)
    : Activations(op, delta::sizes_of(in)),
      sizes(delta::sizes_of(in)),
      steps(op, sizes),
      cu_seqlens(in.cu_seqlens),
      rows{Rows(in.q), Rows(in.k), Rows(in.v), Rows(in.g), Rows(in.b ? in.b : in.beta), Rows(in.w ? in.w : in.beta)},
      A_log(parameter_rows(in.A_log, sizes)),
      dt_bias(parameter_rows(in.dt_bias, sizes)),
      bias_by_channel(delta::has_bias_by_channel(in)) {}

Ends::Ends(const DeltaRule& op, const DeltaRule::Inputs<TensorView>& in, const TensorView& final_state)
    : Ends(op, in.state_pool ? in.state_pool : in.initial_state, in.state_pool ? in.state_pool : final_state) {
  slots = gpu::Slots(serving_of(op, in));
  if (!in.checkpoints) return;
  checkpoints = States(in.checkpoints, op.state_v_first);
  checkpoint_steps = *op.checkpoint_every_n_tokens * delta::Steps(op, delta::sizes_of(in)).per_token();
  checkpoint_count = in.checkpoints.shape[0];
}

void clear_padding(const Call& call, const Params& params, Kind first, Kind last) {
  if (params.cu_seqlens)
    gpu::launch(clear_rows, {.blocks = kClearBlocks, .threads = 32 * kClearWarps}, call, params, first, last);
}

}  // namespace verglas::cuda_engine::delta_rule
