#include <thread>

#include "core/toy.h"

namespace verglas::test {
namespace {

using testing::ElementsAre;

Engine slow_engine(int64_t workspace_bytes) {
  const auto configure = [=](const Problem& problem) {
    const auto run = [inner = std::get<Launch>(configure_accumulate(problem)).run](const Call& call) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      inner(call);
    };
    return Launch{.run = run, .workspace_bytes = workspace_bytes};
  };
  return {.name = "slow", .kernels = {{"accumulate", {"accumulate"}, configure}}};
}

struct Autotune : testing::Test {
  Autotune() { graph.add(Accumulate{}, {graph.input("x", vector_spec()), graph.input("total", vector_spec())}); }

  Graph graph;
  alignas(16) std::array<float, 3> x{1, 2, 3};
  alignas(16) std::array<float, 3> total{10, 20, 30};
  std::vector<Binding> bindings{{"x", {x.data(), vector_spec()}}, {"total", {total.data(), vector_spec()}}};
};

TEST_F(Autotune, PutsTheFastestFirstAndLeavesTheInputs) {
  const std::vector<Engine> engines{slow_engine(0), toy().engines[1]};
  const std::vector<Timing> timings = autotune(graph, bindings, {}, nullptr, {.engines = engines});
  ASSERT_EQ(timings.size(), 2);
  EXPECT_EQ(timings[0].plan.choice(), "plain/accumulate");
  EXPECT_GE(timings[1].microseconds, 5000);
  EXPECT_THAT(total, ElementsAre(10, 20, 30));
}

TEST_F(Autotune, LeavesOutWhatDoesNotFitTheWorkspace) {
  const std::vector<Engine> engines{slow_engine(100), toy().engines[1]};
  EXPECT_EQ(autotune(graph, bindings, {}, nullptr, {.engines = engines}).size(), 1);
  expect_error<NotSupported>([&] { autotune(graph, bindings, {}, nullptr, {.engine = "slow", .engines = engines}); },
                             "the ceiling is 0");
}

}  // namespace
}  // namespace verglas::test
