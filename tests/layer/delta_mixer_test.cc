// The mixer against its three ops, which run one by one on `reference` with dense operands.
#include "support/compare.h"

namespace verglas::test {
namespace {

using Inputs = InputArrays<DeltaMixer>;
using testing::ElementsAre;

constexpr int64_t kWidth = 4;

struct Mixer {
  DeltaVariant variant = DeltaVariant::gated_delta_net;
  int64_t k_heads = 2, key_size = 16, v_heads = 4, value_size = 24;
  DType dtype = DType::float32;

  int64_t keys() const { return k_heads * key_size; }
  int64_t values() const { return v_heads * value_size; }
  int64_t channels() const { return 2 * keys() + values(); }
  int64_t gates() const { return variant == DeltaVariant::gated_delta_net ? v_heads : v_heads * key_size; }
  DeltaMixer op() const { return {.variant = variant, .k_heads = k_heads, .key_size = key_size, .eps = 1e-3}; }

  // Every projection is separate.
  Inputs inputs(Random& random, int64_t batch, int64_t tokens) const {
    const auto projected = [&](int64_t count) { return random.normal(dtype, {batch, tokens, count}); };
    return {.conv_weight = random.normal(dtype, {channels(), kWidth}, 0.5),
            .A_log = random.uniform(DType::float32, {v_heads}, -2, 0),
            .dt_bias = random.normal(DType::float32, {gates()}),
            .norm_weight = random.normal(dtype, {value_size}),
            .z = projected(values()),
            .q = projected(keys()),
            .k = projected(keys()),
            .v = projected(values()),
            .beta = projected(v_heads),
            .g = projected(gates()),
            .conv_bias = random.normal(dtype, {channels()})};
  }
};

constexpr Mixer kGdn{}, kKda{.variant = DeltaVariant::kimi_delta_attention};

Array side_by_side(const std::vector<Array>& parts) {
  Dims shape{parts[0].shape[0], parts[0].shape[1], 0};
  for (const Array& part : parts) shape[2] += part.shape[2];
  Array whole = Array::empty(parts[0].dtype, shape);
  int64_t first = 0;
  for (const Array& part : parts) {
    whole.slice(2, first, first + part.shape[2]).assign(part);
    first += part.shape[2];
  }
  return whole;
}

Array reshaped(const Array& x, const Dims& shape) {
  return x.to(x.dtype).viewed(shape, TensorSpec::contiguous(x.dtype, shape).strides);
}
Array heads(const Array& x, int64_t size) { return reshaped(x, {x.shape[0], x.shape[1], x.shape[2] / size, size}); }
Array flat(const Array& x) {
  return x.rank() == 3 ? x : reshaped(x, {x.shape[0], x.shape[1], x.shape[2] * x.shape[3]});
}

// Which projections are separate: those of `GatedDeltaNet`, `KimiDeltaAttention`, Qwen3.5, a mix, and OLMo-Hybrid.
constexpr std::array<std::string_view, 5> kLayouts{"", "zg", "zbg", "qkvb", "zqkvbg"};

// Moves into one tensor those of z, q, k, v, beta and g whose initials are not in `separate`.
Array pack(std::string_view separate, const std::array<Array*, 6>& parts) {
  std::vector<Array> packed;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (separate.find("zqkvbg"[i]) == std::string_view::npos) packed.push_back(std::exchange(*parts[i], {}));
  }
  return packed.empty() ? Array{} : side_by_side(packed);
}

template <class Operands>
Operands packed(Operands in, std::string_view separate) {
  in.projection = pack(separate, {&in.z, &in.q, &in.k, &in.v, &in.beta, &in.g});
  return in;
}

DeltaRule rule_of(const DeltaMixer& op) {
  return {.variant = op.variant,
          .scale = op.scale,
          .output_final_state = op.output_final_state,
          .state_v_first = op.state_v_first,
          .use_qk_l2norm_in_kernel = true,
          .use_gate_in_kernel = true,
          .lower_bound = op.lower_bound,
          .use_beta_sigmoid_in_kernel = true,
          .allow_neg_eigval = op.allow_neg_eigval,
          .null_slot = op.null_slot,
          .checkpoint_every_n_tokens = op.checkpoint_every_n_tokens};
}

template <class Rule>
InputArrays<Rule> rule_inputs(const Mixer& m, const Inputs& in, const Array& convolved) {
  return {.q = heads(convolved.slice(2, 0, m.keys()), m.key_size),
          .k = heads(convolved.slice(2, m.keys(), 2 * m.keys()), m.key_size),
          .v = heads(convolved.slice(2, 2 * m.keys(), m.channels()), m.value_size),
          .g = m.variant == DeltaVariant::gated_delta_net ? in.g : heads(in.g, m.key_size),
          .beta = in.beta,
          .initial_state = in.initial_state,
          .cu_seqlens = in.cu_seqlens,
          .A_log = in.A_log,
          .dt_bias = in.dt_bias};
}

OutputArrays<DeltaMixer> op_by_op(const Mixer& m, const DeltaMixer& op, const Inputs& in) {
  const Array& states = in.conv_pool ? in.conv_pool : in.conv_state;
  const Array& slots = in.state_indices;
  const auto conv =
      run(reference(),
          CausalConv1d{ConvActivation::silu, op.output_final_state, states ? states.shape[2] : kWidth, op.null_slot},
          {.x = side_by_side({in.q, in.k, in.v}),
           .weight = in.conv_weight,
           .bias = in.conv_bias,
           .initial_state = in.conv_state,
           .cu_seqlens = in.cu_seqlens,
           .state_pool = in.conv_pool,
           .state_indices = slots.rank() == 2 ? reshaped(slots.slice(1, 0, 1), {slots.shape[0]}) : slots,
           .has_initial_state = in.has_initial_state,
           .num_accepted_tokens = in.num_accepted_tokens});
  auto operands = rule_inputs<DeltaRule>(m, in, conv.y);
  std::tie(operands.state_pool, operands.state_indices, operands.has_initial_state, operands.num_accepted_tokens,
           operands.checkpoints) =
      std::tie(in.state_pool, in.state_indices, in.has_initial_state, in.num_accepted_tokens, in.checkpoints);
  const auto rule = run(reference(), rule_of(op), operands);
  const auto norm = run(reference(), RmsNorm{.eps = op.eps, .gate_activation = op.gate_activation},
                        {rule.o, in.norm_weight, heads(in.z, m.value_size)});
  return {flat(norm.y), conv.final_state, rule.final_state, op.output_saved ? conv.y : Array{},
          op.output_saved ? rule.o : Array{}};
}

OutputArrays<DeltaMixerBackward> gradients_op_by_op(const Mixer& m, const DeltaMixer& op, const Inputs& in,
                                                    const InputArrays<DeltaMixerBackward>& given) {
  const auto norm = run(reference(), RmsNormBackward{.eps = op.eps, .gate_activation = op.gate_activation},
                        {given.o, in.norm_weight, heads(in.z, m.value_size), heads(given.d_y, m.value_size)});
  auto operands = rule_inputs<DeltaRuleBackward>(m, in, given.convolved);
  operands.d_o = norm.d_x;
  operands.d_final_state = given.d_final_state;
  const auto rule = run(reference(), DeltaRuleBackward{rule_of(op)}, operands);
  const auto conv = run(reference(), CausalConv1dBackward{ConvActivation::silu},
                        {.x = side_by_side({in.q, in.k, in.v}),
                         .weight = in.conv_weight,
                         .bias = in.conv_bias,
                         .initial_state = in.conv_state,
                         .cu_seqlens = in.cu_seqlens,
                         .d_y = side_by_side({flat(rule.d_q), flat(rule.d_k), flat(rule.d_v)}),
                         .d_final_state = given.d_final_conv_state});
  return {.d_conv_weight = conv.d_weight,
          .d_A_log = rule.d_A_log,
          .d_dt_bias = rule.d_dt_bias,
          .d_norm_weight = norm.d_weight,
          .d_z = flat(norm.d_gate),
          .d_q = conv.d_x.slice(2, 0, m.keys()),
          .d_k = conv.d_x.slice(2, m.keys(), 2 * m.keys()),
          .d_v = conv.d_x.slice(2, 2 * m.keys(), m.channels()),
          .d_beta = rule.d_beta,
          .d_g = flat(rule.d_g),
          .d_conv_bias = conv.d_bias,
          .d_conv_state = conv.d_initial_state,
          .d_initial_state = rule.d_initial_state};
}

// A copy, with its own pools and checkpoints, in random layouts.
template <class Operands>
Operands scattered(Operands in, Random& random) {
  std::apply([&](auto&... x) { ((x = x ? random.scattered(x) : x), ...); }, in.fields());
  return in;
}

class DeltaMixerTest : public TargetTest {
 protected:
  // On a GPU, float32 operands of the chunked kernels keep 16 bits.
  static void expect_near(const Array& actual, const Array& expected, std::string_view name) {
    ASSERT_EQ(actual.dtype, expected.dtype) << name;
    const double tolerance = target().device.type == DeviceType::cuda ? 4e-3 : 1e-4;
    EXPECT_LE(actual ? relative_error(actual, expected) : 0, tolerance) << name;
  }

  template <class Outputs>
  static void expect_near(const Outputs& actual, const Outputs& expected) {
    const auto got = detail::list_fields<Array>(actual), wanted = detail::list_fields<Array>(expected);
    for (size_t i = 0; i < got.size(); ++i) expect_near(got[i], wanted[i], detail::split_names(actual.kFieldNames)[i]);
  }

  // Compares the outputs and all that is written in place, for each layout of the projections.
  void expect_matches_its_ops(const Mixer& m, const DeltaMixer& op, const Inputs& in) {
    const Inputs after = scattered(in, random_);
    const auto expected = op_by_op(m, op, after);
    for (const std::string_view layout : kLayouts) {
      SCOPED_TRACE(concat("separate: ", layout));
      Inputs given = packed(in, layout);
      for (Array* x : {&given.conv_pool, &given.state_pool, &given.checkpoints}) *x = x->to(x->dtype);
      if (layout.size() % 2 == 1 || layout == "qkvb") given = scattered(given, random_);
      expect_near(run(target(), op, given), expected);
      expect_near(given.conv_pool, after.conv_pool, "conv_pool");
      expect_near(given.state_pool, after.state_pool, "state_pool");
      expect_near(given.checkpoints, after.checkpoints, "checkpoints");
    }
  }

  Inputs with_pools(const Mixer& m, Inputs in, int64_t slots, int64_t length = kWidth - 1) {
    in.conv_pool = random_.normal(m.dtype, {slots, m.channels(), length});
    in.state_pool = random_.normal(DType::float32, {slots, m.v_heads, m.key_size, m.value_size}, 0.3);
    return in;
  }

  Random random_{1};
};

TEST_P(DeltaMixerTest, ABatchMatchesItsOps) {
  for (const Mixer& m : {kGdn, kKda}) {
    DeltaMixer op = m.op();
    expect_matches_its_ops(m, op, m.inputs(random_, 3, 70));
    op.output_final_state = op.output_saved = true;
    expect_matches_its_ops(m, op, m.inputs(random_, 2, 1));
  }
}

TEST_P(DeltaMixerTest, OptionsAndStatesReachItsOps) {
  DeltaMixer op = kKda.op();
  op.gate_activation = GateActivation::sigmoid;
  op.output_final_state = op.allow_neg_eigval = op.state_v_first = true;
  op.scale = 0.01, op.lower_bound = -2;
  Inputs in = kKda.inputs(random_, 1, 40);
  in.cu_seqlens = Array::of(DType::int64, {0, 1, 1, 38});
  in.conv_state = random_.normal(DType::float32, {3, kKda.channels(), kWidth - 1});
  in.initial_state = random_.normal(DType::float32, {3, kKda.v_heads, kKda.value_size, kKda.key_size});
  expect_matches_its_ops(kKda, op, in);
}

TEST_P(DeltaMixerTest, ServesDecodeAndPrefillFromPools) {
  for (const Mixer& m : {kGdn, kKda}) {
    DeltaMixer op = m.op();
    expect_matches_its_ops(m, op, with_pools(m, m.inputs(random_, 2, 1), 3));
    op.null_slot = 0;
    for (const double tokens : {5, 90}) {
      Inputs in = with_pools(m, m.inputs(random_, 1, static_cast<int64_t>(tokens)), 6);
      in.cu_seqlens = Array::of(DType::int32, {0, 1, 2, 3, 4, tokens});
      in.state_indices = Array::of(DType::int32, {4, 0, -1, 1, 3});
      in.has_initial_state = Array::of(DType::boolean, {1, 1, 1, 0, 1});
      expect_matches_its_ops(m, op, in);
    }
  }
}

TEST_P(DeltaMixerTest, StoresCheckpoints) {
  DeltaMixer op = kGdn.op();
  op.checkpoint_every_n_tokens = 64;
  Inputs in = with_pools(kGdn, kGdn.inputs(random_, 1, 130), 1);
  in.checkpoints = Array::full(DType::float32, {2, kGdn.v_heads, kGdn.key_size, kGdn.value_size}, 0);
  expect_matches_its_ops(kGdn, op, in);
}

TEST_P(DeltaMixerTest, VerifiesDrafts) {
  constexpr int64_t kDrafts = 3;
  Inputs in = with_pools(kGdn, kGdn.inputs(random_, 2, kDrafts), 7, kWidth - 2 + kDrafts);
  in.state_indices = reshaped(Array::of(DType::int64, {5, 0, 2, 1, 6, 3}), {2, kDrafts});
  in.num_accepted_tokens = Array::of(DType::int32, {3, 1});
  expect_matches_its_ops(kGdn, kGdn.op(), in);
}

TEST_P(DeltaMixerTest, GradientsMatchThoseOfItsOps) {
  for (const Mixer& m : {kGdn, kKda}) {
    DeltaMixer op = m.op();
    op.output_final_state = op.output_saved = true;
    Inputs in = m.inputs(random_, 2, 70);
    in.conv_state = random_.normal(m.dtype, {2, m.channels(), kWidth + 1});
    in.initial_state = random_.normal(DType::float32, {2, m.v_heads, m.key_size, m.value_size}, 0.3);
    const auto saved = op_by_op(m, op, in);
    const auto like = [&](const Array& x) { return random_.normal(x.dtype, x.shape); };
    const InputArrays<DeltaMixerBackward> given{{},
                                                in.conv_weight,
                                                in.A_log,
                                                in.dt_bias,
                                                in.norm_weight,
                                                in.z,
                                                in.q,
                                                in.k,
                                                in.v,
                                                in.beta,
                                                in.g,
                                                in.conv_bias,
                                                {},
                                                in.conv_state,
                                                in.initial_state,
                                                saved.convolved,
                                                saved.o,
                                                like(saved.y),
                                                like(in.conv_state),
                                                like(in.initial_state)};
    const auto gradients = gradients_op_by_op(m, op, in, given);
    for (const std::string_view layout : kLayouts) {
      SCOPED_TRACE(concat("separate: ", layout));
      auto d = gradients;
      d.d_projection = pack(layout, {&d.d_z, &d.d_q, &d.d_k, &d.d_v, &d.d_beta, &d.d_g});
      expect_near(run(target(), DeltaMixerBackward{op}, packed(given, layout)), d);
      expect_near(run(target(), DeltaMixerBackward{op}, scattered(packed(given, layout), random_)), d);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, DeltaMixerTest, testing::ValuesIn(targets_of({"cpu", "cuda"})),
                         testing::PrintToStringParamName());

// The kernels that an H100 would run.
std::vector<std::string> kernels_on_gpu(const DeltaMixer& op, const Inputs& in) {
  Graph graph;
  std::vector<Value> values;
  for (const TensorSpec& array : detail::list_fields<Array>(in)) {
    TensorSpec spec = array;
    spec.device = Device::cuda();
    values.push_back(spec ? graph.input(concat(values.size()), spec) : Value{});
  }
  graph.output("y", graph.add(Op(op), values)[0]);
  const Plan plan = graph.plan({.device = made_up_gpu(90)});
  std::vector<std::string> kernels;
  for (const Step& step : plan.steps()) kernels.push_back(step.kernel);
  return kernels;
}

TEST(DeltaMixerPlanning, ADecodeCallIsTheFusedStep) {
  if (VERGLAS_HAS_CUDA == 0) GTEST_SKIP() << "the build has no CUDA";
  const Mixer m{.k_heads = 4, .key_size = 128, .v_heads = 4, .value_size = 128, .dtype = DType::bfloat16};
  Random random(1);
  Inputs in = m.inputs(random, 2, 1);
  in.conv_pool = Array::empty(m.dtype, {3, m.channels(), kWidth - 1});
  in.state_pool = Array::empty(DType::float32, {3, 4, 128, 128});
  in.state_indices = Array::of(DType::int32, {2, 1});
  in.has_initial_state = Array::of(DType::boolean, {1, 0});
  DeltaMixer op = m.op();
  op.null_slot = 0;
  for (const std::string_view layout : {"", "zg", "zbg"})
    EXPECT_THAT(kernels_on_gpu(op, packed(in, layout)), ElementsAre("decode_step")) << layout;
  EXPECT_THAT(kernels_on_gpu(op, in),
              ElementsAre("causal_conv1d", "causal_conv1d", "causal_conv1d", "delta_rule_decode_norm"));
}

TEST(DeltaMixerChecks, NameTheOperand) {
  Random random(1);
  const Inputs separate = kGdn.inputs(random, 2, 3);
  const auto expect = [&](std::string_view layout, const std::string& message, const auto& change) {
    Inputs in = packed(separate, layout);
    change(in);
    expect_refused(kGdn.op(), in, "delta_mixer: " + message);
  };
  const auto add_pools = [&](Inputs& in, int64_t conv_slots) {
    in.conv_pool = Array::empty(DType::float32, {conv_slots, kGdn.channels(), kWidth - 1});
    in.state_pool = Array::empty(DType::float32, {4, 4, 16, 24});
  };
  expect("zg", "projection has shape [2, 3, 164], but it must be [B,T,q + k + v + beta + g] = [2, 3, 168]",
         [](Inputs& in) { in.g = {}; });
  expect("zqkvbg", "projection is missing", [](Inputs& in) { in.z = {}; });
  expect("zqkvbg", "projection must not be given with all", [](Inputs& in) { in.projection = in.q; });
  expect("zqkvbg", "q, k and v must all be given", [](Inputs& in) { in.k = {}; });
  expect("zg", "z has shape [2, 2, 96]", [](Inputs& in) { in.z = in.z.slice(1, 0, 2); });
  expect("zg", "z has dtype float16", [](Inputs& in) { in.z = in.z.to(DType::float16); });
  expect("zqkvbg", "conv_bias has shape [161]", [](Inputs& in) { in.conv_bias = Array::empty(in.q.dtype, {161}); });
  expect("", "conv_state has shape [2, 160, 2], but it must be [N,C,L] with L at least W-1 = 3",
         [](Inputs& in) { in.conv_state = Array::empty(DType::float32, {2, 160, 2}); });
  expect("", "state_indices must not be given without state_pool",
         [](Inputs& in) { in.state_indices = Array::of(DType::int32, {0, 1}); });
  expect("", "conv_pool and state_pool must both be given", [&](Inputs& in) { add_pools(in, 4), in.state_pool = {}; });
  expect("", "conv_pool has shape [3, 160, 3], but it must be [slots,C,L] = [4, 160, 3]",
         [&](Inputs& in) { add_pools(in, 3); });
  expect("", "conv_pool has shape [4, 160, 3], but for 2 drafts", [&](Inputs& in) {
    add_pools(in, 4);
    in.state_indices = reshaped(Array::of(DType::int32, {0, 1, 2, 3}), {2, 2});
    in.num_accepted_tokens = Array::of(DType::int32, {1, 1});
  });
}

// The harness fails the test if a byte has changed. Only the delta rule, the second op, can see this fault.
TEST(DeltaMixerChecks, ASharedSlotIsRefusedBeforeEitherPoolIsWritten) {
  Random random(1);
  Inputs in = packed(kGdn.inputs(random, 2, 2), "");
  in.conv_pool = random.normal(DType::float32, {4, kGdn.channels(), kWidth});
  in.state_pool = random.normal(DType::float32, {4, 4, 16, 24});
  in.state_indices = reshaped(Array::of(DType::int32, {0, 3, 2, 3}), {2, 2});
  in.num_accepted_tokens = Array::of(DType::int32, {1, 1});
  expect_refused(kGdn.op(), in, "state_indices gives slot 3");
}

}  // namespace
}  // namespace verglas::test
