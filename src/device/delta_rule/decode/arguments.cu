#include "device/delta_rule/decode/problem.cuh"
#include "ops/conv/sizes.h"
#include "ops/delta_rule/steps.h"

namespace verglas::gpu::delta_rule::decode {
namespace {

int32_t short_stride(const TensorSpec& x, int axis) { return static_cast<int32_t>(byte_stride(x, axis)); }

// x's axis 0 becomes `first_axis`.
Floats floats(const TensorView& x, int first_axis = 0) {
  if (!x) return {};
  Floats result{.data = x.as<char>(),
                .placement = x.dtype == DType::bfloat16 ? 0x1044U : 0x3210U,
                .is_present = 1,
                .is_float32 = x.dtype == DType::float32 ? 1U : 0U,
                .is_float16 = x.dtype == DType::float16 ? 1U : 0U};
  for (int axis = 0; axis < x.rank(); ++axis) result.strides[first_axis + axis] = short_stride(x, axis);
  return result;
}

Integers integers(const TensorView& x) {
  return {x.as<char>(), {short_stride(x, 0), short_stride(x, 1)}, x.dtype == DType::int64 ? 4 : 0};
}

Lines lines(const TensorView& x) { return {x.as<char>(), byte_stride(x, 0), short_stride(x, 1), short_stride(x, 2)}; }

Histories histories(const TensorView& x) { return {floats(x, 1), byte_stride(x, 0)}; }

Convolution describe_convolution(const Problem& problem) {
  const auto& op = problem.op<CausalConv1d>();
  const conv::Sizes s = conv::sizes_of(op, problem.inputs<CausalConv1d>());
  const Operand y = problem.outputs<CausalConv1d>().y;
  const auto in = problem.inputs<DeltaRule>(1);
  const auto first = [&](const Operand& x) { return static_cast<int>((x.offset - y.offset) / byte_stride(y, 2)); };
  return {.firsts = {first(in.q), first(in.k), first(in.v)},
          .width = static_cast<int>(s.width),
          .state_length = static_cast<int>(s.state_length),
          .silu = op.activation == ConvActivation::silu};
}

Norm describe_norm(const RmsNorm& op, const RmsNorm::Inputs<Operand>& in) {
  return {.eps = static_cast<float>(op.eps),
          .weight_offset = op.zero_centered || !in.weight ? 1.0F : 0.0F,
          .inverse_width = 1 / static_cast<float>(in.x.shape[3]),
          .silu = op.gate_activation == GateActivation::silu};
}

}  // namespace

Arguments describe(const Problem& problem, const Tiling& tiling) {
  const Chain chain(problem);
  const DeltaRule& op = problem.op<DeltaRule>(chain.delta);
  const auto in = problem.inputs<DeltaRule>(chain.delta);
  const Operand& before = in.state_pool ? in.state_pool : in.initial_state;
  const delta::Sizes s = delta::sizes_of(in);
  const delta::Steps steps(op, s);
  const Shape shape{.sequences = static_cast<int>(s.sequences),
                    .tokens = static_cast<int>(s.tokens),
                    .heads = static_cast<int>(s.v_heads),
                    .keys = static_cast<int>(s.key_size),
                    .values = static_cast<int>(s.value_size),
                    .q_group = steps.q_group(),
                    .k_group = steps.k_group(),
                    .slots = static_cast<int>(before ? before.shape[0] : s.sequences),
                    .null_slot = static_cast<int>(std::clamp<int64_t>(op.null_slot.value_or(-1), -1, INT32_MAX)),
                    .tiling = tiling,
                    .state_dtype = before ? before.dtype : DType::float32,
                    .v_first = op.state_v_first,
                    .has_indices = in.cu_seqlens || in.state_indices || in.has_initial_state};
  Arguments a{shape, Activations(op, s)};
  if (chain.has_convolution) a.convolution = describe_convolution(problem);
  if (chain.has_norm) a.norm = describe_norm(problem.op<RmsNorm>(chain.norm), problem.inputs<RmsNorm>(chain.norm));
  return a;
}

void bind(Arguments& a, const Chain& chain, const Call& call) {
  const auto in = call.inputs<DeltaRule>(chain.delta);
  const auto out = call.outputs<DeltaRule>(chain.delta);
  a.cu_seqlens = integers(in.cu_seqlens), a.state_indices = integers(in.state_indices);
  a.has_initial_state = integers(in.has_initial_state);
  a.initial = lines(in.state_pool ? in.state_pool : in.initial_state);
  a.final = lines(in.state_pool ? in.state_pool : out.final_state);
  a.q = floats(in.q), a.k = floats(in.k), a.v = floats(in.v), a.g = floats(in.g), a.o = floats(out.o);
  a.b = floats(in.b ? in.b : in.beta), a.w = floats(in.w ? in.w : in.beta);
  a.A_log = floats(in.A_log, 2);
  a.dt_bias = floats(delta::by_channel(in.dt_bias, {.v_heads = a.heads, .key_size = a.keys}), 2);
  if (chain.has_norm) {
    const auto norm = call.inputs<RmsNorm>(chain.norm);
    a.norm.weight = floats(norm.weight, 3), a.norm.gate = floats(norm.gate);
    a.norm.y = floats(call.outputs<RmsNorm>(chain.norm).y);
  }
  if (Convolution& c = a.convolution; chain.has_convolution) {
    const auto given = call.inputs<CausalConv1d>();
    c.x = floats(given.x), c.weight = floats(given.weight, 2), c.bias = floats(given.bias, 2);
    if (!given.bias) c.bias.data = c.weight.data;
    c.before = histories(conv::states_before(given));
    c.after = histories(conv::states_after(given, call.outputs<CausalConv1d>()));
  }
  for (Floats* input : {&a.A_log, &a.dt_bias, &a.norm.weight, &a.norm.gate}) {
    if (input->is_present == 0) input->data = a.g.data;
  }
}

DraftArguments drafts_of(const Serving<TensorView>& serving) {
  return {.count = static_cast<int>(serving.drafts_each()),
          .accepted = integers(serving.num_accepted_tokens),
          .states = lines(draft_row(serving.draft_states)),
          .tree = DraftTree(serving)};
}

}  // namespace verglas::gpu::delta_rule::decode
