#include <cstring>
#include <set>
#include <thread>

#include "core/extent.h"
#include "core/toy.h"

namespace verglas::test {
namespace {

using testing::ElementsAre;

class Bindings : public testing::Test {
 protected:
  static Plan make_plan() {
    Graph graph;
    graph.output("y", graph.add(Scale{3}, graph.add(Scale{2}, graph.input("x", vector_spec()))));
    return graph.plan({.engine = "plain", .engines = toy().engines});
  }

  template <class Error = InvalidArgument>
  void expect_refused(const std::vector<Binding>& bindings, Workspace scratch, const std::string& part) {
    expect_error<Error>([&] { plan.run(bindings, scratch); }, part);
    EXPECT_THAT(x.values(), ElementsAre(1, 2, 3));
    EXPECT_THAT(y.values(), ElementsAre(0, 0, 0));
  }

  Plan plan = make_plan();
  Array x = Array::of(DType::float32, {1, 2, 3}), y = Array::full(DType::float32, {3}, 0);
  std::vector<std::byte> memory = std::vector<std::byte>(plan.workspace_bytes() + 1);
  // Of no particular alignment.
  Workspace workspace{memory.data() + 1, plan.workspace_bytes()};
};

TEST_F(Bindings, ComeInAnyOrder) {
  plan.run({{"y", y}, {"x", x}}, workspace);
  EXPECT_THAT(y.values(), ElementsAre(6, 12, 18));
}

TEST_F(Bindings, MustMatchThePlan) {
  expect_refused({{"y", y}}, workspace, "no tensor is bound to x");
  expect_refused({{"x", x}, {"y", y}, {"z", x}}, workspace, "no tensor named z");
  expect_refused({{"x", x}, {"y", y}, {"x", x}}, workspace, "x is bound twice");
  expect_refused<InvalidDType>({{"x", x.to(DType::float16)}, {"y", y}}, workspace, "x has dtype float16");
  expect_refused({{"x", x.slice(0, 0, 2)}, {"y", y}}, workspace, "x is float32[2]");
  expect_refused({{"x", x.with_strides({2})}, {"y", y}}, workspace, "with strides [2]");
  expect_refused({{"x", x.with_strides({1}, 1)}, {"y", y}}, workspace, "x is aligned to 4 bytes");
  expect_refused({{"x", {nullptr, x}}, {"y", y}}, workspace, "x has a null address");
}

TEST_F(Bindings, MustNotAliasWhatIsWritten) {
  expect_refused({{"x", x}, {"y", x}}, workspace, "y is written, so it must not overlap x");
  expect_refused({{"x", x}, {"y", y}}, {x.data, workspace.bytes}, "the workspace overlaps x");
}

TEST_F(Bindings, NeedTheWholeWorkspace) {
  expect_refused({{"x", x}, {"y", y}}, {workspace.data, 7},
                 concat("has 7 bytes, but the plan needs ", workspace.bytes));
}

TEST_F(Bindings, OfManyThreadsShareOnePlan) {
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int t = 0; t < 8; ++t) {
    threads.emplace_back([&, t] {
      const Array in = Array::full(DType::float32, {3}, t), out = Array::empty(DType::float32, {3});
      std::vector<std::byte> scratch(plan.workspace_bytes());
      for (int i = 0; i < 200; ++i) {
        plan.run({{"x", in}, {"y", out}}, {scratch.data(), plan.workspace_bytes()});
        EXPECT_EQ(out.at(2), 6 * t);
      }
    });
  }
}

TEST(Validation, ReadsIndicesBackFromAGpuOnRequest) {
  // A GPU engine whose memory is the host's, and whose kernel does nothing.
  const auto configure = [](const Problem&) -> Decision { return Launch{.run = [](const Call&) {}}; };
  const auto read_back = [](void* host, const void* source, int64_t bytes, Device, Stream) {
    std::memcpy(host, source, bytes);
  };
  const std::vector<Engine> engines{{.name = "pretend",
                                     .device_type = DeviceType::cuda,
                                     .kernels = {{"nothing", {DeltaRule::kName}, configure}},
                                     .read_back = read_back}};
  Array x = Array::empty(DType::float32, {1, 4, 1, 1}), o = Array::empty(DType::float32, x.shape);
  Array gate = Array::empty(DType::float32, {1, 4, 1}), offsets = Array::of(DType::int32, {0, 3, 2});
  for (Array* array : {&x, &o, &gate, &offsets}) array->device = Device::cuda();

  Graph graph;
  const Value qkv = graph.input("x", x), g = graph.input("gate", gate);
  graph.output(
      "o", graph.add(DeltaRule{},
                     {.q = qkv, .k = qkv, .v = qkv, .g = g, .beta = g, .cu_seqlens = graph.input("offsets", offsets)}));
  const Plan plan = graph.plan({.engines = engines, .device = made_up_gpu(90)});
  const auto run = [&] { plan.run({{"x", x}, {"gate", gate}, {"offsets", offsets}, {"o", o}}); };
  setenv("VERGLAS_VALIDATE", "1", 1);
  expect_error(run, "gated_delta_net: cu_seqlens[2] is 2, but offsets must not fall");
  unsetenv("VERGLAS_VALIDATE");
  EXPECT_NO_THROW(run());
}

TEST(Overlap, TellsSlicesOfOneProjectionApart) {
  const Array fused = Array::empty(DType::bfloat16, {2, 5, 24});
  EXPECT_FALSE(may_overlap(fused.viewed({2, 5, 2, 4}, {120, 24, 4, 1}), fused.slice(2, 8, 24)));
  EXPECT_TRUE(may_overlap(fused.slice(2, 0, 9), fused.slice(2, 8, 24)));
}

TEST(Overlap, NeverMissesASharedElement) {
  Random random(0);
  const Array memory = Array::empty(DType::float32, {512});
  const auto view = [&] {
    return memory.viewed({random.integer(1, 4), random.integer(1, 4)}, {random.integer(-12, 12), random.integer(-3, 3)},
                         random.integer(240, 260));
  };
  const auto addresses = [](const Array& x) {
    std::set<std::byte*> all;
    for_each_offset(x, [&](int64_t at) { all.insert(x.as<std::byte>() + at); });
    return all;
  };
  for (int i = 0; i < 20000; ++i) {
    const Array a = view(), b = view();
    const std::set<std::byte*> of_a = addresses(a);
    const bool shared = std::ranges::any_of(addresses(b), [&](std::byte* at) { return of_a.contains(at); });
    ASSERT_TRUE(!shared || may_overlap(a, b)) << a << " and " << b;
    ASSERT_TRUE(std::ssize(of_a) == a.elements() || may_overlap_itself(a)) << a;
  }
}

}  // namespace
}  // namespace verglas::test
