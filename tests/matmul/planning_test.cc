// Plans for GPUs that need not be here.
#include <gmock/gmock.h>

#include <utility>

#include "matmul/chains.h"
#include "verglas/ops/moe.h"

namespace verglas::test {
namespace {

using testing::HasSubstr;

class Planning : public testing::Test {
 protected:
  void SetUp() override {
    if (!VERGLAS_HAS_CUDA) GTEST_SKIP() << "this build has no GPU kernels";
  }

  void input(const std::string& name, DType dtype, const Dims& shape) {
    values_[name] = graph_.input(name, TensorSpec::contiguous(dtype, shape, Device::cuda()));
  }

  Plan plan(const Builder& build, int capability = 90, DType dtype = kBf16) {
    input("x", dtype, {4096, 2048});
    input("w", dtype, {16, 1024, 2048});
    input("offsets", DType::int32, {16});
    for (const auto& [name, value] : build(graph_, values_)) {
      if (value) graph_.output(name, value);
    }
    values_.clear();
    return std::exchange(graph_, Graph()).plan({.device = made_up_gpu(capability)});
  }

 private:
  Graph graph_;
  Values values_;
};

TEST_F(Planning, EachChainIsOneKernelOnAnH100) {
  for (const bool keep : {false, true}) {
    for (const ChainOptions& options :
         {ChainOptions{.format = Format::mxfp8},
          {.glu = Glu{}},
          {.glu = Glu{}, .format = Format::fp8_block},
          {.glu = Glu{}, .hadamard = 16, .format = Format::nvfp4_e5m3, .keeps_intermediates = keep}}) {
      if (options.hadamard != 0) input("norm", kF32, {1});
      const Plan fused = plan(chain_of(options));
      ASSERT_EQ(fused.steps().size(), 1) << fused.explain();
      EXPECT_EQ(fused.steps()[0].engine, "hopper");
      EXPECT_LT(fused.workspace_bytes(), 4096);
    }
  }
  input("c", kBf16, {4096, 2048});
  EXPECT_THAT(plan(backward_chain({})).explain(), HasSubstr("1. grouped_matmul -> glu_backward: hopper"));
}

TEST_F(Planning, AChainWithoutItsNormTakesASecondPassAndSaysSo) {
  const Plan split = plan(chain_of({.glu = Glu{}, .hadamard = 16, .format = Format::nvfp4}));
  EXPECT_EQ(split.steps().size(), 2);
  EXPECT_THAT(split.explain(), HasSubstr("1. grouped_matmul -> glu -> hadamard: hopper"));
  EXPECT_THAT(split.explain(), HasSubstr("quantize has no norm"));
}

TEST_F(Planning, AStageOnPartOfAResultIsNotFused) {
  const auto build = [](Graph& graph, Values& in) {
    const Value c = graph.add(GroupedMatmul{}, {.x = in["x"], .w = in["w"], .offsets = in["offsets"]});
    return Values{{"y", graph.add(Glu{}, graph.view(c, {4096, 512}, {1024, 1}))}};
  };
  const Plan split = plan(build);
  EXPECT_EQ(split.steps().size(), 2);
  EXPECT_THAT(split.explain(), HasSubstr("glu's c is not the whole result of grouped_matmul"));
}

TEST_F(Planning, WhatHopperDeclinesRunsOnCuda) {
  const Plan floats = plan(chain_of({.glu = Glu{}}), 90, kF32);
  EXPECT_EQ(floats.steps()[0].engine, "cuda");
  EXPECT_THAT(floats.explain(), HasSubstr("no float32 operands"));
}

TEST_F(Planning, HopperTakesFp8WeightsInBlocksOfWholeKTiles) {
  const auto dense_with = [&](const Dims& w_scales) {
    input("a", DType::uint8, {333, 1168});
    input("a_scales", kF32, {333, 10});
    input("b", DType::uint8, {264, 1168});
    input("b_scales", kF32, w_scales);
    return plan([](Graph& graph, Values& in) {
      return Values{
          {"y", graph.add(Matmul{Format::fp8_block, Format::fp8_block, kF32},
                          {.x = in["a"], .w = in["b"], .x_scales = in["a_scales"], .w_scales = in["b_scales"]})}};
    });
  };
  EXPECT_EQ(dense_with({3, 10}).steps()[0].engine, "hopper");
  EXPECT_EQ(dense_with({264, 10}).steps()[0].engine, "hopper");
  const Plan shorter = dense_with({264, 19});
  EXPECT_EQ(shorter.steps()[0].engine, "cuda");
  EXPECT_THAT(shorter.explain(), HasSubstr("blocks that are 128 long"));
}

// `hopper` takes both ops but cannot fuse them at this width. `cuda` can, in TF32, which is several times slower.
TEST_F(Planning, TwoKernelsOfHopperComeBeforeOneOfCuda) {
  input("a", DType::uint8, {256, 1280});
  input("b", DType::uint8, {2880, 1280});
  input("a_scales", kF32, {256, 10});
  input("b_scales", kF32, {23, 10});
  const Plan unfused = plan([](Graph& graph, Values& in) {
    const Value c = graph.add(Matmul{Format::fp8_block, Format::fp8_block, kBf16},
                              {.x = in["a"], .w = in["b"], .x_scales = in["a_scales"], .w_scales = in["b_scales"]});
    return Values{{"y", graph.add(Glu{}, c)}};
  });
  EXPECT_EQ(unfused.choice(), "hopper/matmul, hopper/glu") << unfused.explain();
}

// The layer over the fixture's x and w, with its experts quantised in the same graph.
Builder layer_in(Format format, int64_t tokens) {
  return [=](Graph& graph, Values& in) {
    const auto input = [&](std::string_view name, DType dtype, const Dims& shape) {
      return graph.input(name, TensorSpec::contiguous(dtype, shape, Device::cuda()));
    };
    const auto up = graph.add(Quantize{format}, {in["w"]}),
               down = graph.add(Quantize{format}, {input("down", kBf16, {16, 2048, 512})});
    const auto out = graph.add(Moe{.gate_up_format = format, .down_format = format},
                               {.x = graph.view(in["x"], {tokens, 2048}, {2048, 1}),
                                .topk_indices = input("indices", DType::int32, {tokens, 2}),
                                .topk_weights = input("weights", kF32, {tokens, 2}),
                                .gate_up = up.data,
                                .down = down.data,
                                .gate_up_scales = up.scales,
                                .down_scales = down.scales});
    return Values{{"y", out.y}};
  };
}

TEST_F(Planning, TheFp8LayerRequantisesInItsFirstGemm) {
  EXPECT_THAT(plan(layer_in(Format::fp8_block, 4096)).explain(),
              testing::ContainsRegex("grouped_matmul -> glu -> quantize: hopper[^\n]*FP8 operands"));
}

TEST_F(Planning, TheLayerHasAPathForFewRows) {
  for (const Format format : {Format::mxfp4, Format::int4, Format::fp8_block})
    EXPECT_THAT(plan(layer_in(format, 16)).explain(), HasSubstr("two launches for few tokens"));
  EXPECT_THAT(plan(layer_in(Format::mxfp4, 256)).explain(), HasSubstr("expanded in registers, few rows"));
  EXPECT_THAT(plan(layer_in(Format::mxfp4, 4096)).explain(), HasSubstr("expanded in registers;"));
}

// In bfloat16 both operands would be rounded, however precise the result is meant to be.
TEST_F(Planning, QuantisedActivationsBesideInt4GoToCuda) {
  input("a", kBf16, {256, 1280});
  input("b", kBf16, {512, 1280});
  const Plan exact = plan([](Graph& graph, Values& in) {
    const auto a = graph.add(Quantize{Format::int4}, {in["a"]}), b = graph.add(Quantize{Format::int4}, {in["b"]});
    const Matmul op{Format::int4, Format::int4, kF32};
    return Values{{"y", graph.add(op, {.x = a.data, .w = b.data, .x_scales = a.scales, .w_scales = b.scales})}};
  });
  EXPECT_THAT(exact.explain(), HasSubstr("int4 is not exact in bfloat16"));
  EXPECT_EQ(exact.steps().back().engine, "cuda");
}

class BlackwellPlanning : public testing::Test {
 protected:
  void SetUp() override {
    const Engine& engine = *std::ranges::find(builtin_engines(), "blackwell", &Engine::name);
    if (engine.kernels.empty()) GTEST_SKIP() << engine.unavailable(made_up_gpu(100));
  }

  static TensorSpec spec(DType dtype, const Dims& shape) {
    return TensorSpec::contiguous(dtype, shape, Device::cuda());
  }

  Plan plan(int capability, const std::string& engine = "blackwell, cuda") const {
    Graph graph;
    const auto input = [&](std::string_view name, const TensorSpec& x) { return x ? graph.input(name, x) : Value{}; };
    const Value c = graph.add(op_, {.x = input("x", x_),
                                    .w = input("w", w_),
                                    .offsets = input("offsets", spec(DType::int32, {16})),
                                    .x_scales = input("x_scales", x_scales_),
                                    .w_scales = input("w_scales", w_scales_),
                                    .x_rows = input("x_rows", x_rows_)});
    graph.output("y", graph.add(Glu{}, c));
    return graph.plan({.engine = engine, .device = made_up_gpu(capability)});
  }

  void expect_declined(const std::string& reason, int capability = 100) const {
    const Step step = plan(capability).steps()[0];
    EXPECT_EQ(step.engine, "cuda");
    EXPECT_THAT(step.declined, testing::Contains(HasSubstr(reason)));
  }

  GroupedMatmul op_{Format::nvfp4, Format::nvfp4};
  TensorSpec x_ = spec(DType::uint8, {4096, 1024}), x_scales_ = spec(DType::uint8, {4096, 128}), x_rows_{};
  TensorSpec w_ = spec(DType::uint8, {16, 1024, 1024}), w_scales_ = spec(DType::uint8, {16, 1024, 128});
};

TEST_F(BlackwellPlanning, ItRunsOnItsFamilyAndOnlyWhenNamed) {
  for (const int capability : {100, 103, 107}) {
    EXPECT_EQ(plan(capability).choice(), "blackwell/grouped_matmul, cuda/glu");
    EXPECT_EQ(plan(capability, "").choice(), "cuda/grouped_matmul+glu");
  }
  for (const int capability : {90, 110, 120}) expect_declined("it needs sm_100, sm_103 or sm_107", capability);
}

TEST_F(BlackwellPlanning, ItReadsSwizzledScalesOfWeightsInPlace) {
  const int64_t with_copy = plan(100).workspace_bytes(), copy = w_scales_.elements();
  w_scales_ = spec(DType::uint8, {16, 8, 32, 512});
  EXPECT_EQ(plan(100).workspace_bytes(), with_copy - copy);
  w_scales_.alignment = 4;
  EXPECT_EQ(plan(100).workspace_bytes(), with_copy);
}

TEST_F(BlackwellPlanning, ItLeavesTheRestToCuda) {
  // Each change stays, so they come in the reverse order of the checks.
  w_.strides[1] = 0;
  expect_declined("rows of w that ascend");
  x_.alignment = 8;
  expect_declined("rows of x that are contiguous, aligned to 16 bytes");
  op_.out_dtype = kF32;
  expect_declined("it needs a bfloat16 result");
  x_rows_ = spec(DType::int32, {100});
  expect_declined("it does not gather rows");
  op_.w_format = Format::nvfp4_e5m3;
  expect_declined("x is in nvfp4 and w in nvfp4_e5m3");
  op_ = {Format::none, Format::nvfp4}, x_ = spec(kBf16, {4096, 2048}), x_scales_ = {};
  expect_declined("x is in none and w in nvfp4");
}

TEST_F(Planning, EveryOtherGpuGetsTheCudaEngineOrAReason) {
  for (const int capability : {75, 80, 89, 100, 107, 120, 150}) {
    input("norm", kF32, {1});
    const Builder build = chain_of({.glu = Glu{}, .hadamard = 16, .format = Format::nvfp4});
    const Engine& cuda = *std::ranges::find(builtin_engines(), "cuda", &Engine::name);
    if (const std::string reason = cuda.unavailable(made_up_gpu(capability)); !reason.empty()) {
      EXPECT_LT(capability, 90);
      EXPECT_THAT([&] { plan(build, capability); }, testing::ThrowsMessage<NotSupported>(HasSubstr(reason)));
    } else {
      EXPECT_THAT(plan(build, capability).explain(),
                  HasSubstr("1. grouped_matmul -> glu -> hadamard -> quantize: cuda"));
    }
  }
}

}  // namespace
}  // namespace verglas::test
