#include "core/toy.h"

namespace verglas::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const Array kX = Array::of(DType::float32, {1, 2, 3});

std::vector<std::string> kernels_of(const Plan& plan) {
  std::vector<std::string> names;
  for (const Step& step : plan.steps()) names.push_back(step.kernel);
  return names;
}

Graph chain_of_scales(int count, int64_t size = 3) {
  Graph graph;
  Value x = graph.input("x", vector_spec(size));
  for (int i = 0; i < count; ++i) x = graph.add(Scale{2}, x);
  graph.output("y", x);
  return graph;
}

TEST(Planner, PrefersTheLongestChainAndKeepsItsValuesOutOfMemory) {
  const auto build = [](Graph& g, Values& in) { return Values{{"y", g.add(Scale{3}, g.add(Scale{2}, in["x"]))}}; };
  Execution execution(toy(), build, {{"x", kX}});
  EXPECT_THAT(execution.run().at("y").values(), ElementsAre(6, 12, 18));
  EXPECT_EQ(execution.plan().workspace_bytes(), 0);
  EXPECT_THAT(execution.plan().explain(), HasSubstr("1. scale -> scale: fancy/two_scales (one pass)"));
}

struct ScaleTwice : Scale {
  static constexpr std::string_view kName = "scale_twice";

  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const {
    return graph.add(Scale{factor - 1}, graph.add(Scale{factor}, in));
  }
};

TEST(Planner, PlansTheOpsThatAnOpExpandsToAndDropsThemIfOneIsRefused) {
  const auto build = [](Graph& g, Values& in) {
    expect_error([&] { g.add(ScaleTwice{{1}}, in["x"]); }, "factor is 0");
    return Values{{"y", g.add(ScaleTwice{{3}}, in["x"])}};
  };
  Execution execution(toy(), build, {{"x", kX}});
  EXPECT_THAT(execution.run().at("y").values(), ElementsAre(6, 12, 18));
  EXPECT_THAT(kernels_of(execution.plan()), ElementsAre("two_scales"));
}

TEST(Planner, RunsADeclinedChainUnfusedAndSaysWhy) {
  const auto build = [](Graph& g, Values& in) {
    return Values{{"y", g.add(Scale{3}, {.x = g.add(Scale{2}, in["x"]), .bias = in["x"]})}};
  };
  Execution execution(toy(), build, {{"x", kX}});
  EXPECT_THAT(execution.run().at("y").values(), ElementsAre(7, 14, 21));
  EXPECT_THAT(execution.plan().explain(), HasSubstr("declined by fancy/two_scales: it takes no bias"));
}

TEST(Planner, DoesNotFuseAwayAValueThatIsNeeded) {
  const auto build = [](Graph& g, Values& in) {
    const Value h = g.add(Scale{2}, in["x"]);
    return Values{{"h", h}, {"y", g.add(Scale{3}, h)}};
  };
  Execution execution(toy(), build, {{"x", kX}});
  EXPECT_THAT(execution.run().at("h").values(), ElementsAre(2, 4, 6));
  EXPECT_THAT(execution.plan().explain(), HasSubstr("scale's y is needed outside the fused kernel"));
}

TEST(Planner, DoesNotFuseUnrelatedNeighbours) {
  const auto build = [](Graph& g, Values& in) {
    return Values{{"a", g.add(Scale{2}, in["x"])}, {"b", g.add(Scale{3}, in["x"])}};
  };
  EXPECT_THAT(kernels_of(Execution(toy(), build, {{"x", kX}}).plan()), ElementsAre("scale", "scale"));
}

TEST(Planner, ListsCandidatesInOrderOfPreference) {
  const std::vector<Plan> plans = chain_of_scales(3).candidates({.engines = toy().engines});
  ASSERT_EQ(plans.size(), 3);
  EXPECT_THAT(kernels_of(plans[0]), ElementsAre("two_scales", "scale"));
  EXPECT_THAT(kernels_of(plans[1]), ElementsAre("scale", "two_scales"));
  EXPECT_THAT(kernels_of(plans[2]), ElementsAre("scale", "scale", "scale"));
  EXPECT_EQ(chain_of_scales(3).candidates({.engines = toy().engines}, 2).size(), 2);
}

TEST(Planner, UsesAPinnedEngineAlone) {
  EXPECT_THAT(kernels_of(chain_of_scales(2).plan({.engine = "plain", .engines = toy().engines})),
              ElementsAre("scale", "scale"));
  const PlanOptions fancy{.engine = "fancy", .engines = toy().engines};
  expect_error<NotSupported>([&] { chain_of_scales(3).plan(fancy); }, "fancy: it has no kernel for this op");
  EXPECT_TRUE(chain_of_scales(3).candidates(fancy).empty());
  expect_error([] { chain_of_scales(1).plan({.engine = "fast"}); },
               "engine is \"fast\", but it must be one of blackwell, hopper, cuda, cpu, reference");
  expect_error<NotSupported>([] { chain_of_scales(1).plan({.engine = "cuda"}); },
                             "it runs on a GPU, and the tensors are on cpu");
}

TEST(Planner, PrefersAnEarlierEngineToALongerChain) {
  std::vector<Engine> engines = toy().engines;
  std::ranges::reverse(engines);
  EXPECT_THAT(kernels_of(chain_of_scales(2).plan({.engines = engines})), ElementsAre("scale", "scale"));
  engines[0].kernels.push_back(engines[1].kernels[0]);
  EXPECT_EQ(chain_of_scales(2).plan({.engines = engines}).choice(), "plain/two_scales");
}

TEST(Planner, TriesPinnedEnginesInTheirOrder) {
  const auto choice = [](const char* names) {
    return chain_of_scales(3).plan({.engine = names, .engines = toy().engines}).choice();
  };
  EXPECT_EQ(choice("fancy, plain"), "fancy/two_scales, plain/scale");
  EXPECT_EQ(choice("plain,fancy"), "plain/scale, plain/scale, plain/scale");
  expect_error([&] { choice("fancy, fast"); }, "engine is \"fast\", but it must be one of fancy, plain");
}

TEST(Planner, MakesAChoiceAgain) {
  const Graph graph = chain_of_scales(3);
  for (const Plan& plan : graph.candidates({.engines = toy().engines})) {
    EXPECT_EQ(kernels_of(graph.plan({.engines = toy().engines, .choice = plan.choice()})), kernels_of(plan));
  }
  const auto why = [&](const char* choice) {
    return graph.why_unsupported({.engines = toy().engines, .choice = choice});
  };
  EXPECT_EQ(why("plain/scale, fancy/two_scales"), "");
  EXPECT_THAT(why("plain/scale, fancy/gone"), HasSubstr("the choice is fancy/gone"));
  EXPECT_THAT(why("fancy/two_scales"), HasSubstr("the choice has 1 steps"));
  EXPECT_THAT(why("fancy/two_scales, plain/scale, plain/scale"), HasSubstr("the choice has 3 steps"));
}

TEST(Planner, KeepsUnderAWorkspaceCeiling) {
  std::vector<Engine> engines = toy().engines;
  const auto hungry = [](const Problem&) { return Launch{.run = [](const Call&) {}, .workspace_bytes = 1 << 20}; };
  engines.insert(engines.begin(), {.name = "hungry", .kernels = {{"scale", {"scale"}, hungry}}});
  const Graph graph = chain_of_scales(41, 1024);
  EXPECT_GT(graph.plan({.engines = engines}).workspace_bytes(), 1 << 20);
  const Plan plan = graph.plan({.engines = engines, .max_workspace_bytes = 10000});
  EXPECT_LE(plan.workspace_bytes(), 10000);
  EXPECT_THAT(plan.explain(), HasSubstr("declined by hungry/scale: it takes the workspace to"));
  EXPECT_THAT(graph.why_unsupported({.engines = engines, .max_workspace_bytes = 5000}), HasSubstr("ceiling is 5000"));
  expect_error([&] { graph.plan({.max_workspace_bytes = -1}); }, "must not be negative");
}

TEST(Planner, RefusesADeviceWithNoProcessors) {
  expect_error([] { chain_of_scales(1).plan({.device = DeviceInfo{.processors = 0}}); }, "has 0 processors");
}

TEST(Planner, ReusesWorkspaceOnceAValueIsDead) {
  const PlanOptions plain{.engine = "plain", .engines = toy().engines};
  const int64_t two_live = chain_of_scales(3, 1024).plan(plain).workspace_bytes();
  EXPECT_GE(two_live, 2 * 4096);
  EXPECT_EQ(chain_of_scales(20, 1024).plan(plain).workspace_bytes(), two_live);
}

TEST(Planner, KeepsAValueUntilItsLastUse) {
  const auto build = [](Graph& g, Values& in) {
    const Value early = g.add(Scale{10}, in["x"]);
    Value x = in["x"];
    for (int i = 0; i < 5; ++i) x = g.add(Scale{2}, x);
    return Values{{"y", g.add(Scale{}, {.x = x, .bias = early})}};
  };
  EXPECT_THAT(Execution(toy(), build, {{"x", kX}}).run().at("y").values(), ElementsAre(42, 84, 126));
}

}  // namespace
}  // namespace verglas::test
