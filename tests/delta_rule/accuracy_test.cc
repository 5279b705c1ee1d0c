// The output error in bfloat16 over 2048 tokens, held to 1.1 times that of FLA 0.5.2 on an H100.
#include "delta_rule/passes.h"

namespace verglas::test {
namespace {

class DeltaRuleAccuracy : public TargetTest {};

TEST_P(DeltaRuleAccuracy, IsThatOfThePeer) {
  // Usual inputs, slow decay, and similar keys with slow decay.
  constexpr std::array kScalarGate{0.0045, 0.0051, 0.0088}, kVectorGate{0.0048, 0.0058, 0.0112};
  for (const DeltaVariant variant : {kGdn, kKda, kGdn2, kGdp}) {
    Sample s({variant}, {.tokens = 2048, .v_heads = 1, .with_states = false});
    for (int kind = 0; kind < 3; ++kind) {
      if (kind == 1) s.in.g = s.in.g.map([](double g) { return g * 0.001 / 0.05; });
      if (kind == 2) s.correlate_keys(4, 1);
      const double error = relative_error(run(target(), s.op, s.in).o, run(reference(), s.op, widened(s.in)).o);
      EXPECT_LE(error, 1.1 * (s.in.g.rank() == 3 ? kScalarGate : kVectorGate).at(kind)) << s << ", kind " << kind;
      RecordProperty(concat(s.op.label(), "_", kind), concat(error));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, DeltaRuleAccuracy, testing::ValuesIn(all_targets()), testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
