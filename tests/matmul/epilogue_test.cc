// GLU, its backward and Hadamard, each alone.
#include "matmul/support.h"

namespace verglas::test {
namespace {

VERGLAS_ON_ALL_TARGETS(EpilogueOp);

void expect_glu(const Target& target, const GluBackward& op, const InputArrays<GluBackward>& in) {
  SCOPED_TRACE(concat(name(op.activation), " ", name(op.glu_layout), " ", in.c));
  const auto expected = run(reference(), op, widened(in)), actual = run(target, op, in);
  const Glu forward{op.activation,       op.glu_layout,  op.limit, op.offset,   op.slope,
                    op.clamp_gate_below, op.lower_limit, op.cap,   op.value_cap};
  const double bound = tolerance(in.c.dtype);
  EXPECT_LT(relative_error(run(target, forward, {in.c, in.prob, in.offsets}).y, expected.y), bound);
  EXPECT_LT(relative_error(actual.y, expected.y), bound);
  EXPECT_LT(relative_error(actual.d_c, expected.d_c), bound);
  EXPECT_LT(relative_error(actual.d_bias, expected.d_bias), 2 * bound);
  if (in.prob) {
    EXPECT_LT(relative_error(actual.d_prob, expected.d_prob), tolerance(kF32));
  }
}

TEST_P(EpilogueOp, GluMatchesTheReference) {
  Random random(1);
  int turn = 0;
  for (const Activation activation : kActivations) {
    for (const GluLayout layout : kGluLayouts) {
      for (const int64_t width : {608, layout == GluLayout::interleaved32 ? 32 : 67}) {
        const DType dtype = std::array{kBf16, kF32, kF16}[turn++ % 3];
        GluBackward op{.activation = activation, .glu_layout = layout, .output_d_bias = true, .output_y = true};
        if (activation == Activation::clamped_swiglu)
          op.limit = 3, op.offset = 0.5, op.slope = 1.3, op.clamp_gate_below = turn % 2 == 0;
        if (layout != GluLayout::interleaved) {
          if (activation == Activation::clamped_swiglu) op.lower_limit = -1.5;
          if (activation == Activation::srelu) op.cap = 2.5;
          if (activation == Activation::situglu) op.cap = 1.5, op.value_cap = 6;
        }
        const InputArrays<GluBackward> in{
            spoil_rows(random.normal(dtype, {70, width}), 66),
            spoil_rows(random.normal(dtype, {70, activation == Activation::srelu ? width : 2 * width}, 3), 66),
            spoil_rows(random.uniform(kF32, {70}, 0, 1), 66), offsets_of({0, 45, 21})};
        expect_glu(target(), op, in);
        expect_glu(target(), op, scattered(random, in));
        expect_glu(target(), op, {in.d_y.slice(0, 0, 60), in.c.slice(0, 0, 60)});
      }
    }
  }
}

TEST_P(EpilogueOp, GluTakesLargeValuesAndKeepsNan) {
  const Array c = Array::of(kF32, {-1e4, -100, 100, 1e4, kNan, 2, 2, 2, 2, 2}).viewed({1, 10}, {10, 1});
  for (const Activation activation : kActivations) {
    const Array y = run(target(), Glu{activation}, {c}).y;
    EXPECT_LT(relative_error(y.slice(1, 0, 4), run(reference(), Glu{activation}, {c}).y.slice(1, 0, 4)), 1e-6);
    EXPECT_TRUE(std::isnan(y.at(0, 4))) << name(activation);
  }
}

// Each is where a shorter formula would cancel: tanh near zero, and the normal distribution's tail.
TEST_P(EpilogueOp, GluKeepsSmallResultsAccurate) {
  Random random(4);
  const auto expect = [&](GluBackward op, double low, double high) {
    op.output_d_bias = op.output_y = true;
    const Array d_y = random.normal(kF32, {8, op.activation == Activation::srelu ? 64 : 32});
    expect_glu(target(), op, {d_y, random.uniform(kF32, {8, 64}, low, high)});
  };
  expect({.activation = Activation::situglu}, -1e-3, 1e-3);
  expect({.activation = Activation::situglu}, 0.9, 1.1);
  expect({.activation = Activation::situglu}, -22, -20);
  expect({.activation = Activation::srelu, .cap = 1e6}, -3, 3);
  expect({.activation = Activation::geglu_erf}, -6, -5);
}

TEST_P(EpilogueOp, HadamardMatchesTheReference) {
  Random random(2);
  int turn = 0;
  for (const int64_t size : {16, 32, 64, 128}) {
    for (const Axis axis : {Axis::features, Axis::tokens}) {
      for (const bool plain : {true, false}) {
        const DType dtype = std::array{kBf16, kF32, kF16}[turn++ % 3];
        const Hadamard op{size, axis, axis == Axis::tokens && !plain ? std::optional(32) : std::nullopt};
        InputArrays<Hadamard> in{random.normal(dtype, {150, axis == Axis::tokens ? 70 + 2 * plain : 5 * size})};
        if (!plain)
          in = scattered(random, InputArrays<Hadamard>{spoil_rows(in.x, 140), random.normal(kBf16, {size}),
                                                       offsets_of({3, 0, 137})});
        SCOPED_TRACE(concat(size, " ", name(axis), " ", in.x));
        const auto expected = run(reference(), op, widened(in)), actual = run(target(), op, in);
        EXPECT_LT(relative_error(actual.y, expected.y), tolerance(dtype));
        EXPECT_TRUE(!expected.padded_offsets || same_bits(actual.padded_offsets, expected.padded_offsets));
      }
    }
  }
}

TEST_P(EpilogueOp, HadamardGivesTheSameBitsOnEveryEngine) {
  const Array x = Random(3).normal(kBf16, {9, 256});
  for (const int64_t size : {16, 128}) {
    EXPECT_TRUE(same_bits(run(target(), Hadamard{size}, {x}).y, run(all_targets().front(), Hadamard{size}, {x}).y));
  }
}

}  // namespace
}  // namespace verglas::test
