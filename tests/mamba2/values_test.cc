// Mamba-2's results and gradients on every engine, over sizes, options and hard values.
#include <cmath>

#include "mamba2/sample.h"
#include "support/crowded.h"

namespace verglas::test {
namespace {

class Mamba2Values : public Mamba2Test {};

TEST_P(Mamba2Values, EachDType) {
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32})
    expect_right(target(), Sample({.batch = 2, .heads = 6, .groups = 2, .dtype = dtype}));
}

TEST_P(Mamba2Values, TheSizesOfModels) {
  const int64_t tokens = is_gpu() ? 200 : 35;
  for (const auto& [head_size, state_size] : {std::pair{64, 128}, {80, 128}, {64, 256}, {128, 256}, {32, 64}}) {
    for (const DType dtype : {DType::bfloat16, DType::float16}) {
      if (!is_gpu() && dtype == DType::float16) continue;
      Sample s({.tokens = tokens,
                .heads = is_gpu() ? 7 : 1,
                .head_size = head_size,
                .state_size = state_size,
                .dtype = dtype});
      // With unlike heads, the gradient of A is as good as one sum, which may happen to be near zero.
      s.in.A = Array::full(DType::float32, s.in.A.shape, -0.05);
      s.in.dt_bias = Array::full(DType::float32, s.in.A.shape, -2);
      expect_right(target(), s);
    }
  }
}

TEST_P(Mamba2Values, OddSizes) {
  allow_fallback({"it needs multiples of 8"});
  for (const auto& [head_size, state_size] : {std::pair{1, 1}, {60, 7}, {5, 100}, {8, 192}, {200, 8}})
    expect_right(target(), Sample({.tokens = is_gpu() ? 140 : 41, .head_size = head_size, .state_size = state_size}),
                 kHard);
  for (const int64_t tokens : {1, 8, 9, 15, 17, 63, 64, 65, 127, 128, 129})
    expect_right(target(), Sample({.tokens = tokens}), kHard);
}

TEST_P(Mamba2Values, ManyHeadsShareAGroup) {
  expect_right(target(), Sample({.tokens = is_gpu() ? 300 : 40, .heads = 38, .head_size = 8, .groups = 2}));
}

TEST_P(Mamba2Values, LongSequences) {
  expect_right(target(), Sample({.tokens = 4099, .head_size = 8}));
  if (!is_gpu()) return;
  expect_right(target(), Sample({.batch = 3, .tokens = 3000, .heads = 3}));
  expect_right(target(), Sample({.tokens = 6200, .offsets = {5, 3000, 3010, 3010, 3138, 6150}}));
}

TEST_P(Mamba2Values, EachOption) {
  const std::function<void(Sample&)> changes[] = {
      [](Sample& s) { s.in.z = s.random.normal(s.in.x.dtype, s.in.x.shape); },
      [](Sample& s) { s.in.D = s.random.normal(DType::bfloat16, {2, 16}); },
      [](Sample& s) {
        s.in.D = s.in.dt_bias = s.in.initial_state = s.d_final_state = {}, s.op.output_final_state = false;
      },
      [](Sample& s) { s.op.dt_min = 0.05, s.op.dt_max = 0.3; },
      [](Sample& s) { s.op.A_is_log = true, s.in.A = s.in.A.map([](double a) { return std::log(-a); }); },
      [](Sample& s) {
        s.op.dt_softplus = false, s.in.dt_bias = {}, s.in.dt = s.random.uniform(DType::float32, s.in.dt.shape, 0, 0.5);
      },
      [](Sample& s) {
        s.in.initial_state = s.in.initial_state.to(DType::bfloat16),
        s.d_final_state = s.d_final_state.to(DType::float16);
      },
      [](Sample& s) {
        s.in.seq_idx =
            Array::generate(DType::int64, {2, s.in.x.shape[1]}, [](int64_t i) { return (i + 2) / 33 + i / 64; });
      }};
  for (const auto& change : changes) {
    for (const int64_t tokens : {3, 140}) {
      SCOPED_TRACE(concat("change ", &change - changes));
      Sample s({.batch = 2, .tokens = tokens});
      change(s);
      expect_right(target(), s, {.forward = 0.005, .parameters = 0.04});
    }
  }
}

TEST_P(Mamba2Values, SteepAndMixedDecays) {
  for (const double rate : {0.0, -6.0, -20.0, -1000.0, -HUGE_VAL}) {
    SCOPED_TRACE(rate);
    Sample s({});
    s.op.dt_softplus = false, s.in.dt_bias = {};
    s.in.A.put(rate, 0);
    const double least = std::isinf(rate) ? 0.5 : 0;
    s.in.dt = Array::generate(DType::float32, s.in.dt.shape,
                              [&](int64_t) { return s.random.integer(0, 2) == 0 ? 1 : least; });
    expect_right(target(), s, {0.01, 0.04, 0.04});
  }
}

TEST_P(Mamba2Values, CorrelatedKeysWithASlowDecay) {
  Sample s({.tokens = is_gpu() ? 8192 : 1000, .head_size = 8});
  const Array common = s.random.normal(DType::float32, {8}), noise = s.in.B;
  s.in.B = Array::generate(DType::bfloat16, noise.shape,
                           [&](int64_t i) { return common.at(i % 8) + 0.01 * noise.at(0, i / 8, 0, i % 8); });
  s.in.A = Array::full(DType::float32, {2}, -0.02);
  expect_right(target(), s, kHard);
}

TEST_P(Mamba2Values, AStateBeyondTheRangeOfFloat16) {
  Sample s({.dtype = DType::float16});
  s.in.C = s.in.C.map([](double c) { return c / 64; });
  s.d_y = s.d_y.map([](double d) { return d / 64; });
  s.in.dt = s.in.dt.to(DType::float32);
  s.in.initial_state.put(7e4, 0, 0, 3, 5);
  expect_right(target(), s, {.gradients = kHard.gradients});
}

TEST_P(Mamba2Values, ScoresBeyondTheRangeOfFloat16) {
  Sample s({.tokens = 100, .dtype = DType::float16});
  for (int t = 0; t < 100; ++t) s.in.B.put(300, 0, t, 0, 3), s.in.C.put(300, 0, t, 0, 3);
  s.in.dt = s.in.dt.to(DType::float32);
  s.in.dt_bias = Array::full(DType::float32, s.in.dt_bias.shape, -6);
  s.d_y = s.d_y.map([](double d) { return d / 64; });
  expect_right(target(), s, kHard);
}

TEST_P(Mamba2Values, YBeyondTheRangeOfFloat16BeforeItsGate) {
  for (const int64_t state_size : {64, 256}) {
    Sample s({.tokens = 100, .state_size = state_size, .dtype = DType::float16});
    s.in.x = s.in.x.map([](double x) { return 2000 * x; });
    s.in.D = Array::full(DType::float32, s.in.D.shape, 100);
    s.in.z = s.random.uniform(DType::float16, s.in.x.shape, -0.02, 0.02);
    s.d_y = s.d_y.map([](double d) { return d / 64; });
    s.in.dt = s.in.dt.to(DType::float32), s.d_final_state = {};
    expect_right(target(), s, {.gradients = kHard.gradients});
  }
}

// The inputs, results and gradients all fit, but one of d x, d C B' and d dY X' is far above or below the range.
TEST_P(Mamba2Values, ProductsOutsideTheRangeOfFloat16) {
  struct Magnitudes {
    double step, x, b, c, d_y;
  };
  for (const int64_t state_size : {64, 128, 256}) {
    for (const Magnitudes& m : {Magnitudes{1e3, 1e3, 1e-2, 1e-3, 1e-2},
                                {1e3, 1e-3, 10, 10, 1e-3},
                                {1e3, 15, 1e-3, 1e-3, 15},
                                {1e-5, 1e-3, 1e3, 1e3, 10},
                                {1e-5, 1e4, 3e-2, 3e-2, 1e4}}) {
      SCOPED_TRACE(concat("N ", state_size, ", step ", m.step, ", x ", m.x));
      Sample s({.tokens = 200, .state_size = state_size, .dtype = DType::float16});
      s.op.dt_softplus = false;
      s.in.dt = Array::full(DType::float32, s.in.dt.shape, m.step);
      s.in.A = Array::full(DType::float32, s.in.A.shape, -0.05 / m.step);
      s.in.dt_bias = s.in.D = s.in.initial_state = s.d_final_state = {};
      for (const auto& [array, factor] : {std::pair{&s.in.x, m.x}, {&s.in.B, m.b}, {&s.in.C, m.c}, {&s.d_y, m.d_y}})
        *array = array->map([factor](double value) { return value * factor; });
      expect_right(target(), s, kHard);
    }
  }
}

TEST_P(Mamba2Values, NothingToDo) {
  allow_fallback({"there are no tokens"});
  for (const Shape& shape :
       {Shape{.tokens = 0}, {.batch = 0}, {.offsets = {0, 0, 0}}, {.offsets = {70}}, {.tokens = 0, .offsets = {0, 0}}})
    expect_right(target(), Sample(shape));
}

TEST_P(Mamba2Values, SummariesDescribeASegment) {
  Sample s({.tokens = is_gpu() ? 2500 : 150, .offsets = {0, 3, 3, 80, is_gpu() ? 2490.0 : 145.0}});
  s.in.z = s.random.normal(DType::bfloat16, s.in.x.shape);
  s.in.initial_state = s.d_final_state = Array::full(DType::float32, s.in.initial_state.shape, 0);
  const auto& in = s.in;
  const InputArrays<Mamba2Summary> summarized{in.x, in.dt, in.A, in.B, in.dt_bias, in.cu_seqlens};
  const InputArrays<Mamba2SummaryBackward> reversed{s.d_y, in.dt, in.A, in.C, in.z, in.dt_bias, in.cu_seqlens};
  const Array log_decay = run(reference(), Mamba2Summary{s.op}, summarized).log_decay;
  const Array state = forward(reference(), s)["final_state"],
              d_state = backward(reference(), s, false)["d_initial_state"];
  for (const Target& engine : {target(), reference()}) {
    const auto summary = run(engine, Mamba2Summary{s.op}, summarized);
    const auto reverse = run(engine, Mamba2SummaryBackward{s.op}, reversed);
    EXPECT_LE(relative_error(summary.state, state), 0.004);
    EXPECT_LE(relative_error(reverse.d_state, d_state), 0.004);
    for (const Array& x : {summary.log_decay, reverse.log_decay}) EXPECT_LE(relative_error(x, log_decay), 1e-5);
  }
}

INSTANTIATE_TEST_SUITE_P(, Mamba2Values, testing::ValuesIn(all_and_crowded_targets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
