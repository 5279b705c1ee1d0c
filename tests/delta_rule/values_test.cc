// Every option, size and kind of key and gate, against `reference`.
#include "delta_rule/passes.h"

namespace verglas::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

TEST_P(DeltaRulePass, UsualInputs) {
  for (const Flavour flavour : kFlavours) {
    expect_right(Sample(flavour, {.batch = 2, .tokens = 70}));
    expect_right(Sample(flavour, {.tokens = 150, .k_heads = 2, .with_states = false}));
  }
}

TEST_P(DeltaRulePass, ScaleAndKeysThatAreNotNormalised) {
  for (const Flavour flavour : kFlavours) {
    Sample s(flavour, {.v_heads = 1});
    s.op.use_qk_l2norm_in_kernel = false;
    s.op.scale = -0.3;
    s.in.k = s.in.k.map([](double x) { return x / 12; });
    expect_right(s);
  }
}

// Neither the norms nor a scaled loss may push a product out of float16's range.
TEST_P(DeltaRulePass, TinyAndHugeKeys) {
  for (const Flavour flavour : {Flavour{}, {kGdn, DType::float16}, {kGdn2, DType::float16}}) {
    // With a gradient of 0.01, that of a huge key is a few of float16's smallest steps. GDN-2's products are in
    // bfloat16, and their usual error would flip too many of those steps to compare.
    const double small = flavour.variant == kGdn ? 0.01 : 0.1;
    for (const auto& factors : {std::array{0.01, 0.01, 1024.0}, {1e-4, 1e-4, 1}, {1, 100, small}, {100, 1, small}}) {
      Sample s(flavour, {.tokens = 70, .v_heads = 1, .with_states = false});
      const std::array scaled{&s.in.q, &s.in.k, &s.d_o};
      for (size_t i = 0; i < scaled.size(); ++i)
        *scaled.at(i) = scaled.at(i)->map([&](double x) { return x * factors.at(i); });
      expect_right(s);
    }
  }
}

TEST_P(DeltaRulePass, StateLayoutsAndDtypes) {
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    for (const Shape& shape : {Shape{.batch = 2, .tokens = 40}, Shape{.key_size = 24, .value_size = 40}}) {
      Sample s({}, shape);
      for (Array* x : s.by_sequence()) *x = x->to(dtype);
      expect_right(s);
      s.op.state_v_first = true;
      for (Array* x : s.by_sequence()) *x = x->transposed(2, 3).to(dtype);
      expect_right(s);
    }
  }
}

TEST_P(DeltaRulePass, GateActivations) {
  for (const Flavour flavour : kFlavours) {
    Sample s(flavour, {.offsets = {0, 37, 100}});
    s.use_raw_gates();
    expect_right(s);
    s.op.lower_bound = -5;
    s.op.allow_neg_eigval = true;
    expect_right(s, kHard);
  }
}

// Without the sigmoid, beta is any number, and its gradient does not shrink with it. GDN-2 has b in its place.
TEST_P(DeltaRulePass, BetaThatIsZeroTinyOrNegative) {
  const std::array unusual{0.0, 1e-30, 1e-6, -1e-6, -0.25};
  for (const Flavour flavour : kFlavours) {
    Sample s(flavour, {.tokens = 70, .v_heads = 1});
    Array& beta = s.in.b ? s.in.b : s.in.beta;
    beta = beta.map([&](double x) { return s.random.integer(0, 1) == 0 ? unusual.at(s.random.integer(0, 4)) : x; });
    expect_right(s);
    if (pass() == Pass::forward) continue;

    // Each value alone, so that no other token hides its error. Other gradients then fall below float16's range.
    const std::string name = s.in.b ? "d_b" : "d_beta";
    for (const double value : unusual) {
      SCOPED_TRACE(value);
      beta = beta.map([&](double) { return value; });
      expect_close(s, {{name, compute(s).at(name)}}, {{name, expected(s).at(name)}}, kUsual);
    }
  }
}

TEST_P(DeltaRulePass, EachFormOfTheGateParameters) {
  Sample s({kKda, DType::float32}, {.tokens = 40, .k_heads = 3, .v_heads = 3, .key_size = 20, .value_size = 9});
  s.use_raw_gates();
  s.in.dt_bias = s.in.dt_bias.viewed({60}, {1});
  expect_right(s);
  s.in.dt_bias = s.in.dt_bias.slice(0, 0, 3).to(DType::bfloat16);
  s.in.A_log = {};
  expect_right(s);
  s.in.dt_bias = {};
  expect_right(s);
}

TEST_P(DeltaRulePass, HeadsOfQThatShareAState) {
  allow_fallback({"q has more heads than k"});
  for (const Flavour flavour : kFlavours) {
    expect_right(
        Sample(flavour, {.tokens = 45, .k_heads = 2, .v_heads = 4, .q_heads = 12, .key_size = 32, .value_size = 24}));
  }
  expect_right(Sample({}, {.q_heads = 2}));
  expect_right(Sample({}, {.q_heads = 4}));
}

TEST_P(DeltaRulePass, OddLengths) {
  allow_fallback({kDecodeCall});
  for (const int64_t tokens : {1, 15, 16, 17, 31, 33, 63, 64, 65, 129}) {
    for (const Flavour flavour : {Flavour{}, {kGdn, DType::float16}, {kKda, DType::float32}}) {
      expect_right(Sample(flavour, {.tokens = tokens, .v_heads = 1}), kHard);
    }
  }
  expect_right(Sample({}, {.tokens = 4099, .v_heads = 1}));
}

// The GPU engines split these.
TEST_P(DeltaRulePass, LongSequencesWithFewHeads) {
  allow_fallback({kOddHeadSize, "it takes multiples of 8"});
  for (const Flavour flavour : {Flavour{}, {kKda, DType::float32}, {kGdp, DType::float16}}) {
    for (Shape shape : {Shape{.batch = 2}, Shape{.offsets = {3, 3, 6100, 6500}}}) {
      shape.tokens = shape.batch == 2 ? 2200 : 6600, shape.v_heads = 1, shape.key_size = 24, shape.value_size = 38;
      Sample s(flavour, shape);
      s.in.g = s.in.g.map([](double g) { return g / 50; });
      expect_right(s);
    }
  }
}

TEST_P(DeltaRulePass, ASlowDecayCrossesEverySplitPoint) {
  Sample s({}, {.tokens = 32768, .v_heads = 1, .key_size = 8, .value_size = 8});
  s.in.g = Array::full(DType::float32, s.in.g.shape, -4e-7);
  s.in.beta = s.in.beta.map([](double) { return 0; });
  s.d_o = s.d_o.map([](double) { return 0; });
  const bool forward = pass() == Pass::forward;
  const Array wanted =
      (forward ? s.in.initial_state : s.d_final_state).map([](double x) { return x * std::exp(-4e-7 * 32768); });
  EXPECT_LE(relative_error(compute(s).at(forward ? "final_state" : "d_initial_state"), wanted), 2e-4);
}

TEST_P(DeltaRulePass, OddHeadSizes) {
  allow_fallback({kOddHeadSize, "with a vector gate it takes at most 128", "it takes multiples of 8"});
  for (const auto& [keys, values] :
       {std::pair(1, 1), {32, 60}, {60, 100}, {64, 64}, {100, 32}, {7, 256}, {192, 3}, {256, 256}}) {
    for (const Flavour flavour : {Flavour{}, {kKda, DType::float32}, {kGdn2}}) {
      Sample s(flavour, {.tokens = 40, .key_size = keys, .value_size = values});
      if (keys == 1) {
        // A normalised scalar is a sign, which has no gradient to compare.
        s.op.use_qk_l2norm_in_kernel = false;
        s.in.k = s.in.k.map([](double x) { return std::tanh(x); });
      }
      expect_right(s, keys * values == 1 ? kHard : kUsual);
    }
  }
}

// The offsets leave tokens in no sequence at both ends.
TEST_P(DeltaRulePass, TheWidestValues) {
  allow_fallback({kOddHeadSize, "with a vector gate it takes at most 128", "it takes multiples of 8"});
  for (const auto& [keys, values] : {std::pair(256, 512), {128, 512}, {24, 301}}) {
    for (const Flavour flavour : {Flavour{}, {kKda, DType::float32}, {kKda}, {kGdn2, DType::float16}, {kGdp}})
      expect_right(Sample(flavour, {.tokens = 76, .offsets = {2, 7, 73}, .key_size = keys, .value_size = values}));
  }
}

// Few heads and many tokens: the GPU engines split the sequence.
TEST_P(DeltaRulePass, TheWidestValuesOfALongSequence) {
  expect_right(Sample({}, {.tokens = 2200, .v_heads = 1, .key_size = 16, .value_size = 512}));
}

TEST_P(DeltaRulePass, CorrelatedKeys) {
  for (const Flavour flavour : kFlavours) {
    // How the keys happen to round changes the error of a scalar gate's gradient severalfold, so it has two sets.
    const int64_t heads = flavour.variant == kGdn && flavour.dtype == DType::bfloat16 ? 2 : 1;
    const bool longest = (flavour.variant == kGdn || flavour.variant == kKda) && flavour.dtype != DType::float32;
    Sample s(flavour, {.tokens = longest ? 8192 : 300, .k_heads = heads, .v_heads = heads});
    s.correlate_keys(1, 0.01);
    s.in.g = Array::full(DType::float32, s.in.g.shape, -0.02);
    for (Array* x : {&s.in.beta, &s.in.b, &s.in.w}) *x = x->map([](double) { return 1; });
    expect_right(s, kOneKey);
  }
}

TEST_P(DeltaRulePass, NoDecay) {
  for (const Flavour flavour : kFlavours) {
    Sample s(flavour, {.tokens = 300, .v_heads = 1});
    s.in.g = Array::full(DType::float32, s.in.g.shape, 0);
    expect_right(s, kHard);
  }
}

TEST_P(DeltaRulePass, SteepGates) {
  for (const Flavour flavour : kFlavours) {
    for (const double g : {-6.0, -20.0, -1000.0, -kInfinity}) {
      Sample s(flavour, {.tokens = 70, .v_heads = 1});
      s.in.g = Array::full(DType::float32, s.in.g.shape, g);
      expect_right(s, kSteep);
    }
  }
}

TEST_P(DeltaRulePass, SteepGatesMixedWithFlatOnes) {
  const std::array steep{-6.0, -20.0, -1000.0, -1e30, -kInfinity};
  for (const Flavour flavour : kFlavours) {
    for (const int64_t one_in : {2, 40}) {
      Sample s(flavour, {.tokens = 140});
      s.in.g = s.in.g.map([&](double g) {
        if (s.random.integer(1, one_in) == 1) return steep.at(s.random.integer(0, 4));
        return one_in == 2 ? 0 : g;
      });
      expect_right(s, kSteep);
    }
  }
}

// `hopper` changes its method for a vector gate where 16 tokens decay by more than 2^-120, or in fp16 2^-14.
TEST_P(DeltaRulePass, GatesBetweenMildAndSteep) {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    for (const double g : {-0.3, -0.6, -0.65, -1.5, -5.0, -5.2, -5.3}) {
      Sample s({kKda, dtype}, {.tokens = 70, .v_heads = 1});
      s.in.g = Array::full(DType::float32, s.in.g.shape, g);
      expect_right(s, g < -2 ? kSteep : kUsual);
    }
  }
}

// The gate takes up most of bfloat16's range within 16 tokens, and the queries much of the rest.
TEST_P(DeltaRulePass, TinyAndHugeQueriesUnderASteepGate) {
  for (const double size : {1e-15, 1e-7, 1e-5, 1e17}) {
    Sample s({kKda}, {.tokens = 70, .v_heads = 1});
    s.op.use_qk_l2norm_in_kernel = false;
    s.in.q = s.in.q.map([&](double q) { return q * size; });
    s.in.k = s.in.k.map([](double k) { return k / 12; });
    s.in.g = Array::full(DType::float32, s.in.g.shape, -5);
    expect_right(s, kSteep);
  }
}

TEST_P(DeltaRulePass, HugeGateLogits) {
  const std::array huge{30.0, 1000.0, kInfinity, -1000.0, -kInfinity};
  for (const Flavour flavour : kFlavours) {
    Sample s(flavour, {.tokens = 70});
    s.use_raw_gates();
    for (Array* x : {&s.in.g, &s.in.beta, &s.in.b, &s.in.w}) {
      *x = x->map([&](double logit) { return s.random.integer(0, 9) == 0 ? huge.at(s.random.integer(0, 4)) : logit; });
    }
    expect_right(s, kSteep);
    s.op.lower_bound = -5;
    expect_right(s, kSteep);
  }
}

TEST_P(DeltaRulePass, SeededShapesOptionsAndStrides) {
  allow_fallback({kDecodeCall});
  Random random(7);
  for (int seed = 0; seed < 40; ++seed) {
    Shape shape{.batch = random.integer(1, 2), .tokens = random.integer(20, 90), .k_heads = random.integer(1, 2)};
    shape.v_heads = shape.k_heads * random.integer(1, 3);
    if (random.integer(0, 3) == 0) shape.q_heads = shape.v_heads * random.integer(1, 2);
    shape.key_size = random.integer(4, 70);
    shape.value_size = random.integer(1, 70);
    shape.num_householder = random.integer(1, 3);
    for (int64_t end = random.integer(0, 5); shape.batch == 1 && end <= shape.tokens;
         end += random.integer(0, 15 + seed)) {
      shape.offsets.push_back(static_cast<double>(end));
    }
    Sample s({static_cast<DeltaVariant>(seed % 4), DType::float32}, shape, seed);
    if (random.integer(0, 1) == 0) s.use_raw_gates();
    for (Array* x : s.all()) *x = random.scattered(*x);
    const Arrays& wanted = expected(s);
    Arrays into;
    for (const auto& [name, x] : wanted) into[name] = random.scattered(Array::empty(x.dtype, x.shape));
    expect_close(s, compute(s, into), wanted, kUsual);
  }
}

}  // namespace
}  // namespace verglas::test
