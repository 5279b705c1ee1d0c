// Decode calls of every size and layout, and the step that fuses one with its convolution and its norm.
#include "delta_rule/samples.h"
#include "ops/delta_rule/sizes.h"
#include "support/compare.h"

namespace verglas::test {
namespace {

class DeltaRuleDecode : public TargetTest {};

TEST_P(DeltaRuleDecode, EverySizeAndLayout) {
  allow_fallback({kDecodeCall});
  int variation = 0;
  for (const auto& [keys, values] :
       {std::pair(4, 4), {128, 128}, {60, 30}, {30, 100}, {96, 192}, {128, 256}, {132, 8}, {128, 512}, {256, 512}}) {
    for (const Flavour flavour : kFlavours) {
      Sample s(flavour, {.batch = 2, .tokens = 1 + variation % 3, .key_size = keys, .value_size = values}, variation);
      s.op.state_v_first = s.random.integer(0, 1) == 0;
      const DType dtype = variation % 3 == 1 ? DType::bfloat16 : DType::float32;
      s.in.initial_state = s.random.normal(dtype, delta::state_shape(s.op, delta::sizes_of(s.in)), 0.1);
      if (variation % 5 != 0) s.use_raw_gates();
      if (variation % 5 == 1) s.op.lower_bound = -5;
      s.op.allow_neg_eigval = variation % 5 == 2;
      if (variation % 7 == 0) s.in.initial_state = {};
      s.op.output_final_state = ++variation % 11 != 0;
      for (Array* x : s.by_token()) *x = *x ? s.random.scattered(*x) : *x;
      SCOPED_TRACE(concat(s, ", variation ", variation));
      expect_matches_reference(target(), s.op, s.in);
    }
  }
}

// A linear-attention layer between its projections. The channels of `projected` are q, k, v, z, beta and g.
struct Layer {
  Flavour flavour{};
  int64_t k_heads = 2, v_heads = 4, key_size = 128, value_size = 128;
  bool v_first = true;
  DType state_dtype = DType::float32;
  RmsNorm norm{};
  /// Above 1, each sequence verifies that many tokens.
  int64_t drafts = 1;
  int64_t width = 4, history = width - 2 + drafts;
  /// Without a pool, the states are inputs and outputs.
  bool pooled = true;

  int64_t channels() const { return 2 * k_heads * key_size + v_heads * value_size; }
  int64_t gate_size() const { return flavour.variant == kGdn ? 1 : key_size; }

  // Of the sequences, the second is padding, the third starts afresh and the last is empty. One token is in none.
  Arrays inputs() const {
    Random random(7);
    const int64_t slots = pooled ? 6 : 5, row = channels() + v_heads * (value_size + 1 + gate_size());
    Dims state{slots * drafts, v_heads, key_size, value_size};
    if (v_first) std::swap(state[2], state[3]);
    const std::vector<int64_t> owners{3, 0, 1, 4, 5};
    const auto slot = [&](int64_t i) { return owners[i / drafts] == 0 ? 0 : owners[i / drafts] * drafts + i % drafts; };
    const auto each = static_cast<double>(drafts), third = drafts > 1 ? each : 5;
    Arrays in{
        {"projected", random.normal(flavour.dtype, {1, static_cast<int64_t>(3 * each + third + 1), (row + 7) / 8 * 8})},
        {"conv_weight", random.normal(flavour.dtype, {channels(), width}, 0.5)},
        {"conv_bias", v_first ? Array{} : random.normal(DType::float32, {channels()})},
        {"conv_state", random.normal(flavour.dtype, {slots, history, channels()}).transposed(1, 2)},
        {"state", random.normal(state_dtype, state, 0.1)},
        {"offsets", Array::of(DType::int32, {0, each, 2 * each, 2 * each + third, 3 * each + third, 3 * each + third})},
        {"A_log", random.uniform(DType::float32, {v_heads}, 0, 1)},
        {"dt_bias", random.uniform(DType::float32, {v_heads * gate_size()}, -4, -3)},
        {"norm_weight", random.normal(flavour.dtype, {value_size})}};
    if (!pooled) return in;
    in["resumes"] = Array::of(DType::boolean, {1, 1, 0, 1, 1});
    in["slots"] = Array::generate(DType::int64, {5}, [&](int64_t n) { return owners[n]; });
    if (drafts == 1) return in;
    in["draft_slots"] = Array::generate(DType::int32, {5, drafts}, slot);
    in["accepted"] = Array::of(DType::int32, {2, 1, 1, each, 1});
    return in;
  }

  Values operator()(Graph& graph, Values& in) const {
    const int64_t tokens = graph.spec(in["projected"]).shape[1];
    int64_t next = 0;
    const auto take = [&](Value from, int64_t count, int64_t size) {
      const int64_t row = graph.spec(from).strides[1], first = std::exchange(next, next + count * size);
      return size == 1 ? graph.view(from, {1, tokens, count}, {0, row, 1}, first)
                       : graph.view(from, {1, tokens, count, size}, {0, row, size, 1}, first);
    };
    const auto null_slot = pooled ? std::optional<int64_t>(0) : std::nullopt;
    const auto conv = graph.add(CausalConv1d{.activation = width == 4 ? ConvActivation::silu : ConvActivation::none,
                                             .output_final_state = !pooled,
                                             .null_slot = null_slot},
                                {.x = take(in["projected"], channels(), 1),
                                 .weight = in["conv_weight"],
                                 .bias = in["conv_bias"],
                                 .initial_state = pooled ? Value() : in["conv_state"],
                                 .cu_seqlens = in["offsets"],
                                 .state_pool = pooled ? in["conv_state"] : Value(),
                                 .state_indices = in["slots"],
                                 .has_initial_state = in["resumes"],
                                 .num_accepted_tokens = in["accepted"]});
    next = 0;
    const Value q = take(conv.y, k_heads, key_size), k = take(conv.y, k_heads, key_size);
    const Value v = take(conv.y, v_heads, value_size), z = take(in["projected"], v_heads, value_size);
    const Value beta = take(in["projected"], v_heads, 1), g = take(in["projected"], v_heads, gate_size());
    const auto delta = graph.add(DeltaRule{.variant = flavour.variant,
                                           .output_final_state = !pooled,
                                           .state_v_first = v_first,
                                           .use_qk_l2norm_in_kernel = true,
                                           .use_gate_in_kernel = true,
                                           .use_beta_sigmoid_in_kernel = true,
                                           .null_slot = null_slot},
                                 {.q = q,
                                  .k = k,
                                  .v = v,
                                  .g = g,
                                  .beta = beta,
                                  .initial_state = pooled ? Value() : in["state"],
                                  .cu_seqlens = in["offsets"],
                                  .A_log = in["A_log"],
                                  .dt_bias = in["dt_bias"],
                                  .state_pool = pooled ? in["state"] : Value(),
                                  .state_indices = in[drafts > 1 ? "draft_slots" : "slots"],
                                  .has_initial_state = in["resumes"],
                                  .num_accepted_tokens = in["accepted"]});
    return {{"y", graph.add(norm, {.x = delta.o, .weight = in["norm_weight"], .gate = z})},
            {"new_conv_state", conv.final_state},
            {"new_state", delta.final_state}};
  }
};

const Layer kLayers[] = {
    {},
    {.v_first = false},
    {.flavour = {kKda},
     .k_heads = 4,
     .state_dtype = DType::bfloat16,
     .norm = {.gate_activation = GateActivation::sigmoid}},
    {.flavour = {kGdn, DType::float16}, .key_size = 96, .value_size = 192, .v_first = false, .norm = {.eps = 0.01}},
    {.flavour = {kKda, DType::float32}, .key_size = 20, .value_size = 50, .norm = {.zero_centered = true}},
    {.k_heads = 1, .key_size = 64, .value_size = 256, .v_first = false, .state_dtype = DType::bfloat16, .drafts = 2},
    {.drafts = 4},
    {.k_heads = 1, .v_heads = 3, .v_first = false, .history = 4, .pooled = false},
    {.k_heads = 1, .v_heads = 8, .key_size = 32, .state_dtype = DType::bfloat16, .width = 2, .history = 3},
    {.k_heads = 1, .v_heads = 9, .key_size = 8, .value_size = 8, .width = 3},
    {.k_heads = 1, .v_heads = 2, .key_size = 32, .value_size = 512},
};

TEST_P(DeltaRuleDecode, TheFusedStepEqualsItsThreeOps) {
  allow_fallback({kConvolution, kDecodeCall, kDraftTokens, kNorm});
  for (const Layer& layer : kLayers) {
    SCOPED_TRACE(concat("layer ", &layer - kLayers));
    Arrays actual = layer.inputs(), expected = layer.inputs();
    Execution ours(target(), layer, actual), theirs(reference(), layer, expected);
    const double tolerance = rounding_tolerance(layer.flavour.dtype);
    const std::string prefix = layer.pooled ? "" : "new_";
    for (int step = 0; step < 2; ++step) {
      for (const auto& [name, x] : ours.run()) actual[name] = x;
      for (const auto& [name, x] : theirs.run()) expected[name] = x;
      EXPECT_LE(relative_error(actual["y"], expected["y"]), tolerance);
      EXPECT_LE(relative_error(actual[prefix + "state"], expected[prefix + "state"]),
                std::max(tolerance, rounding_tolerance(layer.state_dtype)));
      EXPECT_TRUE(same_bits(actual[prefix + "conv_state"], expected[prefix + "conv_state"]));
    }
    EXPECT_TRUE(same_bits(actual["state"].slice(0, 0, 1), layer.inputs().at("state").slice(0, 0, 1)));
  }
}

TEST_P(DeltaRuleDecode, ANormAfterItLeavesItsResultsWhole) {
  allow_fallback({kDecodeCall, kNorm});
  const Sample s({}, {.batch = 3, .tokens = 2});
  for (const bool gated_by_o : {false, true}) {
    const auto build = [&](Graph& graph, Values& in) -> Values {
      const auto delta = graph.add(
          s.op, {.q = in["q"], .k = in["k"], .v = in["v"], .g = in["g"], .beta = in["beta"], .initial_state = in["s"]});
      const Value y = graph.add(RmsNorm{}, {.x = delta.o, .gate = gated_by_o ? delta.o : Value()});
      return {{"o", delta.o}, {"final_state", delta.final_state}, {"y", y}};
    };
    const Arrays inputs{{"q", s.in.q}, {"k", s.in.k},       {"v", s.in.v},
                        {"g", s.in.g}, {"beta", s.in.beta}, {"s", s.in.initial_state}};
    const Arrays actual = Execution(target(), build, inputs).run();
    Execution expected(reference(), build, inputs);
    for (const auto& [name, x] : expected.run())
      EXPECT_LE(relative_error(actual.at(name), x), rounding_tolerance(x.dtype)) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(, DeltaRuleDecode, testing::ValuesIn(all_targets()), testing::PrintToStringParamName());

TEST(DeltaRuleFusion, ThePlannerFindsTheStep) {
  if (!VERGLAS_HAS_CUDA) GTEST_SKIP() << "Verglas was built without CUDA";
  for (const Layer& layer : kLayers) {
    for (const int capability : {90, 120}) {
      Graph graph;
      Values inputs;
      for (auto [name, x] : layer.inputs()) {
        x.device = Device::cuda();
        if (x) inputs[name] = graph.input(name, x);
      }
      for (const auto& [name, value] : layer(graph, inputs)) {
        if (value) graph.output(name, value);
      }
      const Plan plan = graph.plan({.device = made_up_gpu(capability)});
      EXPECT_LE(plan.steps().size(), layer.value_size > 256 ? 3 : 2) << plan.explain();
      const bool is_one = plan.steps().size() == 1;
      if (layer.drafts > 1 || layer.v_heads > 8 * layer.k_heads || layer.value_size > 128) continue;
      EXPECT_TRUE(is_one || plan.explain().find("it needs clusters") != std::string::npos) << plan.explain();
    }
  }
}

}  // namespace
}  // namespace verglas::test
