// The whole layer for few tokens, which `hopper` runs as one step.
#include "matmul/stored.h"
#include "support/compare.h"

namespace verglas::test {
namespace {

VERGLAS_ON_ALL_TARGETS(Decode);

struct Shape {
  int64_t experts, top_k, hidden, intermediate, tokens;
};

// Some choices are of no expert, and some are repeated.
Array random_choices(Random& random, const Shape& s, DType dtype = DType::int32) {
  return Array::generate(dtype, {s.tokens, s.top_k},
                         [&](int64_t) { return static_cast<double>(random.integer(-1, s.experts - 1)); });
}

InputArrays<Moe> inputs_for(Random& random, const Moe& op, const Shape& s, DType dtype, const Layout& up_layout,
                            const Layout& down_layout) {
  const int64_t columns = op.activation == Activation::srelu ? s.intermediate : 2 * s.intermediate;
  const auto up = stored_weights(random, up_layout, {s.experts, columns, s.hidden}, dtype);
  const auto down = stored_weights(random, down_layout, {s.experts, s.hidden, s.intermediate}, dtype);
  return {random.normal(dtype, {s.tokens, s.hidden}),
          random_choices(random, s),
          random.uniform(kF32, {s.tokens, s.top_k}, 0, 1),
          up.data,
          down.data,
          {},
          {},
          up.scales,
          up.norm,
          down.scales,
          down.norm,
          up.zeros,
          down.zeros};
}

// The layer rounds four times, and a GPU may round its weights too. That moves the activation across the boundaries of
// FP8 codes, so two results may be as far apart as two separate roundings to E4M3, of 0.026 each. The codes of x are
// the same on every engine.
void expect_layer(const Target& target, const Moe& op, const InputArrays<Moe>& in) {
  const auto execution = execute(target, op, in);
  const Plan& plan = execution->plan();
  SCOPED_TRACE(concat(in.x, "\n", plan.explain()));
  EXPECT_EQ(plan.steps().size() == 1, target.is("hopper"));
  int64_t quantizations = 0;
  for (const Step& step : plan.steps()) quantizations += std::ranges::count(step.ops, "quantize");
  const bool quantizes_h = quantizations > 1 || plan.explain().find("glu -> quantize") != std::string::npos;
  EXPECT_LT(relative_error(execution->run().at("y"), run(reference(), op, in).y),
            quantizes_h ? 0.037 : 3 * tolerance(in.x.dtype));
}

TEST_P(Decode, TakesEachLayout) {
  Random random(1);
  std::vector layouts(kStoredLayouts.begin(), kStoredLayouts.end());
  layouts.insert(layouts.end(), {Layout{}, Layout{Format::fp8_block}, Layout{Format::fp8_block, kF32, 1, 128}});
  for (const Layout& layout : layouts) {
    SCOPED_TRACE(layout);
    const Moe op{.gate_up_format = layout.format, .down_format = layout.format};
    expect_layer(target(), op, inputs_for(random, op, {3, 2, 160, 96, 5}, kBf16, layout, layout));
    if (target().device.type == DeviceType::cuda)
      expect_layer(target(), op, inputs_for(random, op, {2, 3, 1184, 96, 1}, kF16, layout, layout));
  }
}

TEST_P(Decode, TakesTwoFormatsInOneLayer) {
  Random random(2);
  for (const auto& [up, down] : {std::pair(Format::fp8_block, Format::none), {Format::mxfp4, Format::fp8_block}}) {
    const Moe op{.gate_up_format = up, .down_format = down};
    expect_layer(target(), op, inputs_for(random, op, {2, 2, 160, 32, 3}, kBf16, {up}, {down}));
  }
}

TEST_P(Decode, TakesEachActivationWithBiases) {
  Random random(3);
  for (const Activation activation : kActivations) {
    for (const GluLayout layout : kGluLayouts) {
      Moe op{activation, layout};
      if (activation == Activation::clamped_swiglu && layout == GluLayout::halves) op.lower_limit = -0.5;
      if (activation == Activation::srelu && layout == GluLayout::halves) op.cap = 1;
      auto in = inputs_for(random, op, {3, 2, 40, layout == GluLayout::interleaved32 ? 96 : 72, 11}, kBf16, {}, {});
      in.gate_up_bias = random.normal(kBf16, {3, in.gate_up.shape[1]});
      in.down_bias = random.normal(kF32, {3, 40});
      in.topk_indices = random.scattered(in.topk_indices.to(DType::int64));
      in.topk_weights = random.scattered(in.topk_weights.to(kBf16));
      expect_layer(target(), op, in);
    }
  }
}

// An expert then has several tiles.
TEST_P(Decode, AReplayFollowsChoicesThatAllFallOnFewExperts) {
  if (target().device.type != DeviceType::cuda) GTEST_SKIP() << "only a GPU replays";
  Random random(4);
  for (const Format format : {Format::none, Format::fp8_block, Format::nvfp4}) {
    const Moe op{.gate_up_format = format, .down_format = format};
    const Shape shape{160, 8, 288, 32, 10};
    const auto in = inputs_for(random, op, shape, kBf16, {format}, {format});
    const auto captured = execute(target(), op, in);
    captured->run();
    in.topk_indices.assign(random_choices(random, {2, shape.top_k, 0, 0, shape.tokens}));
    host::fill(in.topk_indices.slice(0, 7, 8), -1);
    expect_layer(target(), op, in);
    const Array fresh = run(target(), op, in).y;
    for (int round = 0; round < 20; ++round) ASSERT_TRUE(same_bits(captured->run().at("y"), fresh)) << name(format);
  }
}

// Few choices are sorted by one warp.
TEST_P(Decode, TakesFewChoicesOfOneExpertAndVeryWideResults) {
  Random random(8);
  expect_layer(target(), Moe{}, inputs_for(random, {}, {1, 3, 64, 32, 10}, kBf16, {}, {}));
  expect_layer(target(), Moe{}, inputs_for(random, {}, {16, 4, 4096, 8, 8}, kBf16, {}, {}));
}

// Shared memory then has room for only six rows of x, so row tiles are lower, and a block stages them in turns.
TEST_P(Decode, TakesVeryLongRows) {
  Random random(9);
  expect_layer(target(), Moe{}, inputs_for(random, {}, {8, 4, 12000, 8, 6}, kBf16, {}, {}));
}

TEST_P(Decode, TakesTheMostExpertsAndChoices) {
  Random random(5);
  expect_layer(target(), Moe{}, inputs_for(random, {}, {1024, 4, 8, 8, 256}, kBf16, {}, {}));
}

TEST_P(Decode, NanStaysInItsTokenAndInTheTokensOfItsExpert) {
  Random random(6);
  auto in = inputs_for(random, {}, {3, 1, 64, 32, 4}, kBf16, {}, {});
  in.topk_indices = Array::of(DType::int32, {0, 0, 1, -1}).viewed({4, 1}, {1, 1});
  const Array clean = run(target(), Moe{}, in).y;
  for (const Array& x :
       {in.x.slice(0, 1, 2), in.x.slice(0, 3, 4), in.gate_up.slice(0, 1, 3), in.topk_weights.slice(0, 3, 4)})
    host::fill(x, kNan);
  const Array y = run(target(), Moe{}, in).y;
  for (const int token : {0, 3}) EXPECT_TRUE(same_bits(y.slice(0, token, token + 1), clean.slice(0, token, token + 1)));
  EXPECT_THAT(y.slice(0, 1, 3).values(), testing::Each(testing::IsNan()));
  EXPECT_THAT(y.slice(0, 3, 4).values(), testing::Each(0));
}

// The same ops, but the activation is not weighted.
TEST_P(Decode, AChainThatIsNotTheLayerIsNotTakenForIt) {
  Random random(7);
  const auto given = inputs_for(random, {}, {3, 2, 64, 32, 4}, kBf16, {}, {});
  const Arrays inputs{{"x", given.x},
                      {"indices", given.topk_indices},
                      {"weights", given.topk_weights},
                      {"up", given.gate_up},
                      {"down", given.down}};
  const auto build = [](Graph& graph, Values& in) {
    const auto routed = graph.add(Route{3}, {in["indices"], in["weights"]});
    const Value c =
        graph.add(GroupedMatmul{}, {.x = in["x"], .w = in["up"], .offsets = routed.offsets, .x_rows = routed.tokens});
    const Value h = graph.add(Glu{}, {.c = c, .offsets = routed.offsets});
    const Value rows = graph.add(GroupedMatmul{}, {h, in["down"], routed.offsets});
    return Values{{"y", graph.add(Combine{}, {rows, routed.rows})}};
  };
  EXPECT_LT(relative_error(Execution(target(), build, inputs).run().at("y"),
                           Execution(reference(), build, inputs).run().at("y")),
            tolerance(kBf16));
}

}  // namespace
}  // namespace verglas::test
