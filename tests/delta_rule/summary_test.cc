// The segment summaries: they match `reference`, and they join segments exactly.
#include "delta_rule/passes.h"
#include "ops/delta_rule/sizes.h"

namespace verglas::test {
namespace {

Arrays summarise(const Target& target, const Sample& s) {
  const auto forward = run(target, DeltaRuleSummary{s.op}, delta::shared_inputs<DeltaRuleSummary>(s.in));
  auto in = delta::shared_inputs<DeltaRuleSummaryBackward>(s.in);
  in.d_o = s.d_o;
  return {{"transition", forward.transition},
          {"state", forward.state},
          {"d_state", run(target, DeltaRuleSummaryBackward{s.op}, in).d_state}};
}

// m x + c, for each sequence and head.
Array apply(const Array& m, const Array& x, const Array& c) {
  return Array::generate(DType::float32, c.shape, [&](int64_t flat) {
    const int64_t j = flat % c.shape[3], i = flat / c.shape[3] % c.shape[2], matrix = flat / c.shape[3] / c.shape[2];
    const int64_t n = matrix / c.shape[1], head = matrix % c.shape[1];
    double sum = c.at(n, head, i, j);
    for (int64_t k = 0; k < c.shape[2]; ++k) sum += m.at(n, head, i, k) * x.at(n, head, k, j);
    return sum;
  });
}

TEST(DeltaRuleReference, SummariesCarryTheStateAndItsGradientAcrossASegment) {
  for (const DeltaVariant variant : {kGdn, kKda, kGdn2, kGdp}) {
    const Sample s({variant, DType::float32},
                   {.tokens = 30, .offsets = {0, 9, 9, 30}, .key_size = 12, .value_size = 7});
    const Arrays summary = summarise(reference(), s);
    const Array& m = summary.at("transition");
    EXPECT_LT(
        relative_error(apply(m, s.in.initial_state, summary.at("state")), run(reference(), s.op, s.in).final_state),
        1e-6);
    EXPECT_LT(relative_error(apply(m.transposed(2, 3), s.d_final_state, summary.at("d_state")),
                             execute(reference(), Pass::backward, s)->run().at("d_initial_state")),
              1e-6);
  }
}

class DeltaRuleSummaries : public TargetTest {};

TEST_P(DeltaRuleSummaries, MatchTheReference) {
  allow_fallback({"q is float32", "q has more heads than k", "it takes multiples of 8"});
  for (const Flavour flavour : kFlavours) {
    for (const Shape& shape :
         {Shape{.offsets = {2, 40, 40, 90}}, Shape{.batch = 2, .q_heads = 4, .key_size = 40, .value_size = 72},
          Shape{.tokens = 3, .key_size = 72, .value_size = 5},
          Shape{.tokens = 40, .key_size = 24, .value_size = 512}}) {
      Sample s(flavour, shape);
      s.op.state_v_first = shape.key_size == 40;
      const Arrays wanted = summarise(reference(), s);
      const double bound = flavour.dtype != DType::float32           ? 0.008
                           : target().device.type == DeviceType::cpu ? 1e-4
                                                                     : 1e-3;
      for (const auto& [name, x] : summarise(target(), s))
        EXPECT_LE(relative_error(x, wanted.at(name)), bound) << name << " of " << s;
    }
  }
}

// The GPU engines split these. They decay so slowly that M is far from zero.
TEST_P(DeltaRuleSummaries, OfALongSegment) {
  for (const Flavour flavour : {Flavour{}, {kKda}}) {
    Sample s(flavour, {.tokens = 2200, .v_heads = 1, .key_size = 72, .value_size = 24});
    s.in.g = s.in.g.map([](double g) { return g / 50; });
    s.in.beta = s.in.beta.map([](double beta) { return beta / 50; });
    s.op.state_v_first = flavour.variant == kKda;
    const Arrays wanted = summarise(reference(), s);
    for (const auto& [name, x] : summarise(target(), s))
      EXPECT_LE(relative_error(x, wanted.at(name)), 0.008) << name << " of " << s;
  }
}

INSTANTIATE_TEST_SUITE_P(, DeltaRuleSummaries, testing::ValuesIn(targets_of({"cpu", "cuda", "hopper"})),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
