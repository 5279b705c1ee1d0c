// Values far from 1. The kernels round some operands to float16, whose range must not show in the results.
#include "delta_rule/passes.h"

namespace verglas::test {
namespace {

constexpr Flavour kInFloat16[] = {{kGdn, DType::float16}, {kKda, DType::float16}, {kGdn2, DType::float16}};

void multiply(Array& x, double factor) {
  x = x.map([&](double value) { return value * factor; });
}

TEST_P(DeltaRulePass, OneElementOfAStateBeyondFloat16) {
  for (const Flavour flavour : kInFloat16) {
    for (const int which : {0, 1}) {
      Sample s(flavour, {.tokens = 70});
      s.by_sequence().at(which)->put(7e4, 0, 1, 5, 9);
      expect_right(s);
    }
  }
}

// The small factors keep the outputs and the gradients within float16.
TEST_P(DeltaRulePass, AWholeStateBeyondFloat16) {
  for (const Flavour flavour : kInFloat16) {
    for (const int64_t tokens : {200, 2200}) {
      Sample s(flavour, {.tokens = tokens, .v_heads = 1, .value_size = 40});
      multiply(s.in.g, 0.02);
      multiply(s.in.initial_state, 3e6);
      multiply(s.d_o, 0.1);
      multiply(s.d_final_state, 1e-3);
      s.op.scale = 0.01;
      expect_right(s, kHard);
    }
  }
}

// With beta near 2 and one key, the state swings to several times the values.
TEST_P(DeltaRulePass, AStateThatGrowsBeyondFloat16) {
  Sample s({kGdn, DType::float16}, {.tokens = 200, .v_heads = 1, .key_size = 8, .with_states = false});
  s.correlate_keys(1, 0);
  s.in.beta = s.in.beta.map([](double) { return 1.9; });
  multiply(s.in.g, 0.02);
  multiply(s.in.v, 1.2e4);
  multiply(s.d_o, 0.01);
  s.op.scale = 0.01;
  expect_right(s, kOneKey);
}

TEST_P(DeltaRulePass, AHugeStateThatTheFirstGateErases) {
  for (const Flavour flavour : kInFloat16) {
    Sample s(flavour, {.tokens = 70, .v_heads = 1});
    multiply(s.in.initial_state, 1e15);
    const Array first = token_slice(s.in.g, 0, 1, 70);
    first.assign(Array::full(DType::float32, first.shape, -1000));
    expect_right(s, kSteep);
  }
}

TEST_P(DeltaRulePass, AStateBelowFloat16) {
  const std::string name = pass() == Pass::forward ? "final_state" : "d_initial_state";
  for (const Flavour flavour : kInFloat16) {
    Sample s(flavour, {.tokens = 200, .v_heads = 1});
    multiply(s.in.g, 0.02);
    for (Array* x : {&s.in.v, &s.d_o}) multiply(*x, 0);
    for (Array* x : s.by_sequence()) multiply(*x, 1e-9);
    expect_close(s, {{name, compute(s).at(name)}}, {{name, expected(s).at(name)}}, kUsual);
  }
}

// The outputs have an ordinary size, but beta times a score would be subnormal in float16.
TEST_P(DeltaRulePass, ATinyBetaWithLargeValuesInFloat16) {
  const std::string name = pass() == Pass::forward ? "o" : "d_q";
  for (const DeltaVariant variant : {kGdn, kKda}) {
    Sample s({variant, DType::float16}, {.tokens = 70, .v_heads = 1, .with_states = false});
    s.in.beta = s.in.beta.map([](double) { return 0x1p-14; });
    multiply(s.in.v, 8000);
    expect_close(s, {{name, compute(s).at(name)}}, {{name, expected(s).at(name)}}, kUsual);
  }
}

TEST_P(DeltaRulePass, ValueChannelsOfAnySizeInBfloat16) {
  constexpr std::array kSizes{1e-25, 1e-9, 1e-4, 1.0, 1e4, 1e12};
  const std::string name = pass() == Pass::forward ? "o" : "d_v";
  for (const Flavour flavour : {Flavour{}, {kKda}, {kGdn2}}) {
    Sample s(flavour, {.tokens = 150, .v_heads = 1, .value_size = 48, .with_states = false});
    for (Array* x : {&s.in.v, &s.d_o}) {
      const std::vector<double> values = x->values();
      *x = Array::generate(x->dtype, x->shape, [&](int64_t i) { return values[i] * kSizes.at(i % kSizes.size()); });
    }
    const Array actual = compute(s).at(name), wanted = expected(s).at(name);
    for (int64_t channel = 0; channel < std::ssize(kSizes); ++channel) {
      EXPECT_LE(relative_error(actual.slice(3, channel, channel + 1), wanted.slice(3, channel, channel + 1)),
                kHard.output)
          << s << ", values of about " << kSizes.at(channel);
    }
  }
}

// The backward pass undoes the balancing of keys that are longer than 1.
TEST_P(DeltaRulePass, LongKeysThatAreNotNormalised) {
  for (const Flavour flavour : kFlavours) {
    Sample s(flavour, {.tokens = 150, .v_heads = 1});
    s.op.use_qk_l2norm_in_kernel = false;
    multiply(s.in.b ? s.in.b : s.in.beta, 1.0 / 128);
    expect_right(s);
  }
}

}  // namespace
}  // namespace verglas::test
