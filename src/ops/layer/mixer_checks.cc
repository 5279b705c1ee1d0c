// The mixer's own shapes. The ops that it expands into check the rest.
#include "ops/delta_rule/saved_states.h"
#include "ops/delta_rule/sizes.h"
#include "ops/layer/conv_states.h"
#include "ops/layer/sizes.h"
#include "verglas/ops/delta_mixer.h"

namespace verglas {
namespace {

// Returns the projection that holds q, whose batch, tokens and dtype are those of the call.
template <class Inputs>
const Operand& check_projections(const Inputs& in, const layer::Sizes& s) {
  require(in.q ? in.k && in.v : !in.k && !in.v, "q, k and v must all be given, or all lie in projection");
  const Operand& x = in.q ? in.q : in.projection;
  require_axes(x, "[B,T,channels]");
  require_float(x);

  int64_t remaining = 0;
  std::string remaining_names;
  const auto check = [&](const Operand& part, std::string_view axes, int64_t channels) {
    if (part) return require_shape(part, axes, {x.shape[0], x.shape[1], channels});
    remaining_names.append(remaining == 0 ? "" : " + ").append(part.name);
    remaining += channels;
  };
  in.norm_weight ? check(in.z, "[B,T,HV V]", s.values()) : require_absent(in.z, "without norm_weight");
  check(in.q, "[B,T,H K]", s.keys());
  check(in.k, "[B,T,H K]", s.keys());
  check(in.v, "[B,T,HV V]", s.values());
  check(in.beta, "[B,T,HV]", s.v_heads);
  check(in.g, "[B,T,G]", s.gates());
  if (remaining == 0) {
    require_absent(in.projection, "with all of z, q, k, v, beta and g");
  } else {
    require_shape(in.projection, "[B,T," + remaining_names + "]", {x.shape[0], x.shape[1], remaining});
  }
  for (const Operand* part : {&in.projection, &in.z, &in.k, &in.v}) require_same_dtype(*part, x);
  for (const Operand* part : {&in.beta, &in.g}) require_float32_or_same_dtype(*part, x);
  return x;
}

// Checks the operands that forward and backward share, and gives every output, whether it is asked for or not.
template <class Inputs>
DeltaMixer::Outputs<TensorSpec> check_mixer(const DeltaMixer& op, const Inputs& in) {
  const layer::Sizes s = layer::check_sizes(op, in);
  const Operand& x = check_projections(in, s);
  layer::check_parameters(in, s);
  if (in.cu_seqlens) require_packing(in.cu_seqlens, x);

  const int64_t batch = x.shape[0], tokens = x.shape[1], sequences = in.cu_seqlens ? in.cu_seqlens.shape[0] - 1 : batch;
  Dims state{sequences, s.v_heads, s.key_size, s.value_size};
  if (op.state_v_first) std::swap(state[2], state[3]);
  const auto dense = [&](const Dims& shape, DType dtype) { return TensorSpec::contiguous(dtype, shape, x.device); };
  return {.y = dense({batch, tokens, s.values()}, x.dtype),
          .final_conv_state = dense(layer::check_conv_states(in.conv_state, "[N,C,L]", sequences, in.conv_weight),
                                    in.conv_state ? in.conv_state.dtype : x.dtype),
          .final_state = dense(state, in.initial_state ? in.initial_state.dtype : DType::float32),
          .convolved = dense({batch, tokens, s.channels()}, x.dtype),
          .o = in.norm_weight ? dense({batch, tokens, s.v_heads, s.value_size}, x.dtype) : TensorSpec{},
          .saved_states = delta::saved_states_spec(
              {.variant = op.variant},
              {batch, tokens, sequences, op.k_heads, op.k_heads, s.v_heads, s.key_size, s.value_size},
              static_cast<bool>(in.cu_seqlens), x)};
}

}  // namespace

DeltaMixer::Outputs<TensorSpec> DeltaMixer::infer(const Inputs<Operand>& in) const {
  Outputs<TensorSpec> out = check_mixer(*this, in);
  layer::check_pools(*this, in, {out.final_state.shape[0], out.y.shape[1]},
                     state_v_first ? "[slots,HV,V,K]" : "[slots,HV,K,V]");
  if (!output_final_state) out.final_conv_state = out.final_state = {};
  if (!output_saved) out.convolved = out.o = {};
  if (!output_saved_states || out.y.device.type != DeviceType::cuda) out.saved_states = {};
  return out;
}

DeltaMixerBackward::Outputs<TensorSpec> DeltaMixerBackward::infer(const Inputs<Operand>& in) const {
  const DeltaMixer::Outputs<TensorSpec> forward = check_mixer(*this, in);
  require_shape(in.convolved, "[B,T,C]", forward.convolved.shape);
  in.norm_weight ? require_shape(in.o, "[B,T,HV,V]", forward.o.shape) : require_absent(in.o, "without norm_weight");
  require_shape(in.d_y, "[B,T,HV V]", forward.y.shape);
  for (const Operand* x : {&in.convolved, &in.o, &in.d_y}) require_same_dtype(*x, in.q ? in.q : in.projection);
  if (in.d_final_conv_state) require_shape(in.d_final_conv_state, "[N,C,L]", forward.final_conv_state.shape);
  return {dense_like(in.projection),  dense_like(in.conv_weight),
          dense_like(in.A_log),       dense_like(in.dt_bias),
          dense_like(in.norm_weight), dense_like(in.z),
          dense_like(in.q),           dense_like(in.k),
          dense_like(in.v),           dense_like(in.beta),
          dense_like(in.g),           dense_like(in.conv_bias),
          dense_like(in.conv_state),  dense_like(in.initial_state)};
}

}  // namespace verglas
