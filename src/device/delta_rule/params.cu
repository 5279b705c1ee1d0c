#include "device/delta_rule/params.cuh"
#include "device/launch.cuh"
#include "ops/serving.h"

namespace verglas::gpu::delta_rule {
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
  const Sequence used = params.cu_seqlens.all(params.sizes.sequences, tokens);
  const int64_t begin = used.begin * per_token, end = used.end * per_token;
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
  slots = Slots(serving_of(op, in));
  in_slots = SlotCheckpoints(serving_of(op, in));
  const TensorView& target = in_slots ? in.state_pool : in.checkpoints;
  if (!target) return;
  checkpoints = States(target, op.state_v_first);
  checkpoint_count = target.shape[0];
  if (in.checkpoints)
    checkpoint_steps = *op.checkpoint_every_n_tokens * delta::Steps(op, delta::sizes_of(in)).per_token();
}

void clear_padding(const Call& call, const Params& params, Kind first, Kind last) {
  if (params.cu_seqlens)
    launch(clear_rows, {.blocks = kClearBlocks, .threads = 32 * kClearWarps}, call, params, first, last);
}

}  // namespace verglas::gpu::delta_rule
