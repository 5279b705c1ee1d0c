// Runs of equal tokens are ordinary text. With a slow decay, rounding errors then repeat and can add up.
#include "delta_rule/passes.h"

namespace verglas::test {
namespace {

constexpr int64_t kTokens = 1024;

// Each token takes the row of the first token of its run.
void repeat(Array& x, int64_t run) {
  const std::vector<double> values = x.values();
  const int64_t row = std::ssize(values) / kTokens;
  x = Array::generate(x.dtype, x.shape, [&](int64_t i) { return values[i / row / run * run * row + i % row]; });
}

Sample slowly_decaying(Flavour flavour, double beta) {
  Sample s(flavour, {.tokens = kTokens, .k_heads = 4, .v_heads = 4, .value_size = 32, .with_states = false});
  s.in.g = s.in.g.map([](double g) { return g / 50; });
  if (s.in.beta) s.in.beta = Array::full(DType::float32, s.in.beta.shape, beta);
  s.in.b = s.in.b.map([&](double) { return beta; });
  return s;
}

Sample one_key(Flavour flavour, double beta) {
  Sample s = slowly_decaying(flavour, beta);
  repeat(s.in.k, kTokens);
  return s;
}

Sample equal_tokens(Flavour flavour, int64_t run) {
  Sample s = slowly_decaying(flavour, 1.9);
  for (Array* x : {&s.in.q, &s.in.k, &s.in.v, &s.in.g}) repeat(*x, run);
  if (s.in.w) repeat(s.in.w, run);
  return s;
}

// Each bound on the output is at most FLA's error.
TEST_P(DeltaRulePass, RepeatedKeyThroughout) {
  // With beta 1 each token erases all that came before, so the gradient of g is zero and has no relative error.
  const Sample erasing = one_key({}, 1);
  Arrays actual = compute(erasing), wanted = expected(erasing);
  actual.erase("d_g"), wanted.erase("d_g");
  expect_close(erasing, actual, wanted, {0.021, 0.025, 0.025});

  expect_right(one_key({}, 1.5), {0.025, 0.03, 0.1});
  expect_right(one_key({}, 1.9), {0.035, 0.04, 0.1});
  expect_right(one_key({kGdn, DType::float16}, 1.9), {0.0097, 0.0097, 0.025});
}

// A vector gate's decays are rounded into the keys, which then differ a little.
TEST_P(DeltaRulePass, RepeatedKeyWithAVectorGate) {
  for (const DeltaVariant variant : {kKda, kGdn2}) {
    expect_right(one_key({variant}, 1.9), {0.06, 0.06, 0.08});
    expect_right(one_key({variant, DType::float16}, 1.9), {0.016, 0.032, 0.036});
  }
}

// Each update reflects the state. If rounding made the steps any longer, it would grow with every token.
TEST_P(DeltaRulePass, RepeatedReflectionsDoNotDiverge) {
  for (const DeltaVariant variant : {kGdn, kKda, kGdn2}) {
    Sample s({variant}, {.tokens = kTokens, .k_heads = 16, .v_heads = 16, .key_size = 32, .value_size = 16});
    repeat(s.in.k, kTokens);
    s.in.g = s.in.g.map([](double) { return 0.; });
    for (Array* x : {&s.in.beta, &s.in.b}) *x = x->map([](double) { return 2.; });
    const char* name = pass() == Pass::forward ? "o" : "d_v";
    EXPECT_LE(relative_error(compute(s).at(name), expected(s).at(name)), 0.25) << s;
  }
}

TEST_P(DeltaRulePass, RepeatedTokens) {
  for (const Flavour flavour : {Flavour{}, {kGdn, DType::float16}, {kKda}, {kGdn2}}) {
    for (const int64_t run : {int64_t{50}, kTokens}) expect_right(equal_tokens(flavour, run), {0.015, 0.07, 0.16});
  }
}

}  // namespace
}  // namespace verglas::test
