// The ways in which `hopper` shares out the work. The other tests are too small to reach most of them.
#include <gmock/gmock.h>

#include "delta_rule/passes.h"

namespace verglas::test {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr Flavour kTuned[] = {{kGdn}, {kGdn, DType::float16}, {kKda}, {kGdn2, DType::float16}};

class HopperSchedule : public DeltaRulePass {
 protected:
  // With slow decay, so that an error in a state lasts.
  static Sample lasting(Flavour flavour, const Shape& shape) {
    Sample sample(flavour, shape);
    sample.in.g = sample.in.g.map([](double g) { return g / 50; });
    return sample;
  }

  static std::unique_ptr<Execution> planned(const Sample& sample, const std::string& detail) {
    auto execution = execute(target(), pass(), sample);
    EXPECT_EQ(execution->plan().steps()[0].engine, "hopper");
    EXPECT_THAT(execution->plan().steps()[0].detail, HasSubstr(detail));
    return execution;
  }
};

TEST_P(HopperSchedule, TakesWholeHeadsWhenThereAreMany) {
  for (const Flavour flavour : kTuned) {
    const Sample s = lasting(flavour, {.tokens = 470, .offsets = {0, 3, 3, 400, 465}, .k_heads = 9, .v_heads = 18});
    expect_close(s, planned(s, "128 of V")->run(), expected(s), kUsual);
  }
}

TEST_P(HopperSchedule, HalvesTheBlocksOfAShortLastRound) {
  for (const Flavour flavour : {Flavour{}, {kKda}}) {
    const Sample s = lasting(flavour, {.batch = 3, .tokens = 70, .k_heads = 16, .v_heads = 48, .key_size = 32});
    expect_close(s, planned(s, pass() == Pass::forward ? "halved" : "")->run(), expected(s), kUsual);
  }
}

TEST_P(HopperSchedule, TakesHeadsOf64Keys) {
  for (const Flavour flavour : kTuned) {
    for (const auto& [heads, values] : {std::pair{2, 64}, {36, 128}}) {
      const Sample s =
          lasting(flavour, {.batch = 2, .tokens = 330, .v_heads = heads, .key_size = 64, .value_size = values});
      expect_close(s, planned(s, concat(values, " of V"))->run(), expected(s), kUsual);
    }
  }
}

TEST_P(HopperSchedule, CutsLongSequences) {
  for (const Flavour flavour : kTuned) {
    const Sample s = lasting(flavour, {.batch = 2, .tokens = 2200});
    expect_close(s, planned(s, "cuts")->run(), expected(s), kUsual);
  }
  for (const auto& [keys, values] : {std::pair{64, 64}, {96, 40}, {32, 128}}) {
    const Sample s = lasting({}, {.tokens = 2200, .key_size = keys, .value_size = values});
    expect_close(s, planned(s, "cuts")->run(), expected(s), kUsual);
  }
}

TEST_P(HopperSchedule, DecidesOnCutsAgainInEachReplay) {
  for (const Flavour flavour : {Flavour{}, {kKda}}) {
    const Sample s = lasting(flavour, {.tokens = 3400, .offsets = {0, 0, 0, 0, 0}, .v_heads = 1});
    const auto execution = planned(s, "cuts");
    for (const auto& offsets : {std::vector<double>{0, 7, 2300, 2300, 3333}, {5, 100, 300, 301, 900}}) {
      s.in.cu_seqlens.assign(Array::of(DType::int32, offsets));
      expect_close(s, execution->run(), expected(s), kUsual);
    }
    // The run checks that nothing outside the outputs changes.
    s.in.cu_seqlens.assign(Array::of(DType::int32, {0, 3400, 0, 9000, -1}));
    execution->run();
  }
}

// Where it declines, the other tests run `cuda` instead.
TEST_P(HopperSchedule, IsTheEngineOfOrdinaryCalls) {
  for (const Flavour flavour : kFlavours) {
    if (flavour.dtype != DType::float32 && flavour.variant != kGdp) planned(Sample(flavour, {}), "prepared ahead");
  }
}

INSTANTIATE_TEST_SUITE_P(, HopperSchedule,
                         testing::Combine(testing::Values(Pass::forward, Pass::backward),
                                          testing::ValuesIn(targets_of({"hopper"}))),
                         [](const auto& info) {
                           return std::get<0>(info.param) == Pass::forward ? "forward_hopper" : "backward_hopper";
                         });

// What `hopper` makes of a GDN forward on a made-up GPU: its plan, or its reason.
std::string decision(const TensorSpec& qkv, const DeltaRule& op = {}, int compute_capability = 90) {
  Graph graph;
  const Value x = graph.input("x", qkv);
  const Value gate = graph.input(
      "gate", TensorSpec::contiguous(DType::float32, {qkv.shape[0], qkv.shape[1], qkv.shape[2]}, qkv.device));
  graph.output("o", graph.add(op, {.q = x, .k = x, .v = x, .g = gate, .beta = gate}));
  try {
    return graph.plan({.engine = "hopper", .device = made_up_gpu(compute_capability)}).explain();
  } catch (const NotSupported& refusal) {
    return refusal.what();
  }
}

TensorSpec heads(const Dims& shape, DType dtype = DType::bfloat16) {
  return TensorSpec::contiguous(dtype, shape, Device::cuda());
}

class HopperPlanning : public testing::Test {
 protected:
  void SetUp() override {
    if (!VERGLAS_HAS_CUDA) GTEST_SKIP() << "built without CUDA";
  }
};

TEST_F(HopperPlanning, FillsTheGpuAtAnyHeadCount) {
  EXPECT_THAT(decision(heads({4, 8192, 32, 128})), HasSubstr("128 of V in each block)"));
  EXPECT_THAT(decision(heads({1, 8192, 32, 128})), HasSubstr("prepared ahead, 64 of V in each block)"));
  EXPECT_THAT(decision(heads({2, 8192, 32, 128})), HasSubstr("chunks of 64, 64 of V in each block)"));
  EXPECT_THAT(decision(heads({1, 32768, 8, 128})), HasSubstr("up to 16 cuts"));
  EXPECT_THAT(decision(heads({1, 32768, 8, 128}), {.batch_invariant = true}), Not(HasSubstr("cuts")));
}

// The backward pass's workspace for each token and value head, with all that adds to it.
int64_t backward_workspace(DeltaVariant variant, int64_t batch, int64_t tokens, int64_t k_heads, int64_t v_heads) {
  Graph graph;
  const Value keys = graph.input("keys", heads({batch, tokens, k_heads, 128}));
  const Value values = graph.input("values", heads({batch, tokens, v_heads, 128}));
  const Value scalars = graph.input("scalars", heads({batch, tokens, v_heads}));
  const DeltaRuleBackward op{{.variant = variant, .use_gate_in_kernel = true}};
  const Value g = variant == kGdn ? scalars : values;
  const auto out = graph.add(op, {.q = keys, .k = keys, .v = values, .g = g, .beta = scalars, .d_o = values});
  for (const auto& [name, x] : {std::pair{"d_q", out.d_q}, {"d_k", out.d_k}, {"d_v", out.d_v}, {"d_g", out.d_g}})
    graph.output(name, x);
  return graph.plan({.engine = "hopper", .device = made_up_gpu(90)}).workspace_bytes() / (batch * tokens * v_heads);
}

// Sequences are cut from 2049 tokens on, and cuts weigh most where there are just enough tokens for them.
TEST_F(HopperPlanning, KeepsTheBackwardWorkspaceUnder3500BytesForEachTokenAndHead) {
  for (const DeltaVariant variant : {kGdn, kKda}) {
    for (const int64_t tokens : {64, 128, 257, 2049, 2112, 2561, 4096, 8191, 32768}) {
      for (const auto& [batch, k_heads, v_heads] :
           {std::tuple{1, 1, 1}, {1, 1, 2}, {1, 2, 8}, {3, 1, 2}, {4, 16, 48}}) {
        EXPECT_LE(backward_workspace(variant, batch, tokens, k_heads, v_heads), 3500)
            << batch << " x " << tokens << " tokens, " << k_heads << " and " << v_heads << " heads";
      }
    }
  }
}

TEST_F(HopperPlanning, ReadsSlicesOfAFusedProjectionInPlace) {
  TensorSpec slice = heads({2, 100, 4, 128});
  slice.strides = {100 * 1544, 1544, 128, 1};
  EXPECT_THAT(decision(slice), HasSubstr("gated_delta_net: hopper/"));
}

TEST_F(HopperPlanning, SaysWhyItDeclines) {
  TensorSpec shifted = heads({1, 100, 4, 128}), spread = shifted;
  shifted.alignment = 2;
  spread.strides = {102400, 1024, 256, 2};
  EXPECT_THAT(decision(shifted), HasSubstr("q is aligned to 2 bytes"));
  EXPECT_THAT(decision(spread), HasSubstr("q has strides [102400, 1024, 256, 2]"));
  EXPECT_THAT(decision(heads({1, 100, 4, 128}, DType::float32)), HasSubstr("q is float32"));
  EXPECT_THAT(decision(heads({1, 100, 4, 256})), HasSubstr("K is 256"));
  EXPECT_THAT(decision(heads({1, 100, 4, 128}), {}, 100), HasSubstr("it needs sm_90, and the GPU is sm_100"));
}

}  // namespace
}  // namespace verglas::test
