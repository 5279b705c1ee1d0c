#include "conv/cases.h"

namespace verglas::test {
namespace {

struct B2bCase {
  int64_t batch, channels, tokens, proj_width, mixer_width;
  DType dtype = DType::float32;
};

class BackToBack : public TargetTest {
 protected:
  InputArrays<B2bCausalConv1dBackward> inputs(const B2bCase& c) {
    return {.x = random.normal(c.dtype, {c.batch, 3 * c.channels, c.tokens}),
            .weights_proj = random.normal(c.dtype, {3 * c.channels, c.proj_width}, 1 / std::sqrt(c.proj_width)),
            .weights_mixer = random.normal(DType::float32, {c.channels, c.mixer_width}, 1 / std::sqrt(c.mixer_width)),
            .skip_bias = random.normal(c.dtype, {c.channels}),
            .d_y = random.normal(c.dtype, {c.batch, c.channels, c.tokens})};
  }

  static InputArrays<B2bCausalConv1d> forward(const InputArrays<B2bCausalConv1dBackward>& in) {
    return {in.x, in.weights_proj, in.weights_mixer, in.skip_bias};
  }

  void check(const B2bCase& c) {
    SCOPED_TRACE(concat("T ", c.tokens, ", Wp ", c.proj_width, ", Wm ", c.mixer_width, ", ", c.dtype));
    const auto in = inputs(c);
    expect_matches_reference(target(), B2bCausalConv1d{}, forward(in));
    expect_matches_reference(target(), B2bCausalConv1dBackward{}, in);
  }

  Random random{3};
};

TEST_P(BackToBack, MatchesAtEveryWidthAndLength) {
  for (const auto& [proj, mixer] : {std::pair{2, 2}, {3, 7}, {5, 5}, {4, 128}, {32, 3}, {32, 256}}) {
    for (const int64_t tokens : {1, 17, 64, 1000, 4099}) check({2, 3, tokens, proj, mixer});
  }
  for (const DType dtype : kFloats) check({3, 5, 130, 3, 7, dtype});
}

TEST_P(BackToBack, HasNothingToDoOnEmptyInputs) {
  for (const B2bCase& c : {B2bCase{0, 2, 9, 3, 4}, {2, 0, 9, 3, 4}, {2, 2, 0, 3, 4}}) check(c);
}

TEST_P(BackToBack, HonoursAnyStrides) {
  for (int trial = 0; trial < 8; ++trial) {
    const auto in =
        inputs({2, 4, random.integer(1, 300), random.integer(2, 32), random.integer(2, 40), kFloats[trial % 3]});
    expect_matches_when_scattered(target(), B2bCausalConv1d{}, forward(in), random);
    expect_matches_when_scattered(target(), B2bCausalConv1dBackward{}, in, random);
  }
}

TEST_P(BackToBack, LetsNanReachOnlyTheTokensThatSeeIt) {
  const auto in = forward(inputs({1, 1, 64, 3, 6}));
  const Array clean = run(target(), B2bCausalConv1d{}, in).y;
  host::fill(in.x.slice(2, 20, 21), NAN);
  const Array dirty = run(target(), B2bCausalConv1d{}, in).y;
  EXPECT_TRUE(same_bits(dirty.slice(2, 0, 20), clean.slice(2, 0, 20)));
  EXPECT_TRUE(same_bits(dirty.slice(2, 28, 64), clean.slice(2, 28, 64)));
}

TEST_P(BackToBack, ReachesPast2To32Elements) {
  auto in = inputs({1, 2, 16, 3, 4, DType::bfloat16});
  in.x = in.x.with_strides({0, int64_t{1} << 30, 1});
  expect_matches_reference(target(), B2bCausalConv1dBackward{}, in);
}

TEST_P(BackToBack, RepeatsItsBits) {
  expect_same_bits_in_twenty_runs(target(), B2bCausalConv1dBackward{}, inputs({3, 4, 3000, 3, 40}));
}

INSTANTIATE_TEST_SUITE_P(, BackToBack, testing::ValuesIn(targets_of({"cpu", "cuda"})),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
