#include <thread>

#include "core/toy.h"

namespace verglas::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Copies of a plan share their ports.
bool is_same(const Plan& a, const Plan& b) { return a.ports().data() == b.ports().data(); }

struct Cache : testing::Test {
  std::array<Binding, 1> x_of(int64_t size, int first = 0) {
    return {{{"x", {&x.at(first), TensorSpec::contiguous(DType::float32, {size})}}}};
  }
  Plan plan_for(int64_t size) { return cache.plan({.op = "rms_norm", .inputs = x_of(size)}); }

  PlanCache cache{8};
  alignas(16) std::array<float, 16> x{3, -3}, y{};
};

TEST_F(Cache, PlansAnOpByNameWithItsOptions) {
  const std::array<NamedOption, 1> options{{{"eps", 7.0}}};
  const Plan plan = cache.plan({.op = "rms_norm", .options = options, .inputs = x_of(2), .engine = "reference"});
  EXPECT_EQ(plan.choice(), "reference/rms_norm");
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.run({x_of(2)[0], {"y", {y.data(), plan.ports()[1].spec}}}, {workspace.data(), plan.workspace_bytes()});
  EXPECT_THAT(std::span(y).first(2), ElementsAre(FloatNear(0.75, 1e-6), FloatNear(-0.75, 1e-6)));
}

TEST_F(Cache, KeepsAPlanForEachKindOfCall) {
  const std::array<NamedOption, 1> options{{{"eps", 1.0}}};
  const std::array<Binding, 1> strided{{{"y", {y.data(), {.dtype = DType::float32, .shape = {2}, .strides = {2}}}}}};
  const auto two = x_of(2), three = x_of(3), misaligned = x_of(2, 1);
  const std::vector<OpCall> calls{{.op = "rms_norm", .inputs = two},
                                  {.op = "rms_norm", .inputs = three},
                                  {.op = "rms_norm", .inputs = misaligned},
                                  {.op = "rms_norm", .options = options, .inputs = two},
                                  {.op = "rms_norm", .inputs = two, .outputs = strided},
                                  {.op = "rms_norm", .inputs = two, .engine = "reference"},
                                  {.op = "rms_norm", .inputs = two, .threads = 3}};
  for (const OpCall& a : calls) {
    for (const OpCall& b : calls) EXPECT_EQ(is_same(cache.plan(a), cache.plan(b)), &a == &b);
  }
  EXPECT_TRUE(is_same(cache.plan(calls[0]), cache.plan({.op = "rms_norm", .inputs = x_of(2, 4)})));
  EXPECT_EQ(cache.plan(calls[4]).ports()[1].spec.strides, Dims{2});
}

TEST_F(Cache, DropsTheLeastRecentlyUsed) {
  const Plan used = plan_for(1), unused = plan_for(2);
  for (int size = 3; size <= 9; ++size) {
    plan_for(1);
    plan_for(size);
  }
  EXPECT_TRUE(is_same(used, plan_for(1)));
  EXPECT_FALSE(is_same(unused, plan_for(2)));
}

TEST_F(Cache, BuildsAGraphOnceForEachShape) {
  int builds = 0;
  const auto build = [&](Graph& graph, const PlanCache::NamedValues& inputs) {
    ++builds;
    return PlanCache::NamedValues{{"twice", graph.add(RmsNorm{}, graph.add(RmsNorm{}, inputs[0].second)).y}};
  };
  for (const int size : {2, 3, 2}) EXPECT_EQ(cache.plan({.op = "mine", .inputs = x_of(size)}, build).steps().size(), 2);
  EXPECT_EQ(builds, 2);
}

TEST_F(Cache, NamesWhatIsWrong) {
  const auto refuses = [&](const OpCall& call, const char* message) {
    EXPECT_THAT([&] { cache.plan(call); }, ThrowsMessage<InvalidArgument>(HasSubstr(message)));
  };
  const std::array<Binding, 1> sum{{{"sum", x_of(2)[0].view}}};
  refuses({.op = "norm", .inputs = x_of(2)}, "there is no op norm");
  refuses({.op = "rms_norm", .inputs = sum}, "rms_norm: there is no input sum");
  refuses({.op = "rms_norm", .inputs = x_of(2), .outputs = sum}, "rms_norm: this call has no output sum");
}

TEST_F(Cache, ServesManyThreads) {
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([this] {
      for (int call = 0; call < 500; ++call) EXPECT_EQ(plan_for(1 + call % 11).ports()[1].spec.shape[0], 1 + call % 11);
    });
  }
}

}  // namespace
}  // namespace verglas::test
