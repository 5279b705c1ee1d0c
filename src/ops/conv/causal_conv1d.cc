#include <utility>

#include "core/extent.h"
#include "ops/check.h"
#include "ops/conv/sizes.h"
#include "ops/serving.h"

namespace verglas {
namespace {

// The operands that forward and backward share, but for the state.
template <class Inputs>
void check_convolution(const Inputs& in) {
  require_axes(in.x, "[B,T,C]");
  require_axes(in.weight, "[C,W]");
  const int64_t channels = in.x.shape[2];
  require_range("weight's width W", in.weight.shape[1], CausalConv1d::kMinWidth, CausalConv1d::kMaxWidth);
  require_shape(in.weight, "[C,W]", {channels, in.weight.shape[1]});
  if (in.bias) require_shape(in.bias, "[C]", {channels});
  for (const Operand* x : {&in.x, &in.weight, &in.bias}) require_float(*x);
  if (in.cu_seqlens) {
    require_absent(in.seq_idx, "with cu_seqlens");
    require_packing(in.cu_seqlens, in.x);
  }
  if (in.seq_idx) require_shape(in.seq_idx, "[B,T]", {in.x.shape[0], in.x.shape[1]});
  require_index(in.seq_idx);
}

void check_state_alone(const Operand& state, std::string_view axes, int64_t width) {
  if (!state) return;
  require_axes(state, axes);
  require_float(state);
  require(state.shape[2] >= width - 1, state.name, " has shape ", state.shape, ", but it must be ", axes,
          " with L at least W-1 = ", width - 1);
}

void check_state_shape(const Operand& state, const conv::Sizes& s) {
  if (state) require_shape(state, "[N,C,L]", {s.states, s.channels, s.state_length});
}

// The windows of a chain agree wherever they overlap.
void check_windows(const Operand& windows, const Operand& parents) {
  TensorSpec inputs = windows;
  if (!parents && windows.strides[1] == windows.strides[3]) inputs.shape[3] += std::exchange(inputs.shape[1], 1) - 1;
  require(!may_overlap_itself(inputs), windows.name, " has strides ", windows.strides,
          ", but its elements may overlap only as sliding windows, and only without draft_parents");
}

void check_pool(const CausalConv1d& op, const CausalConv1d::Inputs<Operand>& in, const conv::Sizes& s) {
  check_serving(serving_of(op, in), {s.states, s.tokens}, Drafts::in_one_slot, in.initial_state, op.output_final_state);
  if (!in.state_pool) return require_absent(in.cache_seqlens, "without state_pool");
  require_shape(in.state_pool, "[slots,C,L]", {in.state_pool.shape[0], s.channels, s.state_length});
  if (in.cache_seqlens) {
    require_shape(in.cache_seqlens, "[N]", {s.states});
    require_index(in.cache_seqlens);
  }
  for (const Operand* x : {&in.num_accepted_tokens, &in.draft_states, &in.checkpoint_offsets}) {
    if (in.cache_seqlens) require_absent(*x, "with cache_seqlens");
    if (in.seq_idx) require_absent(*x, "with seq_idx");
  }
  if (in.seq_idx) require_absent(in.cache_seqlens, "with seq_idx");
  if (in.draft_states) check_windows(in.draft_states, in.draft_parents);
  // A packed call may hold prompts beside the drafts, and only their last columns are kept.
  require(!in.num_accepted_tokens || in.cu_seqlens || s.tokens <= s.most_accepted(), "x has ", s.tokens,
          " draft tokens, so state_pool needs L = W-2+T = ", s.width - 2 + s.tokens, " columns, but it has ",
          s.state_length);
}

// Dense, and in x's memory order.
TensorSpec laid_out_like(const Operand& x) {
  if (!conv::is_time_contiguous(x)) return dense_like(x);
  TensorSpec spec = TensorSpec::contiguous(x.dtype, {x.shape[0], x.shape[2], x.shape[1]}, x.device);
  std::swap(spec.shape[1], spec.shape[2]);
  std::swap(spec.strides[1], spec.strides[2]);
  return spec;
}

}  // namespace

CausalConv1d::Outputs<TensorSpec> CausalConv1d::infer(const Inputs<Operand>& in) const {
  check_convolution(in);
  check_state_alone(in.initial_state, "[N,C,L]", in.weight.shape[1]);
  check_state_alone(in.state_pool, "[slots,C,L]", in.weight.shape[1]);
  const conv::Sizes s = conv::sizes_of(*this, in);
  require(s.state_length >= s.width - 1, "state_length is ", s.state_length,
          ", but it must be at least W-1 = ", s.width - 1);
  check_pool(*this, in, s);
  check_state_shape(in.initial_state, s);

  Outputs<TensorSpec> out{.y = laid_out_like(in.x)};
  if (output_final_state) {
    const DType dtype = in.initial_state ? in.initial_state.dtype : in.x.dtype;
    out.final_state = TensorSpec::contiguous(dtype, {s.states, s.channels, s.state_length}, in.x.device);
  }
  return out;
}

void CausalConv1d::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  const conv::Sizes s = conv::sizes_of(*this, in);
  check_serving_indices(serving_of(*this, in), {s.states, s.tokens},
                        {.most_accepted = s.most_accepted(), .most_drafts = INT64_MAX, .checkpoint_multiple = 1}, read);
}

CausalConv1dBackward::Outputs<TensorSpec> CausalConv1dBackward::infer(const Inputs<Operand>& in) const {
  check_convolution(in);
  require_shape(in.d_y, "[B,T,C]", in.x.shape);
  require_same_dtype(in.d_y, in.x);
  for (const Operand* x : {&in.initial_state, &in.d_final_state}) check_state_alone(*x, "[N,C,L]", in.weight.shape[1]);
  for (const Operand* x : {&in.initial_state, &in.d_final_state}) check_state_shape(*x, conv::sizes_of(*this, in));
  return {.d_x = laid_out_like(in.x),
          .d_weight = output_d_weights ? dense_like(in.weight) : TensorSpec{},
          .d_bias = output_d_weights ? dense_like(in.bias) : TensorSpec{},
          .d_initial_state = dense_like(in.initial_state)};
}

void CausalConv1dBackward::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  require_offsets("cu_seqlens", in.cu_seqlens, in.x.shape[1], read);
}

}  // namespace verglas
