// Calls of the convolutions, the norms, the delta rule, Mamba-2 and their layers.
#include <numeric>

#include "ops/delta_rule/sizes.h"
#include "ops/mamba2/sizes.h"
#include "property/cases.h"

namespace verglas::test {
namespace {

struct Sequences {
  explicit Sequences(Draw& draw, bool one_row = false) : tokens(draw.count(draw.chance() ? 4 : 80)) {
    const bool packed = draw.chance();
    count = packed || !one_row ? draw.count(3) : 1;
    batch = packed ? 1 : count;
    if (packed) offsets = draw.offsets(count + 1, tokens);
  }

  int64_t tokens, count = 0, batch = 0;
  Array offsets;
};

// Moves the initial states into a pool, whose slots may be padding.
template <class O>
void use_pool(Draw& draw, O& op, InputArrays<O>& in) {
  Dims shape = in.initial_state.shape;
  const int64_t count = shape[0], first = draw.integer(-1, 2);
  ++shape[0];
  in.state_pool = draw.normal(std::exchange(in.initial_state, {}).dtype, shape, 0.3);
  in.state_indices =
      draw.maybe(Array::generate(DType::int32, {count}, [&](int64_t n) { return first + count - 1 - n; }));
  in.has_initial_state = draw.maybe(draw.indices({count}, 0, 1).to(DType::boolean));
  op.output_final_state = false;
  if (draw.chance()) op.null_slot = 0;
}

// Gives some of a few short sequences a tree of drafts.
template <class Inputs>
void use_draft_states(Draw& draw, Inputs& in, int64_t tokens) {
  if (!in.state_pool || tokens > 4 || draw.chance()) return;
  const int64_t count = in.state_pool.shape[0] - 1, first = draw.integer(-1, 0), drafts = tokens + draw.integer(1, 2);
  Dims shape{count, drafts};
  for (int axis = 1; axis < in.state_pool.rank(); ++axis) shape.push_back(in.state_pool.shape[axis]);
  in.draft_states = draw.normal(in.state_pool.dtype, shape);
  in.draft_indices =
      draw.maybe(Array::generate(DType::int64, {count}, [&](int64_t n) { return first + count - 1 - n; }));
  in.draft_parents = draw.maybe(
      Array::generate(DType::int32, {count, drafts}, [&](int64_t i) { return draw.integer(-1, i % drafts - 1); }));
}

template <class O>
Case convolution(Draw& draw) {
  const Sequences s(draw);
  const int64_t channels = draw.size(40), width = draw.integer(2, draw.chance() ? 4 : 9);
  const Dims state{s.count, channels, width - 1 + draw.integer(0, 2)};
  O op{.activation = draw.enumerator<ConvActivation>()};
  InputArrays<O> in{.x = draw.floats({s.batch, s.tokens, channels}),
                    .weight = draw.floats({channels, width}),
                    .bias = draw.maybe(draw.floats({channels})),
                    .cu_seqlens = s.offsets};
  in.initial_state = draw.maybe(draw.normal(draw.chance() ? in.x.dtype : DType::float32, state));
  if (!s.offsets && draw.integer(0, 3) == 0) in.seq_idx = draw.indices({s.batch, s.tokens}, -1, 1);
  if constexpr (requires { in.d_y; }) {
    in.d_y = draw.normal(in.x.dtype, in.x.shape);
    in.d_final_state = draw.maybe(draw.floats(state));
  } else {
    op.output_final_state = draw.chance();
    if (in.initial_state && !in.seq_idx && draw.chance()) use_pool(draw, op, in);
    if (in.state_pool && draw.integer(0, 2) == 0) in.cache_seqlens = draw.indices({s.count}, 0, 20);
    const bool drafts_fit = s.offsets || s.tokens <= state[2] - width + 2;
    if (in.state_pool && !in.cache_seqlens && draw.chance() && drafts_fit)
      in.num_accepted_tokens = draw.indices({s.count}, 1, state[2] - width + 2);
    if (!in.cache_seqlens && !in.num_accepted_tokens) use_draft_states(draw, in, s.tokens);
  }
  return {op, in};
}

template <class O>
Case back_to_back(Draw& draw) {
  const int64_t batch = draw.count(2), channels = draw.integer(1, 5), tokens = draw.size(100);
  InputArrays<O> in{.x = draw.floats({batch, 3 * channels, tokens}),
                    .weights_proj = draw.normal(draw.floating(), {3 * channels, draw.integer(2, 9)}, 0.4),
                    .weights_mixer = draw.normal(draw.floating(), {channels, draw.integer(2, 40)}, 0.2),
                    .skip_bias = draw.floats({channels})};
  if constexpr (requires { in.d_y; }) in.d_y = draw.normal(in.x.dtype, {batch, channels, tokens});
  return {O{}, in};
}

template <class O>
Case norm(Draw& draw) {
  Dims shape;
  for (int64_t axes = draw.integer(0, 3); axes > 0; --axes) shape.push_back(draw.count(4));
  shape.push_back(draw.size(200));
  const DType dtype = draw.floating();
  const auto like_x = [&] { return draw.normal(dtype, shape); };
  InputArrays<O> in{.x = like_x(), .weight = draw.maybe(draw.floats({shape[-1]})), .gate = draw.maybe(like_x())};
  if constexpr (requires { in.d_y; }) {
    in.d_y = like_x(), in.d_sum = draw.maybe(like_x());
  } else {
    in.residual = draw.maybe(like_x());
  }
  O op{.eps = 0.01, .zero_centered = in.weight && draw.chance(), .gate_activation = draw.enumerator<GateActivation>()};
  op.norm_before_gate = draw.chance();
  if (draw.chance()) op.group_size = std::gcd(shape[-1], draw.among<int64_t>({8, 24, 35}));
  return {op, in};
}

// The options, and the operands that all the family's ops have.
InputArrays<DeltaRule> recurrence(Draw& draw, DeltaRule& op) {
  op = {.variant = draw.enumerator<DeltaVariant>(),
        .state_v_first = draw.chance(),
        .use_qk_l2norm_in_kernel = true,
        .use_gate_in_kernel = draw.chance(),
        .use_beta_sigmoid_in_kernel = draw.chance(),
        .batch_invariant = draw.integer(0, 3) == 0};
  if (op.variant == DeltaVariant::gated_delta_product) op.num_householder = draw.integer(1, 3);
  if (op.use_gate_in_kernel && draw.chance()) op.lower_bound = -3;
  const Sequences s(draw);
  const int64_t k_heads = draw.integer(1, 2), heads = k_heads * draw.integer(1, 2),
                rows = s.tokens * op.num_householder;
  const int64_t keys = std::max<int64_t>(draw.size(40), 4), values = draw.size(40);
  const DType dtype = draw.floating();
  const auto gate = [&](const Dims& shape, double low, double high) {
    return draw.uniform(draw.among({dtype, DType::float32}), shape, low, high);
  };
  const Dims per_key{s.batch, s.tokens, heads, keys};
  const bool by_key = delta::has_vector_gate(op.variant);
  InputArrays<DeltaRule> in{
      .q = draw.normal(dtype, {s.batch, s.tokens, draw.among({k_heads, k_heads, 2 * heads}), keys}),
      .k = draw.normal(dtype, {s.batch, rows, k_heads, keys}),
      .v = draw.normal(dtype, {s.batch, rows, heads, values}),
      .g = gate(by_key ? per_key : Dims{s.batch, s.tokens, heads}, -1, 0),
      .cu_seqlens = s.offsets};
  if (op.variant == DeltaVariant::gated_delta_net_v2) {
    in.b = gate(per_key, 0, 1), in.w = gate(in.v.shape, 0, 1);
  } else {
    in.beta = gate({s.batch, rows, heads}, 0, 1);
  }
  if (op.use_gate_in_kernel) {
    in.A_log = draw.maybe(draw.uniform(draw.floating(), {heads}, -1, 0));
    in.dt_bias =
        draw.maybe(draw.floats(by_key ? draw.among<Dims>({{heads}, {heads, keys}, {heads * keys}}) : Dims{heads}));
  }
  return in;
}

template <class O>
Case delta_rule(Draw& draw) {
  O op;
  InputArrays<O> in = delta::shared_inputs<O>(recurrence(draw, op));
  const delta::Sizes s = delta::sizes_of(in);
  const auto state = [&] {
    return draw.maybe(draw.normal(draw.among({DType::float32, DType::bfloat16}), delta::state_shape(op, s), 0.3));
  };
  if constexpr (requires { in.initial_state; }) in.initial_state = state();
  if constexpr (requires { in.d_final_state; }) in.d_final_state = state();
  if constexpr (requires { in.d_o; })
    in.d_o = draw.normal(in.v.dtype, {s.batch, s.tokens, s.out_heads(), s.value_size});
  if constexpr (requires { in.state_pool; }) {
    op.output_final_state = draw.chance();
    if (in.initial_state && draw.chance()) use_pool(draw, op, in);
    use_draft_states(draw, in, s.tokens);
  }
  return {op, in};
}

template <class O>
Case mixer(Draw& draw) {
  DeltaMixer op{.variant = draw.among({DeltaVariant::gated_delta_net, DeltaVariant::kimi_delta_attention}),
                .k_heads = draw.integer(1, 2),
                .key_size = 8 * draw.integer(1, 2),
                .eps = 0.01,
                .output_final_state = draw.chance(),
                .output_saved = std::is_same_v<O, DeltaMixerBackward> || draw.chance()};
  const Sequences s(draw);
  const int64_t heads = op.k_heads * draw.integer(1, 2), size = draw.size(16), keys = op.k_heads * op.key_size;
  const int64_t channels = 2 * keys + heads * size, width = draw.integer(2, 4);
  const int64_t gates = heads * (delta::has_vector_gate(op.variant) ? op.key_size : 1);
  const DType dtype = draw.floating();
  int64_t packed = 0;
  const auto part = [&](bool is_separate, int64_t count) {
    packed += is_separate ? 0 : count;
    return is_separate ? draw.normal(dtype, {s.batch, s.tokens, count}) : Array{};
  };
  const bool splits_qkv = draw.chance();
  InputArrays<DeltaMixer> in{
      .conv_weight = draw.floats({channels, width}),
      .A_log = draw.uniform(DType::float32, {heads}, -1, 0),
      .dt_bias = draw.floats({gates}),
      .norm_weight = draw.floats({size}),
      .z = part(draw.chance(), heads * size),
      .q = part(splits_qkv, keys),
      .k = part(splits_qkv, keys),
      .v = part(splits_qkv, heads * size),
      .beta = part(draw.chance(), heads),
      .g = part(draw.chance(), gates),
      .conv_bias = draw.maybe(draw.floats({channels})),
      .cu_seqlens = s.offsets,
      .conv_state = draw.maybe(draw.normal(dtype, {s.count, channels, width - draw.integer(0, 1)})),
      .initial_state = draw.maybe(draw.normal(DType::float32, {s.count, heads, op.key_size, size}))};
  if (packed > 0) in.projection = draw.normal(dtype, {s.batch, s.tokens, packed});
  if constexpr (std::is_same_v<O, DeltaMixer>) {
    if (in.initial_state && draw.chance()) {
      use_pool(draw, op, in);
      in.conv_state = {};
      in.conv_pool = draw.normal(dtype, {s.count + 1, channels, width - 1});
    }
    return {op, in};
  } else {
    const auto saved = run(reference(), op, in);
    return {O{op},
            {in.projection, in.conv_weight, in.A_log, in.dt_bias, in.norm_weight, in.z, in.q, in.k, in.v, in.beta, in.g,
             in.conv_bias, in.cu_seqlens, in.conv_state, in.initial_state, saved.convolved, saved.o,
             draw.normal(dtype, saved.y.shape)}};
  }
}

template <class O>
Case layer(Draw& draw) {
  DeltaLayer op{.variant = draw.among({DeltaVariant::gated_delta_net, DeltaVariant::kimi_delta_attention}),
                .k_heads = draw.integer(1, 2),
                .key_size = 8 * draw.integer(1, 2),
                .eps = 0.01,
                .output_final_state = draw.chance(),
                .output_saved = std::is_same_v<O, DeltaLayerBackward>};
  const Sequences s(draw, true);
  const int64_t hidden = draw.size(24), heads = op.k_heads * draw.integer(1, 2), values = draw.size(16);
  const int64_t channels = 2 * op.k_heads * op.key_size + heads * values, width = draw.integer(2, 4);
  const int64_t gates = heads * (delta::has_vector_gate(op.variant) ? op.key_size : 1);
  const DType dtype = draw.floating();
  InputArrays<DeltaLayer> in{
      .x = draw.normal(dtype, {s.tokens, hidden}),
      .in_proj = draw.normal(dtype, {heads * values + channels + heads + gates, hidden}, 0.3),
      .conv_weight = draw.floats({channels, width}),
      .A_log = draw.uniform(DType::float32, {heads}, -1, 0),
      .dt_bias = draw.floats({gates}),
      .norm_weight = draw.floats({values}),
      .out_proj = draw.normal(dtype, {hidden, heads * values}, 0.3),
      .conv_bias = draw.maybe(draw.floats({channels})),
      .cu_seqlens = s.offsets,
      .conv_state = draw.maybe(draw.normal(dtype, {s.count, channels, width})),
      .initial_state = draw.maybe(draw.normal(DType::float32, {s.count, heads, op.key_size, values}))};
  if constexpr (std::is_same_v<O, DeltaLayer>) {
    return {op, in};
  } else {
    const auto saved = run(reference(), op, in);
    std::vector<Array> operands = detail::list_fields<Array>(in);
    operands.insert(operands.end(),
                    {saved.projection, saved.convolved, saved.o, draw.normal(dtype, in.x.shape), {}, {}});
    return {O{op}, detail::make_fields<InputArrays<O>>([&](int i) { return operands[i]; })};
  }
}

template <class O>
Case mamba2(Draw& draw) {
  O op;
  op.dt_softplus = draw.chance(), op.A_is_log = draw.chance(), op.batch_invariant = draw.integer(0, 3) == 0;
  op.dt_min = 0.0625;
  if (draw.chance()) op.dt_max = 1.03;
  const Sequences s(draw);
  const int64_t groups = draw.integer(1, 2), heads = groups * draw.integer(1, 3), size = draw.size(40);
  const DType dtype = draw.floating();
  const Dims keys{s.batch, s.tokens, groups, draw.size(40)}, state{s.count, heads, size, keys[3]};
  const auto like_x = [&] { return draw.normal(dtype, {s.batch, s.tokens, heads, size}, 0.5); };
  InputArrays<O> in;
  in.dt = draw.floats({s.batch, s.tokens, heads});
  in.A = draw.uniform(draw.floating(), {heads}, -1, 0);
  in.dt_bias = draw.maybe(draw.floats({heads}));
  in.cu_seqlens = s.offsets;
  if constexpr (requires { in.x; }) in.x = like_x(), in.B = draw.normal(dtype, keys, 0.5);
  if constexpr (requires { in.C; }) in.C = draw.normal(dtype, keys, 0.5), in.z = draw.maybe(like_x());
  if constexpr (requires { in.d_y; }) in.d_y = like_x();
  if constexpr (requires { in.d_final_state; }) in.d_final_state = draw.maybe(draw.floats(state));
  if constexpr (requires { in.D; }) {
    in.D = draw.maybe(draw.floats(draw.among<Dims>({{heads}, {heads, size}})));
    in.initial_state = draw.maybe(draw.floats(state));
    if (!s.offsets && draw.integer(0, 3) == 0) in.seq_idx = draw.indices({s.batch, s.tokens}, 0, 1);
  }
  if constexpr (requires { in.state_pool; }) {
    op.output_final_state = draw.chance();
    if (in.initial_state && draw.chance()) use_pool(draw, op, in);
    if (!in.seq_idx) use_draft_states(draw, in, s.tokens);
  }
  return {op, in};
}

template <class O>
Case mamba2_mixer(Draw& draw) {
  Mamba2Mixer op{.head_size = draw.size(16),
                 .groups = draw.integer(1, 2),
                 .activation = draw.enumerator<ConvActivation>(),
                 .eps = 0.01,
                 .norm_before_gate = draw.chance(),
                 .output_final_state = draw.chance(),
                 .output_saved = std::is_same_v<O, Mamba2MixerBackward> || draw.chance(),
                 .recompute = true};
  const Sequences s(draw);
  const int64_t heads = op.groups * draw.integer(1, 2), size = draw.size(16), values = heads * op.head_size;
  const int64_t channels = values + 2 * op.groups * size, width = draw.integer(2, 4);
  const DType dtype = draw.floating();
  InputArrays<Mamba2Mixer> in{
      .projection = draw.normal(dtype, {s.batch, s.tokens, values + channels + heads}),
      .conv_weight = draw.floats({channels, width}),
      .A = draw.uniform(DType::float32, {heads}, -1, 0),
      .D = draw.maybe(draw.floats({heads})),
      .dt_bias = draw.maybe(draw.floats({heads})),
      .norm_weight = draw.maybe(draw.floats({values})),
      .conv_bias = draw.maybe(draw.floats({channels})),
      .cu_seqlens = s.offsets,
      .conv_state = draw.maybe(draw.normal(dtype, {s.count, channels, width - draw.integer(0, 1)})),
      .initial_state = draw.maybe(draw.normal(DType::float32, {s.count, heads, op.head_size, size}))};
  if constexpr (std::is_same_v<O, Mamba2Mixer>) {
    if (in.initial_state && draw.chance()) {
      use_pool(draw, op, in);
      op.output_saved = false;
      in.conv_state = {};
      in.conv_pool = draw.normal(dtype, {s.count + 1, channels, width - 1});
    }
    return {op, in};
  } else {
    const auto saved = run(reference(), op, in);
    return {O{op},
            {in.projection,
             in.conv_weight,
             in.A,
             in.D,
             in.dt_bias,
             in.norm_weight,
             in.conv_bias,
             in.cu_seqlens,
             {},
             in.conv_state,
             in.initial_state,
             saved.convolved,
             saved.o,
             {},
             draw.normal(dtype, saved.y.shape)}};
  }
}

}  // namespace

Makers sequence_makers() {
  return {{CausalConv1d::kName, convolution<CausalConv1d>},
          {CausalConv1dBackward::kName, convolution<CausalConv1dBackward>},
          {B2bCausalConv1d::kName, back_to_back<B2bCausalConv1d>},
          {B2bCausalConv1dBackward::kName, back_to_back<B2bCausalConv1dBackward>},
          {RmsNorm::kName, norm<RmsNorm>},
          {RmsNormBackward::kName, norm<RmsNormBackward>},
          {DeltaRule::kName, delta_rule<DeltaRule>},
          {DeltaRuleBackward::kName, delta_rule<DeltaRuleBackward>},
          {DeltaRuleSummary::kName, delta_rule<DeltaRuleSummary>},
          {DeltaRuleSummaryBackward::kName, delta_rule<DeltaRuleSummaryBackward>},
          {Mamba2::kName, mamba2<Mamba2>},
          {Mamba2Backward::kName, mamba2<Mamba2Backward>},
          {Mamba2Summary::kName, mamba2<Mamba2Summary>},
          {Mamba2SummaryBackward::kName, mamba2<Mamba2SummaryBackward>},
          {Mamba2Mixer::kName, mamba2_mixer<Mamba2Mixer>},
          {Mamba2MixerBackward::kName, mamba2_mixer<Mamba2MixerBackward>},
          {DeltaMixer::kName, mixer<DeltaMixer>},
          {DeltaMixerBackward::kName, mixer<DeltaMixerBackward>},
          {DeltaLayer::kName, layer<DeltaLayer>},
          {DeltaLayerBackward::kName, layer<DeltaLayerBackward>}};
}

}  // namespace verglas::test
