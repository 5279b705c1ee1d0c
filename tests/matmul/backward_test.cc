// The gradients of the grouped matmul and of the mixture of experts, with and without formats for dgrad and wgrad.
#include "matmul/support.h"
#include "support/compare.h"

namespace verglas::test {
namespace {

using Backward = GroupedMatmulBackward;
using In = InputArrays<Backward>;
using Out = OutputArrays<Backward>;

constexpr Backward kEverything{.output_d_prob = true,
                               .output_d_alpha = true,
                               .output_d_row_scale = true,
                               .output_d_bias = true,
                               .output_d_bias_scale = true};
constexpr int64_t kRows = 200, kLiveRows = 190, kExperts = 4;

// Experts 0 and 2 are empty, and the rows past the last offset are NaN.
In operands(Random& random, DType dtype, bool with_factors, int64_t n = 144, int64_t k = 128) {
  const auto rows = [&](DType type, const Dims& shape) { return spoil_rows(random.normal(type, shape), kLiveRows); };
  In in{rows(dtype, {kRows, n}), rows(dtype, {kRows, k}), random.normal(dtype, {kExperts, n, k}, 0.2),
        offsets_of({0, 37, 0, kLiveRows - 37})};
  if (!with_factors) return in;
  in.prob = rows(kF32, {kRows});
  in.alpha = Array::of(kF32, {kNan, 0.7, kInf, -1.3});
  in.row_scale = rows(dtype, {kRows});
  in.bias = random.normal(dtype, {kExperts, n});
  in.bias_scale = rows(kF32, {kRows});
  return in;
}

double factor(const Array& x, int64_t i) { return x ? x.at(i) : 1; }

// Every gradient of float operands, term by term from the definition of the forward pass, in float64.
Out by_definition(const In& in) {
  const auto zeros = [](const Array& like) { return like ? Array::full(DType::float64, like.shape, 0) : Array{}; };
  const auto add = [](const Array& to, double term, auto... index) {
    if (to) to.put(to.at(index...) + term, index...);
  };
  const Out out{zeros(in.x),         zeros(in.w),    zeros(in.prob),      zeros(in.alpha),
                zeros(in.row_scale), zeros(in.bias), zeros(in.bias_scale)};
  for (int64_t e = 0, m = 0; e < in.offsets.shape[0]; ++e) {
    for (; m < host::index_at(in.offsets, e); ++m) {
      const double prob = factor(in.prob, m), alpha = factor(in.alpha, e), row_scale = factor(in.row_scale, m);
      for (int64_t n = 0; n < in.w.shape[1]; ++n) {
        const double d_y = in.d_y.at(m, n), bias = in.bias ? in.bias.at(e, n) : 0;
        double sum = 0;
        for (int64_t k = 0; k < in.w.shape[2]; ++k) {
          sum += in.x.at(m, k) * in.w.at(e, n, k);
          add(out.d_x, d_y * prob * alpha * row_scale * in.w.at(e, n, k), m, k);
          add(out.d_w, d_y * prob * alpha * row_scale * in.x.at(m, k), e, n, k);
        }
        add(out.d_prob, d_y * (alpha * row_scale * sum + factor(in.bias_scale, m) * bias), m);
        add(out.d_alpha, d_y * prob * row_scale * sum, e);
        add(out.d_row_scale, d_y * prob * alpha * sum, m);
        add(out.d_bias, d_y * prob * factor(in.bias_scale, m), e, n);
        add(out.d_bias_scale, d_y * prob * bias, m);
      }
    }
  }
  return out;
}

// Of the outputs that `actual` has. Gives their number.
int expect_near(const Out& actual, const Out& expected, double bound) {
  const auto got = detail::list_fields<Array>(actual), wanted = detail::list_fields<Array>(expected);
  for (size_t i = 0; i < got.size(); ++i) {
    EXPECT_LE(got[i] ? relative_error(got[i], wanted[i]) : 0, bound) << detail::schema_of<Backward>().outputs[i];
  }
  return static_cast<int>(std::ranges::count_if(got, [](const Array& x) { return static_cast<bool>(x); }));
}

Array decoded(const OutputArrays<Quantize>& x, Format format, Axis axis = Axis::features) {
  return run(reference(), Dequantize{format, kF32, axis}, {x.data, x.scales, x.norm}).y;
}

int count_steps(const Plan& plan, std::string_view op) {
  return static_cast<int>(std::ranges::count_if(plan.steps(), [&](const Step& step) { return step.ops[0] == op; }));
}

VERGLAS_ON_ALL_TARGETS(MatmulGradients);

TEST_P(MatmulGradients, FollowTheDefinition) {
  allow_fallback({kFloat32Gemm});
  Random random(1);
  for (const DType dtype : {kBf16, kF16, kF32}) {
    const In plain = operands(random, dtype, false), scaled = operands(random, dtype, true);
    const Out out = run(target(), Backward{}, plain);
    EXPECT_EQ(expect_near(out, by_definition(plain), tolerance(dtype)), 2);
    EXPECT_EQ(out.d_w.dtype, dtype);
    EXPECT_EQ(expect_near(run(target(), kEverything, scaled), by_definition(scaled), 2 * tolerance(dtype)), 7);
  }
}

TEST_P(MatmulGradients, EachComesAloneFromNoMoreGemmsThanItNeeds) {
  Random random(2);
  const In in = operands(random, kBf16, true);
  const Out expected = by_definition(in);
  for (const std::string_view name : detail::schema_of<Backward>().outputs) {
    SCOPED_TRACE(name);
    Op op(Backward{.output_d_x = false, .output_d_w = false});
    op.set_option(concat("output_", name), true);
    const auto execution = execute(target(), op.as<Backward>(), in);
    EXPECT_EQ(expect_near(outputs_of<Backward>(execution->run()), expected, 2 * tolerance(kBf16)), 1);
    EXPECT_EQ(count_steps(execution->plan(), "grouped_matmul"), name != "d_w" && !name.starts_with("d_bias"));
    EXPECT_EQ(count_steps(execution->plan(), "grouped_matmul_wgrad"), name == "d_w");
  }
  EXPECT_EQ(count_steps(execute(target(), kEverything, in)->plan(), "grouped_matmul"), 1);
}

TEST_P(MatmulGradients, TakeOddSizesAndAnyLayout) {
  allow_fallback({"TMA needs", kOddResult});
  Random random(3);
  const In in = operands(random, kBf16, true, 67, 35);
  const Out expected = by_definition(in);
  expect_near(run(target(), kEverything, in), expected, 2 * tolerance(kBf16));
  expect_near(run(target(), kEverything, scattered(random, in)), expected, 2 * tolerance(kBf16));
}

TEST_P(MatmulGradients, RoundAWiderGradientFirst) {
  Random random(4);
  const In in = operands(random, kBf16, true);
  In wide = in;
  wide.d_y = in.d_y.to(kF32).map([](double x) { return x * 1.0005; });
  expect_same_bits(run(target(), kEverything, wide), run(target(), kEverything, in));
}

TEST_P(MatmulGradients, CountBlockScaledOperandsAsTheirValues) {
  Random random(5);
  for (const Format format : {Format::nvfp4, Format::mxfp8, Format::fp8_block}) {
    In in = operands(random, kBf16, true), values = in;
    const auto x = encoded(random.normal(kBf16, in.x.shape), format), w = encoded(in.w, format);
    std::tie(in.x, in.x_scales, in.x_norm) = std::tie(x.data, x.scales, x.norm);
    std::tie(in.w, in.w_scales, in.w_norm) = std::tie(w.data, w.scales, w.norm);
    values.x = run(target(), Dequantize{format}, {x.data, x.scales, x.norm}).y;
    values.w = run(target(), Dequantize{format}, {w.data, w.scales, w.norm}).y;
    Backward op = kEverything;
    op.x_format = op.w_format = format;
    expect_same_bits(run(target(), op, in), run(target(), kEverything, values));
  }
}

TEST_P(MatmulGradients, MultiplyTheOperandsThatTheirFormatsGive) {
  Random random(6);
  const In in = operands(random, kBf16, false);
  const Out unquantized = run(target(), Backward{}, in);
  for (const Format format : kFormats) {
    SCOPED_TRACE(name(format));
    In of_dgrad = in;
    of_dgrad.d_y = decoded(run(reference(), Quantize{format}, {in.d_y, {}, in.offsets}), format);
    of_dgrad.w = decoded(encoded(in.w.transposed(1, 2), format), format).transposed(1, 2);
    const Out dgrad = run(target(), Backward{.dgrad_format = format}, in);
    EXPECT_LE(relative_error(dgrad.d_x, by_definition(of_dgrad).d_x), tolerance(kBf16));
    EXPECT_TRUE(same_bits(dgrad.d_w, unquantized.d_w));

    const Quantize along_tokens{.format = format, .axis = Axis::tokens};
    const auto d_y = run(reference(), along_tokens, {in.d_y, {}, in.offsets});
    const auto x = run(reference(), along_tokens, {in.x, {}, in.offsets});
    const In of_wgrad{decoded(d_y, format, Axis::tokens), decoded(x, format, Axis::tokens), in.w, x.padded_offsets};
    const Out wgrad = run(target(), Backward{.wgrad_format = format}, in);
    EXPECT_LE(relative_error(wgrad.d_w, by_definition(of_wgrad).d_w), tolerance(kBf16));
    EXPECT_TRUE(same_bits(wgrad.d_x, unquantized.d_x));
  }
}

TEST_P(MatmulGradients, ApplyTheFactorsAroundGemmsWithFormats) {
  Random random(7);
  for (const DType dtype : {kBf16, kF16, kF32}) {
    const In in = operands(random, dtype, true);
    Backward op = kEverything;
    op.dgrad_format = op.wgrad_format = Format::mxfp8;
    const Out out = run(target(), op, in), exact = by_definition(in);
    expect_near(out, run(reference(), op, in), 2 * tolerance(kBf16));
    // An E4M3 value errs by about 2.7%, and so a product of two by about 3.8%.
    for (const auto gradient : {&Out::d_x, &Out::d_w}) {
      EXPECT_NEAR(relative_error(out.*gradient, exact.*gradient), 0.038, 0.01);
    }
  }
}

TEST_P(MatmulGradients, OfAMixtureAreThoseOfItsGatheredRows) {
  Random random(8);
  const int64_t tokens = 70, hidden = 128, width = 64;
  const Array indices = Array::generate(DType::int32, {tokens, 2}, [&](int64_t i) {
    return static_cast<double>(random.integer(i % 2 == 0 ? 0 : -1, 2));
  });
  const Array weights = random.uniform(kF32, {tokens, 2}, 0, 1);
  const Array x = random.normal(kBf16, {tokens, hidden}), d_y = random.normal(kBf16, {tokens, hidden});
  const Array c = random.normal(kBf16, {2 * tokens, 2 * width}), d_c = random.normal(kBf16, c.shape);
  const Array gate_up = random.normal(kBf16, {kExperts, 2 * width, hidden}, 0.1);
  const Array down = random.normal(kBf16, {kExperts, hidden, width}, 0.1);
  const auto route = run(reference(), Route{kExperts}, {indices, weights});
  const auto gathered = [&](const Array& rows) {
    return run(reference(), Combine{}, {rows, route.tokens.viewed({2 * tokens, 1}, {1, 1})}).y;
  };
  // From the target, since another rounding of it could move a quantised value by a whole step.
  const Array h = run(target(), GluBackward{.output_y = true}, {c.slice(1, 0, width), c, route.prob, route.offsets}).y;

  for (const Format format : kFormats) {
    SCOPED_TRACE(name(format));
    const Backward gemms{.dgrad_format = format, .wgrad_format = format};
    const Out first = run(reference(), gemms, {d_c, gathered(x), gate_up, route.offsets});
    const auto up =
        run(target(), MoeUpBackward{.output_d_gate_up = true, .dgrad_format = format, .wgrad_format = format},
            {d_c, x, indices, gate_up});
    EXPECT_LE(relative_error(up.d_x, run(reference(), Combine{}, {first.d_x, route.rows}).y), tolerance(kBf16));
    EXPECT_LE(relative_error(up.d_gate_up, first.d_w), tolerance(kBf16));

    const Out second = run(reference(), gemms, {gathered(d_y), h, down, route.offsets});
    const auto out =
        run(target(), MoeDownBackward{.output_d_down = true, .dgrad_format = format, .wgrad_format = format},
            {d_y, c, indices, weights, down});
    const Array expected = run(reference(), GluBackward{}, {second.d_x, c, route.prob, route.offsets}).d_c;
    EXPECT_LE(relative_error(out.d_c, expected), tolerance(kBf16));
    EXPECT_LE(relative_error(out.d_down, second.d_w), tolerance(kBf16));
  }
}

VERGLAS_ON_ALL_TARGETS(Factors);

TEST_P(Factors, HaveTheirGradientsForAnyDivisionOfTheRows) {
  const MatmulFactorsBackward all{true, true, true, true, true, true};
  Random random(9);
  std::vector<double> many(kMaxExperts);
  for (double& count : many) count = static_cast<double>(random.integer(0, 1));
  const std::vector<double> divisions[] = {{700}, {0, 32, 0, 31, 1, 64, 500, 0}, {0, 0}, many};
  for (const std::vector<double>& counts : divisions) {
    for (const int64_t width : {520, 67}) {
      const int64_t experts = std::ssize(counts), live = std::llround(std::reduce(counts.begin(), counts.end()));
      const auto rows = [&](DType dtype, const Dims& shape) { return spoil_rows(random.normal(dtype, shape), live); };
      const InputArrays<MatmulFactorsBackward> in{offsets_of(counts, width == 67 ? DType::int64 : DType::int32),
                                                  rows(kF32, {700, width}),
                                                  rows(kF16, {700, width}),
                                                  rows(kBf16, {700, width - 8}),
                                                  random.normal(kF32, {experts, width - 8}),
                                                  rows(kBf16, {700}),
                                                  random.normal(kF16, {experts}),
                                                  rows(kF32, {700}),
                                                  rows(kF16, {700})};
      expect_matches_reference(target(), all, in);
      if (width == 67) expect_matches_when_scattered(target(), all, in, random);
      if (width == 67 && experts == 1) expect_same_bits_in_twenty_runs(target(), all, in);
    }
  }
}

TEST_P(Factors, NormalizeProbMovesAPowerOfTwoToTheExpert) {
  const auto [by_row, by_expert] =
      run(target(), NormalizeProb{},
          {Array::of(kF32, {0.25, -0.125, -48, 3, 0, kNan}), offsets_of({2, 0, 2, 1}), Array::of(kF32, {1, 5, 2, 7})});
  EXPECT_EQ(by_row.values(), (std::vector<double>{1, -0.5, -0.75, 3.0 / 64, 0, 0}));
  EXPECT_EQ(by_expert.values(), (std::vector<double>{0.25, 5, 128, 7}));
}

TEST_P(Factors, ScaleRowsAloneConverts) {
  Random random(10);
  for (const int64_t width : {1040, 67, 0}) {
    const Array rows = random.normal(kF32, {5, width});
    EXPECT_TRUE(same_bits(run(target(), ScaleRows{kBf16}, {rows}).y, rows.to(kBf16)));
  }
}

TEST(MatmulGradientErrors, NameWhatCannotBeComputed) {
  Random random(11);
  const In in = operands(random, kBf16, false, 67, 32);
  expect_refused(Backward{.output_d_x = false, .output_d_w = false}, in, "no gradient is asked for");
  expect_refused(kEverything, in, "grouped_matmul_backward: output_d_prob is true, but prob is missing");
  expect_refused(Backward{.dgrad_format = Format::nvfp4}, in, "d_y has 67 columns, but a 4-bit dgrad_format needs");
  expect_refused(Backward{}, {in.x, in.x, in.w, in.offsets}, "grouped_matmul_backward: d_y has shape");
  const In separate{.d_y = in.d_y,
                    .x = in.x,
                    .w = random.normal(kBf16, {67, 32}),
                    .offsets = in.offsets,
                    .w_pointers = Array::full(DType::int64, {kExperts}, 0)};
  expect_refused(Backward{.dgrad_format = Format::mxfp8}, separate, "w_pointers must not be given for a dgrad with");
  expect_refused(MoeUpBackward{.dgrad_format = Format::mxfp4},
                 {in.d_y, in.x, Array::full(DType::int32, {kRows, 1}, 0), in.w},
                 "moe_up_backward: d_c has 67 columns, but a 4-bit dgrad_format needs");
}

TEST(MatmulGradientPlans, KeepToAPinnedEngine) {
  if (!VERGLAS_HAS_CUDA) GTEST_SKIP() << "this build has no GPU kernels";
  const auto graph_of = [](const Backward& op, DType dtype, bool with_row_scale) {
    Graph graph;
    const auto input = [&](const char* name, DType type, const Dims& shape) {
      return graph.input(name, TensorSpec::contiguous(type, shape, Device::cuda()));
    };
    const auto out = graph.add(op, {.d_y = input("d_y", dtype, {4096, 1024}),
                                    .x = input("x", dtype, {4096, 2048}),
                                    .w = input("w", dtype, {16, 1024, 2048}),
                                    .offsets = input("offsets", DType::int32, {16}),
                                    .prob = input("prob", kF32, {4096}),
                                    .alpha = input("alpha", kF32, {16}),
                                    .row_scale = with_row_scale ? input("row_scale", kF32, {4096}) : Value{},
                                    .bias = input("bias", kF32, {16, 1024}),
                                    .bias_scale = input("bias_scale", kF32, {4096})});
    graph.output("d_x", out.d_x);
    graph.output("d_w", out.d_w);
    return graph;
  };
  const PlanOptions hopper{.engine = "hopper", .device = made_up_gpu(90)};
  Backward op = kEverything;
  EXPECT_EQ(graph_of(op, kBf16, true).why_unsupported(hopper), "");
  const Graph in_float32 = graph_of(op, kF16, true);
  EXPECT_THAT(in_float32.why_unsupported(hopper), testing::HasSubstr(std::string(kFloat32Gemm)));
  EXPECT_EQ(in_float32.why_unsupported({.engine = "hopper, cuda", .device = made_up_gpu(90)}), "");
  op.output_d_row_scale = false;
  EXPECT_EQ(graph_of(op, kF16, false).why_unsupported(hopper), "");
  op.dgrad_format = Format::fp8_block;
  EXPECT_EQ(graph_of(op, kBf16, false).why_unsupported(hopper), "");
}

}  // namespace
}  // namespace verglas::test
