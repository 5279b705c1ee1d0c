#include "support/run.h"

namespace verglas::test {
namespace {

TEST(DeltaRuleReference, MatchesTwoTokensWorkedOutOnPaper) {
  const auto tokens = [](const std::vector<double>& values) {
    const int64_t width = std::ssize(values) / 2;
    return Array::of(DType::float32, values).viewed({1, 2, 1, width}, {0, width, 0, 1});
  };
  const auto gate = [](double first, double second) {
    return Array::of(DType::float32, {first, second}).viewed({1, 2, 1}, {0, 1, 0});
  };
  const auto out = run(reference(), DeltaRule{.scale = 1, .output_final_state = true},
                       {.q = tokens({1, 0, 1, 1}),
                        .k = tokens({1, 0, 1, 1}),
                        .v = tokens({4, 3}),
                        .g = gate(0, std::log(0.5)),
                        .beta = gate(0.5, 1)});
  // S is (2, 0), decays to (1, 0), and gains k u with u = 3 - 1.
  EXPECT_LT(relative_error(out.o, tokens({2, 5})), 1e-7);
  EXPECT_FLOAT_EQ(out.final_state.at(0, 0, 0, 0), 3);
  EXPECT_FLOAT_EQ(out.final_state.at(0, 0, 1, 0), 2);
}

}  // namespace
}  // namespace verglas::test
