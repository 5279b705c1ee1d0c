#include "matmul/support.h"
#include "support/compare.h"

namespace verglas::test {
namespace {

using testing::ElementsAre;

VERGLAS_ON_ALL_TARGETS(Routing);

// Some are out of range, on either side.
Array random_choices(Random& random, DType dtype, const Dims& shape, int64_t experts) {
  return Array::generate(dtype, shape, [&](int64_t) { return static_cast<double>(random.integer(-1, experts)); });
}

TEST_P(Routing, KeepsTheOrderOfEachExpertsChoices) {
  const Array indices = Array::of(DType::int64, {2, 0, 0x1p32, 2, 0, -1}).viewed({3, 2}, {2, 1});
  const Array weights = Array::of(kBf16, {1, 2, kNan, 4, 5, 6}).viewed({3, 2}, {2, 1});
  const auto out = run(target(), Route{3}, {indices, weights});
  EXPECT_THAT(out.offsets.values(), ElementsAre(2, 2, 4));
  EXPECT_THAT(out.tokens.values(), ElementsAre(0, 2, 0, 1, -1, -1));
  EXPECT_THAT(out.rows.values(), ElementsAre(2, 0, -1, 3, 1, -1));
  EXPECT_THAT(out.prob.values(), ElementsAre(2, 5, 1, 4, 0, 0));
}

TEST_P(Routing, SortsAnyNumberOfChoices) {
  Random random(1);
  for (const auto& [tokens, top_k, experts] :
       {std::array{0, 2, 4}, {5, 0, 4}, {128, 8, 256}, {333, 10, 1024}, {1025, 1, 1}, {45001, 3, 5}}) {
    const InputArrays<Route> in{random_choices(random, DType::int32, {tokens, top_k}, experts),
                                top_k != 1 ? random.normal(kF32, {tokens, top_k}) : Array{}};
    expect_same_bits(run(target(), Route{experts}, in), run(reference(), Route{experts}, in));
  }
  expect_matches_when_scattered(
      target(), Route{7}, {random_choices(random, DType::int64, {700, 3}, 7), random.normal(kF16, {700, 3})}, random);
}

TEST_P(Routing, CombinesTheRowsOfEachToken) {
  Random random(2);
  for (const DType dtype : {kBf16, kF16, kF32}) {
    for (const auto& [rows, top_k, width] : {std::array{90, 10, 1040}, {90, 3, 67}, {0, 2, 8}, {4, 0, 8}}) {
      const InputArrays<Combine> in{random.normal(dtype, {rows, width}),
                                    random_choices(random, DType::int32, {21, top_k}, rows)};
      expect_matches_reference(target(), Combine{}, in);
      expect_matches_when_scattered(target(), Combine{}, in, random);
    }
  }
  const Array far = random.normal(kBf16, {5, 64}).with_strides({int64_t{1} << 30, 1});
  expect_matches_reference(target(), Combine{}, {far, random_choices(random, DType::int64, {9, 2}, 5)});
}

TEST_P(Routing, ScalesRowsAndFindsTheirDots) {
  Random random(4);
  for (const int64_t width : {1040, 67, 0}) {
    const Array x = random.normal(kF32, {21, width}), scale = random.normal(kF16, {21});
    const Array table = random.normal(kF32, {4, width}), rows = random_choices(random, DType::int64, {21}, 4);
    expect_matches_reference(target(), ScaleRows{kBf16}, {x, scale, random.normal(kBf16, x.shape)});
    expect_matches_reference(target(), ScaleRows{}, {x.to(kF16), scale});
    expect_matches_reference(target(), ScaleRows{}, {x, {}, table, rows});
    expect_matches_when_scattered(target(), ScaleRows{}, {x, scale, table, rows}, random);
  }
  expect_refused(ScaleRows{}, {Array::full(kF32, {2, 4}, 1)}, "scale_rows: scale and other are both missing");
}

TEST_P(Routing, GivesTheGradientsOfTheWeightsAndOfTheLastBias) {
  Random random(3);
  for (const int64_t width : {600, 67}) {
    const Array indices = random_choices(random, DType::int32, {70, 3}, 5), dprob = random.normal(kF32, {210});
    const auto [offsets, tokens, rows, prob] = run(reference(), Route{6}, {indices, random.normal(kF32, {70, 3})});
    expect_matches_reference(target(), RouteBackward{}, {dprob, rows});
    const InputArrays<RouteBackward> in{
        dprob,  rows, random.normal(kF32, {6, width}), random.normal(kBf16, {70, width}), indices, offsets,
        tokens, prob};
    expect_matches_reference(target(), RouteBackward{}, in);
    expect_matches_when_scattered(target(), RouteBackward{}, in, random);
  }
}

// Forward and backward.
Values training_step(Graph& graph, Values& in) {
  const auto [y, c] = graph.add(Moe{.output_c = true}, {in["x"], in["indices"], in["weights"], in["gate_up"],
                                                        in["down"], in["gate_up_bias"], in["down_bias"]});
  const auto down = graph.add(MoeDownBackward{.output_d_down = true, .output_d_gate_up_bias = true},
                              {in["dy"], c, in["indices"], in["weights"], in["down"], in["down_bias"]});
  const auto up = graph.add(MoeUpBackward{.output_d_gate_up = true}, {down.d_c, in["x"], in["indices"], in["gate_up"]});
  return {{"y", y},
          {"dx", up.d_x},
          {"d_weights", down.d_topk_weights},
          {"d_gate_up", up.d_gate_up},
          {"d_down", down.d_down},
          {"d_gate_up_bias", down.d_gate_up_bias},
          {"d_down_bias", down.d_down_bias}};
}

TEST_P(Routing, AReplayOfTheLayerFollowsTheChoicesAndRepeatsItsBits) {
  Random random(4);
  const Array indices = random_choices(random, DType::int64, {400, 3}, 4);
  const Arrays inputs{{"x", random.normal(kBf16, {400, 136})},
                      {"dy", random.normal(kBf16, {400, 136})},
                      {"indices", indices},
                      {"weights", random.uniform(kF32, {400, 3}, 0, 1)},
                      {"gate_up", random.normal(kBf16, {4, 144, 136}, 0.1)},
                      {"down", random.normal(kBf16, {4, 136, 72}, 0.1)},
                      {"gate_up_bias", random.normal(kBf16, {4, 144})},
                      {"down_bias", random.normal(kF32, {4, 136})}};
  Execution captured(target(), training_step, inputs);
  for (const Step& step : captured.plan().steps()) EXPECT_TRUE(target().is(step.engine)) << step.kernel;
  captured.run();
  indices.assign(random_choices(random, DType::int64, {400, 3}, 1));
  const Arrays fresh = Execution(target(), training_step, inputs).run();
  const Arrays expected = Execution(reference(), training_step, inputs).run();
  for (const auto& [name, actual] : fresh) EXPECT_LT(relative_error(actual, expected.at(name)), 3e-3) << name;
  for (int round = 0; round < 20; ++round) {
    for (const auto& [name, actual] : captured.run()) ASSERT_TRUE(same_bits(actual, fresh.at(name))) << name;
  }
}

TEST(RoutingChecks, NameTheRule) {
  const Array indices = Array::full(DType::int32, {4, 2}, 0), x = Array::full(kF32, {8, 8}, 0);
  expect_refused(Route{1025}, {indices}, "the number of experts is 1025, but it must be from 1 to 1024");
  expect_refused(Route{2}, {indices.viewed({1 << 30, 2}, {0, 0})}, "the size of topk_indices is 2147483648");
  expect_refused<InvalidDType>(Combine{}, {x, x}, "rows has dtype float32");
  const Array rows = indices.viewed({8}, {1});
  expect_refused(GroupedMatmulWgrad{}, {.dy = x, .x = x, .offsets = offsets_of({8}), .dy_rows = rows, .x_rows = rows},
                 "x_rows must not be given");
}

}  // namespace
}  // namespace verglas::test
