#include "matmul/support.h"

namespace verglas::test {
namespace {

VERGLAS_ON_ALL_TARGETS(Gemm);

using Inputs = InputArrays<GroupedMatmul>;

struct Case {
  std::vector<double> counts;
  int64_t n, k;
};

// Tiles of every height, both with and without clusters. Each has rows past the last offset.
const Case kTall{{0, 700, 1, 330, 97, 224}, 264, 128};
const Case kShort{{3, 0, 17, 40, 50, 70, 90, 100, 120, 130, 160, 161}, 72, 320};
const Case kDeep{{20, 150}, 136, 1216};
const Case kOdd{{5, 0, 131}, 67, 46};

// With NaN in the rows past the last offset.
Inputs inputs_for(Random& random, const Case& c, DType dtype) {
  const Array offsets = offsets_of(c.counts);
  const auto rows = static_cast<int64_t>(offsets.values().back());
  return {spoil_rows(random.normal(dtype, {rows + 19, c.k}), rows),
          random.normal(dtype, {std::ssize(c.counts), c.n, c.k}, 0.1), offsets};
}

Inputs with_factors(Random& random, Inputs in) {
  const auto rows = static_cast<int64_t>(in.offsets.values().back());
  for (Array* factor : {&in.prob, &in.row_scale, &in.bias_scale})
    *factor = spoil_rows(random.uniform(kF32, {in.x.shape[0]}, 0.5, 2), rows);
  in.alpha = random.uniform(kF32, {in.w.shape[0]}, -2, 2);
  in.bias = random.normal(kBf16, {in.w.shape[0], in.w.shape[1]});
  return in;
}

template <class O>
void expect_gemm(const Target& target, O op, const InputArrays<O>& in, double bound, bool on_own_engine = false) {
  const auto execution = execute(target, op, in);
  SCOPED_TRACE(concat(in.x, "\n", execution->plan().explain()));
  EXPECT_TRUE(!on_own_engine || target.is(execution->plan().steps()[0].engine));
  const Array actual = execution->run().begin()->second;
  op.out_dtype = kF32;
  EXPECT_LT(relative_error(actual, execute(reference(), op, in)->run().begin()->second), bound);
}

TEST_P(Gemm, MatchesTheReference) {
  allow_fallback({kFloat32Gemm, kOddResult});
  Random random(1);
  for (const Case* c : {&kTall, &kShort, &kDeep, &kOdd}) {
    for (const DType dtype : {kBf16, kF16, kF32}) {
      Inputs in = inputs_for(random, *c, dtype);
      const bool common = c != &kOdd && dtype != kF32;
      expect_gemm(target(), GroupedMatmul{}, in, tolerance(dtype), common);
      in.w = in.w.with_strides({c->n * c->k, 1, c->n});
      expect_gemm(target(), GroupedMatmul{.out_dtype = kF32}, with_factors(random, in), 1e-5, common);
    }
  }
}

// The GPU engines hold a few k-tiles of 64 in a pipeline.
TEST_P(Gemm, EndsAtAnyStageOfThePipeline) {
  Random random(17);
  for (int64_t k_tiles = 1; k_tiles <= 9; ++k_tiles) {
    for (const int64_t k : {64 * k_tiles - 56, 64 * k_tiles})
      expect_gemm(target(), GroupedMatmul{}, inputs_for(random, {{9, 130}, 24, k}, kBf16), tolerance(kBf16), true);
  }
}

TEST_P(Gemm, TakesEachFactorAlone) {
  Random random(2);
  const Inputs plain = inputs_for(random, {{9, 30}, 24, 64}, kBf16), full = with_factors(random, plain);
  for (const auto factor : {&Inputs::prob, &Inputs::alpha, &Inputs::row_scale, &Inputs::bias}) {
    Inputs in = plain;
    in.*factor = full.*factor;
    expect_gemm(target(), GroupedMatmul{}, in, tolerance(kBf16), true);
  }
}

TEST_P(Gemm, DenseIsOneGroup) {
  Random random(3);
  for (const int64_t rows : {1, 333}) {
    expect_gemm(target(), Matmul{},
                {.x = random.normal(kBf16, {rows, 72}),
                 .w = random.normal(kBf16, {520, 72}),
                 .alpha = Array::of(kF32, {0.5}),
                 .bias = random.normal(kF32, {520})},
                tolerance(kBf16), true);
  }
}

// A matrix is quantised in blocks of 1 x 128, and an expert in blocks of 128 x 128.
TEST_P(Gemm, DenseTakesFp8Blocks) {
  Random random(16);
  const Matmul op{Format::fp8_block, Format::fp8_block, kF32};
  for (const int64_t rows : {1, 333}) {
    const auto x = encoded(random.normal(kBf16, {rows, 1168}), Format::fp8_block),
               matrix = encoded(random.normal(kBf16, {264, 1168}), Format::fp8_block),
               expert = encoded(random.normal(kBf16, {1, 264, 1168}), Format::fp8_block);
    InputArrays<Matmul> in{.x = x.data, .w = matrix.data, .x_scales = x.scales, .w_scales = matrix.scales};
    expect_gemm(target(), op, in, 2e-3, true);
    in.w = expert.data.viewed({264, 1168}, {1168, 1});
    in.w_scales = expert.scales.viewed({3, 10}, {10, 1});
    expect_gemm(target(), op, in, 2e-3, true);
  }
}

// The padding of swizzled scales becomes NaN.
void spoil_padding(const Array& scales, int64_t rows, int64_t columns) {
  const int64_t across = scales.shape[-2], each = scales.shape[-3] * across * 512;
  for (int64_t i = 0; i < scales.elements(); ++i) {
    const int64_t row = i % each / 512 / across * 128 + i % 16 / 4 * 32 + i % 512 / 16,
                  column = i / 512 % across * 4 + i % 4;
    if (row >= rows || column >= columns) host::store(scales, i, scales.dtype == kF32 ? kNan : 255);
  }
}

void expect_scaled_gemm(const Target& target, Inputs in, Format x_format, Format w_format, ScaleLayout layout,
                        bool on_own_engine) {
  SCOPED_TRACE(concat(name(x_format), " x ", name(w_format), " ", name(layout)));
  const auto x = encoded(in.x, x_format, layout), w = encoded(in.w, w_format, layout);
  if (w.scales && layout == ScaleLayout::swizzled && w_format != Format::fp8_block) {
    spoil_padding(w.scales, in.w.shape[1], matmul::blocks_of(in.w.shape[2], matmul::encoding_of(w_format).block()));
  }
  std::tie(in.x, in.x_scales, in.x_norm, in.w, in.w_scales, in.w_norm) =
      std::tie(x.data, x.scales, x.norm, w.data, w.scales, w.norm);
  const bool rounds = x_format == Format::fp8_block || w_format == Format::fp8_block;
  expect_gemm(target, GroupedMatmul{x_format, w_format, kF32}, in, rounds ? 2e-3 : 1e-4, on_own_engine);
}

TEST_P(Gemm, OfBlockScaledOperandsIsThatOfTheirValues) {
  allow_fallback({kOddResult});
  Random random(4);
  for (const Format format : kFormats) {
    for (const Case* c : {&kTall, &kShort, &kDeep, &kOdd}) {
      const Inputs in = with_factors(random, inputs_for(random, *c, kBf16));
      expect_scaled_gemm(target(), in, format, format, ScaleLayout::row_major, c != &kOdd);
    }
  }
}

TEST_P(Gemm, OfFp8BlocksWithManyRowsForEachExpert) {
  Random random(10);
  expect_scaled_gemm(target(), inputs_for(random, {{1100, 31}, 136, 272}, kBf16), Format::fp8_block, Format::fp8_block,
                     ScaleLayout::row_major, true);
  // `hopper` stages 16-bit results in another way. float16 leaves the bound as it is.
  Inputs in = inputs_for(random, {{1100, 31}, 136, 1296}, kBf16);
  const auto x = encoded(in.x, Format::fp8_block, ScaleLayout::row_major),
             w = encoded(in.w, Format::fp8_block, ScaleLayout::row_major);
  std::tie(in.x, in.x_scales, in.w, in.w_scales) = std::tie(x.data, x.scales, w.data, w.scales);
  expect_gemm(target(), GroupedMatmul{Format::fp8_block, Format::fp8_block, DType::float16}, in, 2e-3, true);
}

// The tiles of one expert then make several bands.
TEST_P(Gemm, WithThousandsOfRowsForEachExpert) {
  Random random(14);
  const Inputs in = with_factors(random, inputs_for(random, {{4300, 70}, 264, 64}, kBf16));
  expect_gemm(target(), GroupedMatmul{}, in, tolerance(kBf16), true);
  expect_scaled_gemm(target(), in, Format::mxfp8, Format::nvfp4, ScaleLayout::swizzled, true);
  expect_scaled_gemm(target(), in, Format::fp8_block, Format::fp8_block, ScaleLayout::row_major, true);
}

TEST_P(Gemm, OfFourBitWeightsWithFewRowsForEachExpert) {
  Random random(11);
  for (const Format format : {Format::nvfp4, Format::nvfp4_e5m3, Format::mxfp4}) {
    for (const int64_t k : {64, 512, 1472}) {
      const Inputs in = with_factors(random, inputs_for(random, {{1, 0, 37, 2, 16, 0, 3}, 264, k}, kBf16));
      expect_scaled_gemm(target(), in, Format::none, format, k == 512 ? ScaleLayout::swizzled : ScaleLayout::row_major,
                         true);
    }
  }
}

// `hopper` reads the scales of several k-tiles at once if each row has whole vectors of them.
TEST_P(Gemm, OfNarrowWeightsWithLongRowsOfScales) {
  Random random(17);
  for (const Format format : {Format::nvfp4, Format::mxfp4, Format::mxfp8}) {
    Inputs in = inputs_for(random, {{170, 3}, 136, format == Format::nvfp4 ? 512 : 1024}, kBf16);
    expect_scaled_gemm(target(), in, Format::none, format, ScaleLayout::row_major, true);
  }
}

// `hopper` drops such a result from the L2 cache once it is summed. Some rows are summed twice.
TEST_P(Gemm, WhoseRowsAreOnlyCombined) {
  if (target().device.type != DeviceType::cuda) GTEST_SKIP() << "only a GPU has that kernel";
  Random random(18);
  const Arrays inputs{{"x", random.normal(kBf16, {3100, 8})},
                      {"w", random.normal(kBf16, {2, 2056, 8})},
                      {"offsets", offsets_of({1000, 2000})},
                      {"rows", Array::generate(DType::int32, {40, 2}, [](int64_t i) { return i % 70 * 45.0 - 1; })}};
  const auto build = [](bool keeps_rows) -> Builder {
    return [=](Graph& graph, Values& in) {
      const Value rows = graph.add(GroupedMatmul{}, {in["x"], in["w"], in["offsets"]});
      Values out{{"y", graph.add(Combine{}, {rows, in["rows"]})}};
      if (keeps_rows) out["kept"] = rows;
      return out;
    };
  };
  Execution fused(target(), build(false), inputs);
  EXPECT_EQ(fused.plan().steps().size() == 1, target().is("hopper"));
  EXPECT_TRUE(same_bits(fused.run().at("y"), Execution(target(), build(true), inputs).run().at("y")));
}

// Rows of `tokens`, with some that are out of range.
Array random_rows(Random& random, DType dtype, int64_t count, int64_t tokens) {
  return Array::generate(dtype, {count}, [&](int64_t i) {
    return i == 3 && dtype == DType::int64 ? 0x1p32 : static_cast<double>(random.integer(-1, tokens));
  });
}

TEST_P(Gemm, GathersItsRows) {
  allow_fallback({kOddResult});
  Random random(12);
  const Case few{{1, 0, 20, 2, 0}, 136, 576}, many{{1100, 31}, 136, 272};
  for (const Case* c : {&kTall, &kShort, &kOdd, &few, &many}) {
    Inputs in = with_factors(random, inputs_for(random, *c, kBf16));
    in.x_rows = random_rows(random, c == &kShort ? DType::int64 : DType::int32, in.x.shape[0], 50);
    in.x = random.normal(kBf16, {50, c->k});
    const bool common = c != &kOdd;
    expect_gemm(target(), GroupedMatmul{}, in, tolerance(kBf16), common);
    expect_scaled_gemm(target(), in, Format::fp8_block, Format::fp8_block, ScaleLayout::row_major, common);
    expect_scaled_gemm(target(), in, c == &few ? Format::none : Format::mxfp8, Format::nvfp4, ScaleLayout::row_major,
                       common);
    in.w = in.w.with_strides({c->n * c->k, 1, c->n});
    expect_gemm(target(), GroupedMatmul{}, in, tolerance(kBf16), common);
  }
}

TEST_P(Gemm, WeightGradientGathersEitherOperand) {
  allow_fallback({kFloat32Gemm, kOddResult});
  Random random(13);
  for (const auto& [n, k] : {std::pair(328, 136), {40, 576}, {67, 46}}) {
    for (const DType dtype : {kBf16, kF16, kF32}) {
      const Array offsets = offsets_of({70, 0, 1, 330}), rows = random_rows(random, DType::int32, 410, 50);
      const Array tokens = random.normal(dtype, {50, n}), sorted = spoil_rows(random.normal(dtype, {410, k}), 401);
      const GroupedMatmulWgrad op{.out_dtype = dtype == kF16 ? kF32 : dtype};
      const bool common = n != 67 && dtype != kF32;
      expect_gemm(target(), op, {.dy = tokens, .x = sorted, .offsets = offsets, .dy_rows = rows}, tolerance(dtype),
                  common);
      expect_gemm(target(), op, {.dy = sorted, .x = tokens, .offsets = offsets, .x_rows = rows}, tolerance(dtype),
                  common);
    }
  }
}

TEST_P(Gemm, TakesAnyPairing) {
  allow_fallback({kFloat32Gemm, "it pairs block-scaled operands only", "it takes fp8_block only"});
  Random random(5);
  for (const Format format : kFormats) {
    for (const DType dtype : {kBf16, kF16, kF32}) {
      const Inputs in = inputs_for(random, {{20, 0, 31}, 136, dtype == kF16 ? 168 : 192}, dtype);
      const bool common = dtype == kBf16 && format != Format::fp8_block;
      expect_scaled_gemm(target(), in, Format::none, format, ScaleLayout::swizzled, common);
      expect_scaled_gemm(target(), in, format, Format::none, ScaleLayout::swizzled, common);
    }
    expect_scaled_gemm(target(), inputs_for(random, {{40, 3}, 24, 104}, kBf16), Format::mxfp8, format,
                       ScaleLayout::row_major, format != Format::fp8_block);
  }
}

TEST_P(Gemm, ReadsAndWritesViews) {
  allow_fallback({"TMA needs operands", kOddResult});
  Random random(6);
  for (int round = 0; round < 14; ++round) {
    const Format format = round % 7 == 6 ? Format::none : kFormats[round % 7];
    Inputs in = with_factors(
        random, inputs_for(random, {{9, 0, 40}, random.integer(1, 140), 2 * random.integer(1, 80)}, kBf16));
    const auto w = encoded(in.w, format);
    std::tie(in.w, in.w_scales, in.w_norm) = std::tie(w.data, w.scales, w.norm);
    const GroupedMatmul op{.w_format = format, .out_dtype = kF32};
    const Array expected = run(reference(), op, in).y, y = random.scattered(expected.map([](double) { return kNan; }));
    run(target(), op, scattered(random, in), {y});
    EXPECT_LT(relative_error(y, expected), format == Format::fp8_block ? 2e-3 : 1e-5) << round;
  }
  Inputs in = inputs_for(random, {{9, 40}, 64, 128}, kBf16);
  in.w = in.w.viewed(in.w.shape, {0, 128, 1});
  in.x = in.x.viewed(in.x.shape, {0, 1});
  expect_gemm(target(), GroupedMatmul{}, in, tolerance(kBf16));
}

InputArrays<GroupedMatmulWgrad> wgrad_inputs(Random& random, const Case& c, DType dtype) {
  const Inputs in = inputs_for(random, c, dtype);
  return {spoil_rows(random.normal(dtype, {in.x.shape[0], c.n}), in.x.shape[0] - 19), in.x, in.offsets};
}

TEST_P(Gemm, WeightGradientMatchesTheReference) {
  allow_fallback({kFloat32Gemm, kOddResult});
  Random random(7);
  const Case wide{{70, 9}, 2312, 264};
  for (const Case* c : {&kTall, &kShort, &wide, &kOdd}) {
    for (const DType dtype : {kBf16, kF16, kF32}) {
      auto in = wgrad_inputs(random, *c, dtype);
      expect_gemm(target(), GroupedMatmulWgrad{}, in, tolerance(dtype), c != &kOdd && dtype != kF32);
      if (c == &kOdd) expect_gemm(target(), GroupedMatmulWgrad{}, scattered(random, in), tolerance(dtype));
    }
  }
}

// The sums are past float16's range, and the empty expert's alpha is NaN.
TEST_P(Gemm, WeightGradientIsRoundedAfterAlpha) {
  Random random(19);
  InputArrays<GroupedMatmulWgrad> in{random.normal(kF16, {75, 200}, 200), random.normal(kF16, {75, 72}, 200),
                                     offsets_of({70, 0, 5})};
  in.alpha = Array::of(kBf16, {0.001, kNan, -0.002});
  expect_gemm(target(), GroupedMatmulWgrad{}, in, tolerance(kF16), true);
}

TEST_P(Gemm, WeightGradientAccumulates) {
  Random random(8);
  auto in = wgrad_inputs(random, {{70, 0, 5}, 200, 264}, kBf16);
  auto expected = in;
  in.accumulator = random.normal(kF32, {3, 200, 264});
  expected.accumulator = in.accumulator.to(kF32);
  run(reference(), GroupedMatmulWgrad{}, expected);
  run(target(), GroupedMatmulWgrad{}, in);
  EXPECT_LT(relative_error(in.accumulator, expected.accumulator), 1e-5);
  EXPECT_TRUE(same_bits(in.accumulator.slice(0, 1, 2), expected.accumulator.slice(0, 1, 2)));
}

TEST_P(Gemm, WeightGradientTakesOperandsQuantisedAlongTokens) {
  Random random(9);
  const auto in = wgrad_inputs(random, {{70, 0, 5, 129}, 72, 40}, kBf16);
  for (const Format format : kFormats) {
    const Quantize along_tokens{format, format == Format::mxfp4 ? ScaleLayout::swizzled : ScaleLayout::row_major,
                                Axis::tokens};
    const auto dy = run(reference(), along_tokens, {in.dy, {}, in.offsets}),
               x = run(reference(), along_tokens, {in.x, {}, in.offsets});
    expect_gemm(target(), GroupedMatmulWgrad{format, format, kF32},
                {dy.data, x.data, x.padded_offsets, dy.scales, dy.norm, x.scales, x.norm},
                format == Format::fp8_block ? 2e-3 : 1e-4, true);
  }
}

TEST_P(Gemm, WeightGradientInFp8HasSeveralTilesAndAccumulates) {
  Random random(18);
  const auto given = wgrad_inputs(random, {{300, 0, 5}, 328, 264}, kBf16);
  const Quantize along_tokens{.format = Format::fp8_block, .axis = Axis::tokens};
  // The rows of both operands differ in size, so that a scale in the wrong place shows.
  const auto quantized = [&](const Array& x) {
    const std::vector<double> values = x.values();
    const Array varied = Array::generate(
        kBf16, x.shape, [&](int64_t i) { return values[i] * static_cast<double>(1 + i % x.shape[1] % 7); });
    return run(reference(), along_tokens, {varied, {}, given.offsets});
  };
  const auto dy = quantized(given.dy), x = quantized(given.x);
  InputArrays<GroupedMatmulWgrad> in{
      .dy = dy.data, .x = x.data, .offsets = x.padded_offsets, .dy_scales = dy.scales, .x_scales = x.scales};
  const GroupedMatmulWgrad op{Format::fp8_block, Format::fp8_block};
  expect_gemm(target(), op, in, tolerance(kBf16), true);
  auto expected = in;
  in.accumulator = random.normal(kF32, {3, 328, 264}, 100);
  expected.accumulator = in.accumulator.to(kF32);
  run(reference(), op, expected);
  run(target(), op, in);
  EXPECT_LT(relative_error(in.accumulator, expected.accumulator), 2e-3);
}

TEST_P(Gemm, WeightGradientGathersOneOperandBesideAQuantisedOne) {
  Random random(15);
  const auto q = run(reference(), Quantize{Format::mxfp8, ScaleLayout::row_major, Axis::tokens},
                     {random.normal(kBf16, {204, 72}), {}, offsets_of({70, 0, 5, 129})});
  const Array rows = random_rows(random, DType::int32, q.data.shape[0], 50), tokens = random.normal(kBf16, {50, 40});
  expect_gemm(target(), GroupedMatmulWgrad{Format::mxfp8, Format::none, kF32},
              {.dy = q.data, .x = tokens, .offsets = q.padded_offsets, .dy_scales = q.scales, .x_rows = rows}, 1e-4,
              true);
  expect_gemm(target(), GroupedMatmulWgrad{Format::none, Format::mxfp8, kF32},
              {.dy = tokens, .x = q.data, .offsets = q.padded_offsets, .x_scales = q.scales, .dy_rows = rows}, 1e-4,
              true);
}

}  // namespace
}  // namespace verglas::test
