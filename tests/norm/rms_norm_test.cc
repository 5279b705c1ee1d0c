#include "support/compare.h"

namespace verglas::test {
namespace {

using Inputs = InputArrays<RmsNormBackward>;

// The gradient of the sum stands in for the residual.
InputArrays<RmsNorm> forward(const Inputs& in) { return {in.x, in.weight, in.gate, in.d_sum}; }

class Norm : public TargetTest {
 protected:
  Inputs inputs(DType dtype, const Dims& shape, bool gate = true, bool residual = true) {
    const auto like_x = [&](bool present) { return present ? random.normal(dtype, shape, 2) : Array{}; };
    return {like_x(true), random.normal(dtype, {shape[-1]}), like_x(gate), like_x(true), like_x(residual)};
  }

  void check(const Inputs& in, const RmsNorm& op = {}) {
    SCOPED_TRACE(concat(static_cast<const TensorSpec&>(in.x), in.gate ? ", gate" : "", in.d_sum ? ", residual" : ""));
    expect_matches_reference(target(), op, forward(in));
    expect_matches_reference(
        target(), RmsNormBackward{op.eps, op.zero_centered, op.gate_activation, op.group_size, op.norm_before_gate},
        in);
  }

  Random random{11};
};

TEST_P(Norm, MatchesWithEveryOption) {
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    for (const int64_t width : {128, 1040, 50}) {
      for (const bool residual : {false, true}) {
        check(inputs(dtype, {3, 7, width}, false, residual), {.eps = 0.5, .zero_centered = residual});
        check(inputs(dtype, {21, width}, true, residual), {.zero_centered = !residual});
        check(inputs(dtype, {21, width}, true, residual), {.gate_activation = GateActivation::sigmoid});
      }
    }
  }
}

TEST_P(Norm, MatchesInGroupsWithTheGateFirstOrLast) {
  for (const auto& [rows, groups, size] :
       {std::tuple{5, 8, 1024}, {700, 3, 24}, {9, 5, 7}, {3, 2, 8200}, {4, 1, 512}}) {
    for (const bool norm_before_gate : {false, true}) {
      Inputs in = inputs(DType::bfloat16, {rows, groups * size}, true, groups == 3);
      in.gate = in.gate.with_strides({groups * size + 40, 1});
      check(in, {.group_size = size, .norm_before_gate = norm_before_gate});
    }
  }
}

TEST_P(Norm, MatchesAtEveryWidth) {
  for (const int64_t width : {2, 7, 8, 24, 60, 100, 192, 256, 520, 2048, 2560, 4099, 7168, 8192, 8200, 20000}) {
    check(inputs(DType::bfloat16, {5, width}));
  }
  check(inputs(DType::float32, {4096}));
}

TEST_P(Norm, MatchesOnRowsOver16KiB) {
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    for (const int options : {0, 1, 2, 3}) {
      Inputs in = inputs(dtype, {3, 12296}, options / 2 == 1, options % 2 == 1);
      in.weight = in.weight.to(options == 0 ? DType::float32 : DType::bfloat16).with_strides({options == 1 ? 2 : 1});
      if (options == 2) in.weight = {};
      check(in, {.zero_centered = options == 3});
    }
  }
  // More rows than a GPU has blocks, as slices of a projection; then rows whose sums do not fit in shared memory.
  Inputs in = inputs(DType::float32, {150, 4, 4100});
  in.gate = in.gate.with_strides({5 * 4100, 4100, 1});
  check(in);
  check(inputs(DType::bfloat16, {270, 58200}, false, false));
}

TEST_P(Norm, MatchesOnManyRows) {
  for (const Dims& shape : {Dims{300007, 8}, {1500, 1032}, {70000, 3}})
    check(inputs(DType::bfloat16, shape, true, false));
}

TEST_P(Norm, TakesAFloat32WeightOrNone) {
  for (const int64_t width : {64, 9}) {
    Inputs in = inputs(DType::bfloat16, {6, width});
    in.weight = in.weight.to(DType::float32);
    check(in);
    in.weight = {};
    check(in, {.zero_centered = true});
  }
}

TEST_P(Norm, ReadsAndWritesSlicesOfAProjection) {
  const Dims shape{2, 4000, 9, 16};
  Inputs in = inputs(DType::bfloat16, shape, true, false);
  const auto expected = run(reference(), RmsNormBackward{}, in);
  for (const int64_t batch_stride : {4000 * 160, 4001 * 160}) {
    const Dims strides{batch_stride, 160, 16, 1};
    in.gate = in.gate.with_strides(strides, 8);
    expect_close<RmsNormBackward>(
        run(target(), RmsNormBackward{}, in, {.d_gate = Array::empty(in.x.dtype, shape, strides, 8)}), expected);
  }
  expect_matches_reference(target(), RmsNorm{}, forward(in));
}

TEST_P(Norm, HonoursAnyStrides) {
  for (int trial = 0; trial < 12; ++trial) {
    Inputs in = inputs(trial % 2 == 0 ? DType::float16 : DType::float32, {2, 3, 2, random.integer(2, 70)});
    expect_matches_when_scattered(target(), RmsNorm{}, forward(in), random);
    expect_matches_when_scattered(target(), RmsNormBackward{}, in, random);
  }
  Inputs in = inputs(DType::bfloat16, {5, 32});
  in.d_y = in.d_y.viewed({5, 32}, {0, 1});
  in.x = in.x.with_strides({int64_t{1} << 30, 1});
  check(in);
}

TEST_P(Norm, HasNothingToDoOnEmptyInputs) {
  for (const Dims& shape : {Dims{0, 16}, {3, 0, 16}, {4, 0}}) check(inputs(DType::float32, shape));
}

TEST_P(Norm, SurvivesZeroRowsAndSteepGates) {
  for (const int64_t width : {16, 5}) {
    Inputs in = inputs(DType::float32, {4, width}, true, false);
    host::fill(in.x.slice(0, 0, 1), 0);
    host::fill(in.gate.slice(0, 1, 2), -1000);
    host::fill(in.gate.slice(0, 2, 3), 1000);
    for (const auto activation : {GateActivation::silu, GateActivation::sigmoid})
      check(in, {.gate_activation = activation});
  }
}

TEST_P(Norm, KeepsNanInItsOwnRow) {
  for (const int64_t width : {16, 5, 1032, 8200}) {
    const Inputs in = inputs(DType::bfloat16, {4, width});
    const Array y = run(target(), RmsNorm{}, forward(in)).y, d_x = run(target(), RmsNormBackward{}, in).d_x;
    host::fill(in.x.slice(0, 0, 1), NAN);
    EXPECT_TRUE(same_bits(run(target(), RmsNorm{}, forward(in)).y.slice(0, 1, 4), y.slice(0, 1, 4)));
    EXPECT_TRUE(same_bits(run(target(), RmsNormBackward{}, in).d_x.slice(0, 1, 4), d_x.slice(0, 1, 4)));
  }
}

TEST_P(Norm, RepeatsItsBits) {
  for (const int64_t width : {128, 131, 4100}) {
    expect_same_bits_in_twenty_runs(target(), RmsNormBackward{}, inputs(DType::float32, {700, width}));
  }
}

INSTANTIATE_TEST_SUITE_P(, Norm, testing::ValuesIn(targets_of({"cpu", "cuda"})), testing::PrintToStringParamName());

TEST(NormChecks, NameTheOperandThatBreaksARule) {
  const Array x = Array::full(DType::float32, {2, 4}, 1);
  expect_refused(RmsNorm{.eps = -1}, {x}, "rms_norm: eps is -1, but it must be finite and not negative");
  expect_refused(RmsNorm{}, {x, x}, "weight has shape [2, 4], but it must be [D] = [4]");
  expect_refused(RmsNorm{}, {.x = x, .gate = x.slice(0, 0, 1)}, "gate has shape [1, 4]");
  expect_refused<InvalidDType>(RmsNorm{}, {.x = x, .residual = x.to(DType::float16)}, "residual has dtype float16");
  expect_refused(RmsNorm{.group_size = 3}, {x}, "group_size is 3, but it must divide x's 4 channels");
  expect_refused(RmsNormBackward{}, {x}, "rms_norm_backward: d_y is missing");
}

}  // namespace
}  // namespace verglas::test
