// Activations and gradients in layouts that the GPU kernels first copy.
#include "support/compare.h"

namespace verglas::test {
namespace {

using testing::HasSubstr, testing::Not;

constexpr DType kBf16 = DType::bfloat16;

class CopyPlanning : public testing::Test {
 protected:
  void SetUp() override {
    if (!VERGLAS_HAS_CUDA) GTEST_SKIP() << "this build has no GPU kernels";
  }

  // Dense unless it has strides.
  Value input(const Dims& shape, const Dims& strides = {}, int alignment = 16, DType dtype = kBf16) {
    TensorSpec spec = TensorSpec::contiguous(dtype, shape, Device::cuda());
    if (strides.size() > 0) spec.strides = strides;
    spec.alignment = alignment;
    return graph.input(concat("input", inputs_++), spec);
  }

  Value offsets() { return input({4}, {}, 16, DType::int32); }

  Plan plan_for(Value result, PlanOptions options = {}) {
    graph.output("result", result);
    options.device = made_up_gpu(90);
    return std::exchange(graph, Graph()).plan(options);
  }

  Graph graph;

 private:
  int inputs_ = 0;
};

TEST_F(CopyPlanning, HopperTakesTheGradientOfASumAtAnySize) {
  for (const int64_t tokens : {20, 4096}) {
    const Value x = input({1, tokens, 4, 128}), gate = input({1, tokens, 4}, {tokens * 9, 9, 1});
    const DeltaRuleBackward::Inputs<Value> in{
        .q = x, .k = x, .v = x, .g = gate, .beta = gate, .d_o = input({1, tokens, 4, 128}, {0, 0, 0, 0})};
    const Plan plan = plan_for(graph.add(DeltaRuleBackward{}, in), {.choice = "hopper/delta_backward"});
    EXPECT_THAT(plan.explain(), HasSubstr("; on a dense copy of d_o)"));
  }
}

TEST_F(CopyPlanning, OnlyTheOperandsThatNeedItAreCopied) {
  const Value dy = input({64, 128}, {1, 64}), slice = input({64, 256}, {512, 1});
  const Plan plan = plan_for(graph.add(GroupedMatmulWgrad{}, {dy, slice, offsets()}), {.engine = "hopper"});
  EXPECT_THAT(plan.explain(), HasSubstr("on a dense copy of dy)"));
}

TEST_F(CopyPlanning, AProductDoesNotReadOneRowForAll) {
  const Value y = graph.add(GroupedMatmul{}, {input({512, 256}, {0, 1}), input({4, 128, 256}), offsets()});
  EXPECT_THAT(plan_for(y).explain(), HasSubstr("on a dense copy of x)"));
}

TEST_F(CopyPlanning, AChainStaysFusedOnACopy) {
  const Value c = graph.add(GroupedMatmul{}, {input({512, 256}, {}, 2), input({4, 128, 256}), offsets()});
  const Plan plan = plan_for(graph.add(Glu{}, c));
  EXPECT_EQ(plan.choice(), "hopper/grouped_matmul+glu");
  EXPECT_THAT(plan.explain(), HasSubstr("on a dense copy of x)"));
}

TEST_F(CopyPlanning, WeightsPoolsAndSparselyGatheredTablesAreNotCopied) {
  const auto expect_no_copy = [&](Value result) {
    const Plan plan = plan_for(result);
    EXPECT_EQ(plan.steps()[0].engine, "cuda");
    EXPECT_THAT(plan.explain(), Not(HasSubstr("copy")));
  };
  expect_no_copy(graph.add(GroupedMatmul{}, {input({512, 256}), input({4, 512, 256}, {}, 2), offsets()}));
  expect_no_copy(graph.add(GroupedMatmul{}, {.x = input({1 << 20, 256}, {}, 2),
                                             .w = input({4, 512, 256}),
                                             .offsets = offsets(),
                                             .x_rows = input({64}, {}, 16, DType::int32)}));
  expect_no_copy(
      graph.add(CausalConv1d{},
                {.x = input({64, 1, 4096}), .weight = input({4096, 4}), .state_pool = input({64, 4096, 3}, {}, 2)}));
}

TEST_F(CopyPlanning, AConvolutionsGradientIsCopiedIntoTheOrderOfX) {
  const Dims shape{2, 512, 256}, by_channel{512 * 256, 256, 1}, by_time{512 * 256, 1, 512};
  const auto explain = [&](const Dims& of_x, const Dims& of_dy) {
    const CausalConv1dBackward::Inputs<Value> in{
        .x = input(shape, of_x), .weight = input({256, 4}), .d_y = input(shape, of_dy)};
    return plan_for(graph.add(CausalConv1dBackward{}, in)).explain();
  };
  EXPECT_THAT(explain(by_channel, by_time), testing::ContainsRegex("across channels.*copy of d_y"));
  EXPECT_THAT(explain(by_time, by_channel), HasSubstr("along time; on a dense copy of d_y"));
  EXPECT_THAT(explain(by_time, {0, 0, 0}), HasSubstr("along time; on a dense copy of d_y"));
  EXPECT_THAT(explain(by_time, by_time), Not(HasSubstr("copy")));
}

TEST_F(CopyPlanning, ACeilingOnTheWorkspaceForgoesTheCopy) {
  const auto convolve = [&] { return graph.add(CausalConv1d{}, {input({1, 512, 256}, {}, 2), input({256, 4})}); };
  EXPECT_EQ(plan_for(convolve()).choice(), "cuda/causal_conv1d");
  EXPECT_EQ(plan_for(convolve(), {.max_workspace_bytes = 0}).choice(), "cuda/causal_conv1d_without_copies");
}

TEST_F(CopyPlanning, ARefusalNamesTheReasonThatACopyDoesNotRemove) {
  const Value x = input({512, 256}, {0, 0}, 16, DType::float32), w = input({4, 128, 256}, {}, 16, DType::float32);
  const Value y = graph.add(GroupedMatmul{}, {x, w, offsets()});
  EXPECT_THAT([&] { plan_for(y, {.engine = "hopper"}); }, testing::ThrowsMessage<NotSupported>(HasSubstr("float32")));
}

class Views : public TargetTest {
 protected:
  // x broadcast along all axes and along each, with each axis contiguous, misaligned, and scattered at random.
  std::vector<Array> views_of(const Array& x) {
    Dims zeros = x.strides;
    std::vector<Array> views{x.with_strides(x.strides, 1), random.scattered(x), random.scattered(x)};
    for (int axis = 0; axis < x.rank(); ++axis) {
      Dims broadcast = x.strides;
      broadcast[axis] = zeros[axis] = 0;
      views.push_back(x.viewed(x.shape, broadcast));
      views.push_back(x.transposed(axis, x.rank() - 1).to(x.dtype).transposed(axis, x.rank() - 1));
    }
    views.push_back(x.viewed(x.shape, zeros));
    return views;
  }

  Random random{3};
};

// With a residual of zeros, the sum is x itself.
TEST_P(Views, ACopyHasEveryBitOfItsSource) {
  allow_fallback({kNorm});
  for (const DType dtype : {kBf16, DType::float32}) {
    for (const Dims& shape : {Dims{128, 576}, {3, 171, 131}, {2, 9, 3, 70, 24}, {5, 8}, {66001, 1}}) {
      for (const Array& x : views_of(random.normal(dtype, shape))) {
        const Array sum = run(target(), RmsNorm{}, {.x = x, .residual = Array::full(dtype, shape, 0)}).sum;
        EXPECT_TRUE(same_bits(sum, x)) << static_cast<const TensorSpec&>(x);
      }
    }
  }
}

TEST_P(Views, AConvolutionTakesAnyGradientInBothOrders) {
  allow_fallback({kConvolution});
  const Array x = random.normal(kBf16, {2, 264, 136}), weight = random.normal(kBf16, {136, 4});
  for (const Array& ordered : {x, x.transposed(1, 2).to(kBf16).transposed(1, 2)}) {
    for (const Array& d_y : views_of(random.normal(kBf16, x.shape))) {
      expect_matches_reference(target(), CausalConv1dBackward{ConvActivation::silu},
                               {.x = ordered, .weight = weight, .d_y = d_y});
    }
  }
}

TEST_P(Views, AGatheredWeightGradientTakesAnyGradient) {
  const Array x = random.normal(kBf16, {300, 64}), offsets = Array::of(DType::int32, {7, 7, 135, 299});
  const Array rows = Array::generate(DType::int32, {300}, [&](int64_t) { return random.integer(-1, 270); });
  for (const Array& dy : views_of(random.normal(kBf16, {270, 256}))) {
    expect_matches_reference(target(), GroupedMatmulWgrad{}, {.dy = dy, .x = x, .offsets = offsets, .dy_rows = rows});
  }
}

INSTANTIATE_TEST_SUITE_P(, Views, testing::ValuesIn(targets_of({"cuda", "hopper"})), testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
