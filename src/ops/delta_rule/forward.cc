#include "ops/check.h"
#include "ops/delta_rule/label.h"
#include "ops/delta_rule/saved_states.h"
#include "ops/delta_rule/sizes.h"
#include "ops/serving.h"

namespace verglas {
namespace {

using Inputs = DeltaRule::Inputs<Operand>;

void check_options(const DeltaRule& op) {
  const double scale = op.scale.value_or(1);
  require(std::isfinite(scale), "scale is ", scale, ", but it must be finite");
  require_range("num_householder", op.num_householder, 1, op.variant == DeltaVariant::gated_delta_product ? 64 : 1);
  require(!op.allow_neg_eigval || op.use_beta_sigmoid_in_kernel,
          "allow_neg_eigval is true, but it needs use_beta_sigmoid_in_kernel");
  if (op.lower_bound) {
    require(op.use_gate_in_kernel, "lower_bound is ", *op.lower_bound, ", but it needs use_gate_in_kernel");
    require(std::isfinite(*op.lower_bound) && *op.lower_bound < 0, "lower_bound is ", *op.lower_bound,
            ", but it must be finite and negative");
  }
}

delta::Sizes check_qkv(const DeltaRule& op, const Inputs& in) {
  require_axes(in.q, "[B,T,H,K]");
  require_axes(in.k, "[B,T,H,K]");
  require_axes(in.v, "[B,T,HV,V]");
  require_float(in.q);
  require_same_dtype(in.k, in.q);
  require_same_dtype(in.v, in.q);
  if (in.cu_seqlens) require_packing(in.cu_seqlens, in.q);
  const delta::Sizes s = delta::sizes_of(in);
  const bool product = op.num_householder > 1;
  const int64_t rows = s.tokens * op.num_householder;
  require_shape(in.k, product ? "[B,nT,H,K]" : "[B,T,H,K]", {s.batch, rows, s.k_heads, s.key_size});
  require_shape(in.v, product ? "[B,nT,HV,V]" : "[B,T,HV,V]", {s.batch, rows, s.v_heads, s.value_size});
  require_range("q's head size K", s.key_size, 1, DeltaRule::kMaxHeadSize);
  require_range("v's head size V", s.value_size, 1, DeltaRule::kMaxValueSize);
  for (const Operand* x : {&in.q, &in.k, &in.v}) require(x->shape[2] > 0, x->name, " has 0 heads, but it needs 1");
  require(s.v_heads % s.k_heads == 0, "v has ", s.v_heads, " heads, which is not a multiple of k's ", s.k_heads);
  require(s.q_heads == s.k_heads || s.q_heads % s.v_heads == 0, "q has ", s.q_heads, " heads, which is neither k's ",
          s.k_heads, " nor a multiple of v's ", s.v_heads);
  return s;
}

void check_gates(const DeltaRule& op, const Inputs& in, const delta::Sizes& s) {
  const Dims per_key{s.batch, s.tokens, s.v_heads, s.key_size};
  if (delta::has_vector_gate(op.variant)) {
    require_shape(in.g, "[B,T,HV,K]", per_key);
  } else {
    require_shape(in.g, "[B,T,HV]", {s.batch, s.tokens, s.v_heads});
  }
  if (op.variant == DeltaVariant::gated_delta_net_v2) {
    require_absent(in.beta, "to this variant, which takes b and w");
    require_shape(in.b, "[B,T,HV,K]", per_key);
    require_shape(in.w, "[B,T,HV,V]", in.v.shape);
  } else {
    for (const Operand* x : {&in.b, &in.w}) require_absent(*x, "to this variant, which takes beta");
    require_shape(in.beta, op.num_householder > 1 ? "[B,nT,HV]" : "[B,T,HV]", {s.batch, in.v.shape[1], s.v_heads});
  }
  for (const Operand* x : {&in.g, &in.beta, &in.b, &in.w}) require_float32_or_same_dtype(*x, in.q);
}

void check_gate_parameters(const DeltaRule& op, const Inputs& in, const delta::Sizes& s) {
  for (const Operand* x : {&in.A_log, &in.dt_bias}) {
    if (!op.use_gate_in_kernel) require_absent(*x, "without use_gate_in_kernel");
    require_float(*x);
  }
  if (in.A_log) require_shape(in.A_log, "[HV]", {s.v_heads});
  if (!in.dt_bias || in.dt_bias.shape == Dims{s.v_heads}) return;
  if (!delta::has_vector_gate(op.variant)) {
    require_shape(in.dt_bias, "[HV]", {s.v_heads});
  } else if (in.dt_bias.shape != Dims{s.v_heads * s.key_size}) {
    require_shape(in.dt_bias, "[HV], [HV K] or [HV,K]", {s.v_heads, s.key_size});
  }
}

// A pool or the checkpoints: any number of states.
void check_states(const DeltaRule& op, const Operand& x, const delta::Sizes& s) {
  if (!x) return;
  const std::string_view axes = op.state_v_first ? "[states,HV,V,K]" : "[states,HV,K,V]";
  require_axes(x, axes);
  Dims shape = delta::state_shape(op, s);
  shape[0] = x.shape[0];
  require_shape(x, axes, shape);
  require_float(x);
}

}  // namespace

std::string_view DeltaRule::label() const { return delta::label_of(*this); }

DeltaRule::Outputs<TensorSpec> DeltaRule::infer(const Inputs<Operand>& in) const {
  check_options(*this);
  const delta::Sizes s = check_qkv(*this, in);
  check_gates(*this, in, s);
  check_gate_parameters(*this, in, s);

  const Dims state = delta::state_shape(*this, s);
  if (in.initial_state) require_shape(in.initial_state, state_v_first ? "[N,HV,V,K]" : "[N,HV,K,V]", state);
  require_float(in.initial_state);
  check_states(*this, in.state_pool, s);
  check_serving(serving_of(*this, in), {s.sequences, s.tokens}, Drafts::slot_each, in.initial_state,
                output_final_state);
  check_states(*this, in.checkpoints, s);
  check_checkpoints(checkpoint_every_n_tokens, in.checkpoints, serving_of(*this, in), in.q);

  Outputs<TensorSpec> out;
  out.o = TensorSpec::contiguous(in.v.dtype, {s.batch, s.tokens, s.out_heads(), s.value_size}, in.v.device);
  if (output_final_state) {
    const DType dtype = in.initial_state ? in.initial_state.dtype : DType::float32;
    out.final_state = TensorSpec::contiguous(dtype, state, in.v.device);
  }
  if (output_saved_states && in.v.device.type == DeviceType::cuda) {
    require_absent(in.state_pool, "with output_saved_states, since a pool has no gradient");
    out.saved_states = delta::saved_states_spec(*this, s, static_cast<bool>(in.cu_seqlens), in.v);
  }
  return out;
}

void DeltaRule::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  const auto serving = serving_of(*this, in);
  check_serving_indices(serving, {delta::sizes_of(in).sequences, in.q.shape[1]}, {serving.drafts_each()}, read);
}

}  // namespace verglas
