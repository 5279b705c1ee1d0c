// The ways in which `hopper` shares out the work. The other tests are too small to reach most of them.
#include <gmock/gmock.h>

#include "delta_rule/passes.h"

namespace verglas::test {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr Flavour kTuned[] = {{kGdn}, {kGdn, DType::float16}, {kKda}, {kGdn2}, {kGdn2, DType::float16}};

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

TEST_P(HopperSchedule, HalvesTheBlocksOfAShortLastWave) {
  for (const Flavour flavour : {Flavour{}, {kKda}}) {
    const Sample s = lasting(flavour, {.batch = 3, .tokens = 70, .k_heads = 16, .v_heads = 48, .key_size = 72});
    expect_close(s, planned(s, "halved")->run(), expected(s), kUsual);
  }
}

TEST_P(HopperSchedule, TakesHeadsOf64Keys) {
  for (const Flavour flavour : kTuned) {
    for (const auto& [heads, values] : {std::pair{2, 64}, {36, 128}}) {
      const Sample s =
          lasting(flavour, {.batch = 2, .tokens = 330, .v_heads = heads, .key_size = 64, .value_size = values});
      expect_close(s, planned(s, concat(flavour.variant == kGdn ? values : 64, " of V"))->run(), expected(s), kUsual);
    }
  }
}

// A backward pass that recomputes runs its two scans side by side instead.
TEST_P(HopperSchedule, PreparesChunksBesideTheScan) {
  const Shape plain{.batch = 2, .tokens = 790}, packed{.tokens = 900, .offsets = {70, 850}, .key_size = 64};
  for (const Flavour flavour : kTuned) {
    const bool overlaps = pass() == Pass::forward && (flavour.variant == kGdn || flavour.dtype == DType::bfloat16);
    for (const Shape& shape : {plain, packed}) {
      const Sample s = lasting(flavour, shape);
      expect_close(s, planned(s, overlaps ? "prepared ahead on" : "prepared ahead,")->run(), expected(s), kUsual);
    }
  }
}

// With mild gates, steep ones, and both in one chunk. The backward pass runs the same scan to recompute.
TEST_P(HopperSchedule, PreparesAVectorGateInTheScan) {
  const Shape plain{.batch = 2, .tokens = 330, .k_heads = 25, .v_heads = 50, .key_size = 72, .value_size = 72};
  Shape packed{.tokens = 700, .offsets = {2, 2, 3, 20, 84, 149, 400, 440, 690}, .k_heads = 34, .v_heads = 34};
  for (const Shape& shape : {plain, packed}) {
    Sample s({kKda}, shape);
    s.use_raw_gates();
    s.op.use_qk_l2norm_in_kernel = shape.offsets.empty();
    if (!shape.offsets.empty()) s.in.k = s.in.k.map([](double k) { return k / 12; });
    const std::vector<double> g = s.in.g.values();
    s.in.g = Array::generate(DType::bfloat16, s.in.g.shape, [&](int64_t i) {
      const int64_t head = i / shape.key_size % shape.v_heads;
      return head % 3 == 0 ? g[i] - 4 : head % 3 == 1 ? g[i] + 5 : s.random.integer(0, 300) == 0 ? 1000 : g[i];
    });
    const char* detail = pass() == Pass::forward ? "chunks of 64, 128 of V" : "prepared ahead";
    expect_close(s, planned(s, detail)->run(), expected(s), kSteep);
  }
}

// With this many heads, an earlier launch prepares the first chunks of each direction.
TEST_P(HopperSchedule, GivesThePrepareKernelAHeadStart) {
  for (const auto& [variant, heads] : {std::pair{kGdn, 44}, {kKda, 32}}) {
    const Sample s = lasting(
        {variant}, {.batch = 2, .tokens = 790, .k_heads = heads, .v_heads = heads, .key_size = 16, .value_size = 16});
    expect_close(s, planned(s, pass() == Pass::forward || variant == kGdn ? "prepared ahead on" : "")->run(),
                 expected(s), kUsual);
  }
}

// Each warpgroup prepares several chunks. The flags that one replay leaves must not let the next scan run ahead.
TEST_P(HopperSchedule, WaitsForItsChunksAgainInEachReplay) {
  for (const Flavour flavour : {Flavour{}, {kKda}}) {
    if (pass() == Pass::backward) continue;
    const Sample s = lasting(flavour, {.tokens = 1100, .k_heads = 16, .v_heads = 32, .key_size = 72, .value_size = 72});
    const auto execution = planned(s, " SMs, 64 of V");
    execution->run();
    s.in.g.assign(s.in.g.map([](double g) { return g * 5; }));
    expect_close(s, execution->run(), expected(s), kUsual);
  }
}

TEST_P(HopperSchedule, SplitsLongSequences) {
  for (const Flavour flavour : kTuned) {
    const Sample s = lasting(flavour, {.batch = 2, .tokens = 2200});
    expect_close(s, planned(s, "split points")->run(), expected(s), kUsual);
  }
  for (const auto& [keys, values] : {std::pair{64, 64}, {96, 40}, {32, 128}}) {
    const Sample s = lasting({}, {.tokens = 2200, .key_size = keys, .value_size = values});
    expect_close(s, planned(s, "split points")->run(), expected(s), kUsual);
  }
}

TEST_P(HopperSchedule, DecidesOnSplitsAgainInEachReplay) {
  for (const Flavour flavour : {Flavour{}, {kKda}}) {
    const Sample s = lasting(flavour, {.tokens = 3400, .offsets = {0, 0, 0, 0, 0}, .v_heads = 1});
    const auto execution = planned(s, "split points");
    for (const auto& offsets : {std::vector<double>{0, 7, 2300, 2300, 3333}, {5, 100, 300, 301, 900}}) {
      s.in.cu_seqlens.assign(Array::of(DType::int32, offsets));
      expect_close(s, execution->run(), expected(s), kUsual);
    }
    // The run checks that nothing outside the outputs changes.
    s.in.cu_seqlens.assign(Array::of(DType::int32, {0, 3400, 0, 9000, -1}));
    EXPECT_THROW(execution->run(), InvalidArgument);
  }
}

// Heads that forget their state within a split, beside heads that keep it. A large first state takes longer to forget.
TEST_P(HopperSchedule, LooksBackOnlyAsFarAsItMust) {
  for (const Flavour flavour : {Flavour{}, {kGdn, DType::float16}, {kKda}}) {
    Sample s(flavour, {.tokens = 2200, .v_heads = 4, .key_size = 32, .value_size = 32});
    const std::vector<double> g = s.in.g.values();
    const int64_t channels = s.in.g.elements() / 2200 / 4;
    // In the last head only the first channel is slow, and only after some tokens.
    s.in.g = Array::generate(DType::float32, s.in.g.shape, [&](int64_t i) {
      const int64_t head = i / channels % 4;
      const bool is_slow = head == 0 || (head == 3 && i % channels == 0 && i / channels / 4 > 900);
      return g[i] * (is_slow ? 0.01 : head == 1 ? 1.5 : 8);
    });
    expect_close(s, planned(s, "split points")->run(), expected(s), kUsual);
  }
}

// Each update swaps two pairs of channels of the state, and each gate clears the empty pair. So every channel decays to
// nothing in every chunk, but the state lasts.
TEST_P(HopperSchedule, KeepsAStateThatDodgesTheGatesAcrossSplitPoints) {
  Sample s({kKda}, {.tokens = 2200, .k_heads = 1, .v_heads = 1, .key_size = 32, .value_size = 32});
  s.op.use_qk_l2norm_in_kernel = false;
  const auto by_place = [&](const Array& x, auto value) {
    return Array::generate(x.dtype, x.shape, [&](int64_t i) { return value(i / 32, i % 32); });
  };
  s.in.k = by_place(s.in.k, [](int64_t, int64_t channel) { return channel < 2 ? 0.5 : channel < 4 ? -0.5 : 0.; });
  s.in.g = by_place(s.in.g, [](int64_t token, int64_t channel) { return channel / 2 == token % 2 ? 0. : -INFINITY; });
  s.in.beta = s.in.beta.map([](double) { return 2.; });
  s.in.v = s.in.v.map([](double) { return 0.; });
  const char* name = pass() == Pass::forward ? "o" : "d_q";
  EXPECT_LE(relative_error(planned(s, "split points")->run().at(name), expected(s).at(name)), kHard.gradient);
}

// What is skipped must be negligible beside the later state, however large the first one is.
TEST_P(HopperSchedule, KeepsAHugeFirstStateAcrossSplitPoints) {
  Sample s({}, {.tokens = 2200, .v_heads = 1, .key_size = 32, .value_size = 32});
  s.in.g = s.in.g.map([](double) { return -0.06; });
  s.in.beta = s.in.beta.map([](double beta) { return beta / 100; });
  const bool forward = pass() == Pass::forward;
  Array& first = forward ? s.in.initial_state : s.d_final_state;
  first = first.map([](double x) { return x * 1e15; });
  // These tokens follow the scan's first split point.
  const auto after_it = [&](const Arrays& x) {
    return forward ? x.at("o").slice(1, 448, 512) : x.at("d_v").slice(1, 1728, 1792);
  };
  EXPECT_LE(relative_error(after_it(planned(s, "split points")->run()), after_it(expected(s))), kHard.output);
}

TEST_P(HopperSchedule, TakesSeveralShortSequencesInABlock) {
  Shape packed{.tokens = 900, .offsets = {3}, .k_heads = 8, .v_heads = 16, .key_size = 72, .value_size = 72};
  Shape plain = packed;
  plain.batch = 51, plain.tokens = 17, plain.offsets = {};
  for (int n = 0; n < 61; ++n) packed.offsets.push_back(packed.offsets.back() + (n == 30 ? 150 : n % 6 * 4));
  for (const Flavour flavour : {Flavour{}, {kGdn, DType::float16}, {kKda}}) {
    for (const Shape& shape : {packed, plain}) {
      Sample s(flavour, shape);
      s.use_raw_gates();
      expect_close(s, planned(s, "of 2 sequences")->run(), expected(s), kUsual);
    }
  }
}

TEST_P(HopperSchedule, TakesWideHeads) {
  for (const Flavour flavour : {Flavour{}, {kGdn, DType::float16}, {kGdp}}) {
    for (const auto& [keys, values] : {std::pair{256, 256}, {136, 72}, {96, 192}}) {
      const Sample s =
          lasting(flavour, {.tokens = 200, .offsets = {0, 130, 200}, .key_size = keys, .value_size = values});
      expect_close(s, planned(s, "")->run(), expected(s), kUsual);
    }
  }
}

// Where it declines, the other tests run `cuda` instead.
TEST_P(HopperSchedule, IsTheEngineOfOrdinaryCalls) {
  for (const Flavour flavour : kFlavours) {
    if (flavour.dtype != DType::float32) planned(Sample(flavour, {}), "prepared ahead");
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
  EXPECT_THAT(decision(heads({1, 32768, 32, 128})), HasSubstr("up to 4 split points"));
  EXPECT_THAT(decision(heads({1, 8192, 32, 128})), HasSubstr("prepared ahead on 68 SMs, 64 of V in each block)"));
  EXPECT_THAT(decision(heads({1, 8192, 48, 128})), HasSubstr("prepared ahead on 36 SMs, 64 of V in each block)"));
  EXPECT_THAT(decision(heads({1, 2048, 32, 128})), Not(HasSubstr("split points")));
  EXPECT_THAT(decision(heads({1, 512, 32, 128})), HasSubstr("prepared ahead, 64 of V in each block)"));
  EXPECT_THAT(decision(heads({256, 32, 32, 128})), HasSubstr("128 of V of 16 sequences in each block)"));
  EXPECT_THAT(decision(heads({2, 8192, 32, 128})), HasSubstr("chunks of 64, 64 of V in each block)"));
  EXPECT_THAT(decision(heads({1, 32768, 8, 128})), HasSubstr("up to 16 split points"));
  EXPECT_THAT(decision(heads({1, 32768, 8, 128}), {.batch_invariant = true}), Not(HasSubstr("split points")));
}

TEST_F(HopperPlanning, ReadsSlicesOfAFusedProjectionInPlace) {
  TensorSpec slice = heads({2, 100, 4, 128});
  slice.strides = {100 * 1544, 1544, 128, 1};
  EXPECT_THAT(decision(slice), HasSubstr("gated_delta_net: hopper/"));
}

TEST_F(HopperPlanning, CopiesWhatTmaCannotRead) {
  TensorSpec shifted = heads({1, 100, 4, 128}), spread = shifted;
  shifted.alignment = 2;
  spread.strides = {102400, 1024, 256, 2};
  for (const TensorSpec& x : {shifted, spread}) EXPECT_THAT(decision(x), HasSubstr("on a dense copy of q, k, v"));
}

TEST_F(HopperPlanning, SaysWhyItDeclines) {
  EXPECT_THAT(decision(heads({1, 100, 4, 128}, DType::float32)), HasSubstr("q is float32"));
  EXPECT_THAT(decision(heads({1, 100, 4, 12})), HasSubstr("TMA needs"));
  EXPECT_THAT(decision(heads({1, 100, 4, 128}), {}, 100), HasSubstr("it needs sm_90, and the GPU is sm_100"));
}

}  // namespace
}  // namespace verglas::test
