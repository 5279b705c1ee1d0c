// The checks of the Mamba-2 ops. Backward and the summaries leave those on the inputs they share to the forward op.
#include <cmath>

#include "ops/check.h"
#include "ops/mamba2/sizes.h"
#include "ops/serving.h"

namespace verglas {
namespace {

using Inputs = Mamba2::Inputs<Operand>;

void check_limits(const Mamba2& op) {
  const double least = op.dt_min.value_or(-INFINITY), most = op.dt_max.value_or(INFINITY);
  require(least <= most, "dt_min is ", least, " and dt_max is ", most, ", but dt_min must be at most dt_max");
}

mamba::Sizes check_activations(const Inputs& in) {
  require_axes(in.x, "[B,T,H,P]");
  require_axes(in.B, "[B,T,G,N]");
  require_float(in.x);
  if (in.cu_seqlens) require_packing(in.cu_seqlens, in.x);
  const mamba::Sizes s = mamba::sizes_of(in);
  for (const Operand* x : {&in.B, &in.C}) require_shape(*x, "[B,T,G,N]", {s.batch, s.tokens, s.groups, s.state_size});
  if (in.z) require_shape(in.z, "[B,T,H,P]", in.x.shape);
  for (const Operand* x : {&in.B, &in.C, &in.z}) require_same_dtype(*x, in.x);
  require_range("the head size P", s.head_size, 1, Mamba2::kMaxHeadSize);
  require_range("the state size N", s.state_size, 1, Mamba2::kMaxStateSize);
  require(s.heads > 0, in.x.name, " has 0 heads, but it needs 1");
  require(s.groups > 0 && s.heads % s.groups == 0, in.x.name, " has ", s.heads, " heads, which is not a multiple of ",
          in.B.name, "'s ", s.groups, " groups");
  return s;
}

void check_steps(const Inputs& in, const mamba::Sizes& s) {
  mamba::require_one_rate_each(in.A);
  require_shape(in.A, "[H]", {s.heads});
  require_shape(in.dt, "[B,T,H]", {s.batch, s.tokens, s.heads});
  if (in.dt_bias) require_shape(in.dt_bias, "[H]", {s.heads});
  if (in.D && in.D.shape != Dims{s.heads}) require_shape(in.D, "[H] or [H,P]", {s.heads, s.head_size});
  for (const Operand* x : {&in.dt, &in.A, &in.D, &in.dt_bias}) require_float(*x);
  if (in.cu_seqlens) require_absent(in.seq_idx, "with cu_seqlens");
  if (in.seq_idx) require_shape(in.seq_idx, "[B,T]", {s.batch, s.tokens});
  require_index(in.seq_idx);
}

void check_state_of_each_sequence(const Operand& x, const mamba::Sizes& s) {
  if (x) require_shape(x, "[sequences,H,P,N]", s.state_shape());
  require_float(x);
}

// A pool or the checkpoints: any number of states.
void check_states(const Operand& x, const mamba::Sizes& s) {
  if (!x) return;
  require_axes(x, "[states,H,P,N]");
  require_shape(x, "[states,H,P,N]", {x.shape[0], s.heads, s.head_size, s.state_size});
  require_float(x);
}

mamba::Sizes check_recurrence(const Mamba2& op, const Inputs& in) {
  check_limits(op);
  const mamba::Sizes s = check_activations(in);
  check_steps(in, s);
  check_state_of_each_sequence(in.initial_state, s);
  return s;
}

template <class Derived>
mamba::Sizes check_shared(const Mamba2& op, const Derived& in) {
  require(!op.null_slot && !op.checkpoint_every_n_tokens,
          "null_slot and checkpoint_every_n_tokens are for the forward op alone");
  return check_recurrence(op, mamba::forward_inputs(in));
}

template <class O>
O::template Outputs<TensorSpec> infer_summary(const O& op, const typename O::template Inputs<Operand>& in) {
  const mamba::Sizes s = check_shared(op, in);
  return {TensorSpec::contiguous(DType::float32, {s.sequences, s.heads}, in.dt.device),
          TensorSpec::contiguous(DType::float32, s.state_shape(), in.dt.device)};
}

}  // namespace

Mamba2::Outputs<TensorSpec> Mamba2::infer(const Inputs<Operand>& in) const {
  const mamba::Sizes s = check_recurrence(*this, in);
  check_states(in.state_pool, s);
  check_states(in.checkpoints, s);
  check_serving(serving_of(*this, in), {s.sequences, s.tokens}, Drafts::slot_each, in.initial_state,
                output_final_state);
  check_checkpoints(checkpoint_every_n_tokens, in.checkpoints, serving_of(*this, in), in.x);
  if (in.seq_idx) require_absent(in.draft_parents, "with seq_idx");
  if (output_saved) require_absent(in.state_pool, "with output_saved");

  Outputs<TensorSpec> out{.y = dense_like(in.x)};
  if (output_final_state) {
    const DType dtype = in.initial_state ? in.initial_state.dtype : DType::float32;
    out.final_state = TensorSpec::contiguous(dtype, s.state_shape(), in.x.device);
  }
  if (output_saved && in.x.device.type == DeviceType::cuda) out.saved_states = mamba::saved_states_of(s, in.x);
  return out;
}

void Mamba2::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  const auto serving = serving_of(*this, in);
  check_serving_indices(serving, {mamba::sizes_of(in).sequences, in.x.shape[1]}, {serving.drafts_each()}, read);
}

Mamba2Backward::Outputs<TensorSpec> Mamba2Backward::infer(const Inputs<Operand>& in) const {
  const mamba::Sizes s = check_shared(*this, in);
  require_shape(in.d_y, "[B,T,H,P]", in.x.shape);
  require_same_dtype(in.d_y, in.x);
  check_state_of_each_sequence(in.d_final_state, s);
  if (in.saved_states) {
    const TensorSpec saved = mamba::saved_states_of(s, in.x);
    require_shape(in.saved_states, "what the forward op saves", saved.shape);
    require_dtype(in.saved_states, {saved.dtype});
  }
  return {dense_like(in.x), dense_like(in.dt),      dense_like(in.A),
          dense_like(in.B), dense_like(in.C),       dense_like(in.D),
          dense_like(in.z), dense_like(in.dt_bias), dense_like(in.initial_state)};
}

void Mamba2Backward::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  Mamba2::check_indices(mamba::forward_inputs(in), read);
}

Mamba2Summary::Outputs<TensorSpec> Mamba2Summary::infer(const Inputs<Operand>& in) const {
  return infer_summary(*this, in);
}

void Mamba2Summary::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  Mamba2::check_indices(mamba::forward_inputs(in), read);
}

Mamba2SummaryBackward::Outputs<TensorSpec> Mamba2SummaryBackward::infer(const Inputs<Operand>& in) const {
  return infer_summary(*this, in);
}

void Mamba2SummaryBackward::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  Mamba2::check_indices(mamba::forward_inputs(in), read);
}

}  // namespace verglas
