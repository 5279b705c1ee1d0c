#include "matmul/support.h"

namespace verglas::test {
namespace {

VERGLAS_ON_ALL_TARGETS(Quantizer);

// Blocks of very different sizes, some of them zero.
Array varied(Random& random, DType dtype, const Dims& shape) {
  const std::vector<double> values = random.normal(kF32, shape).values();
  return Array::generate(dtype, shape, [&](int64_t i) {
    return i / 160 % 11 == 5 ? 0 : std::ldexp(values[i], static_cast<int>(i / 48 % 17) - 9);
  });
}

void expect_reference_bytes(const Target& target, const Quantize& op, const InputArrays<Quantize>& in) {
  SCOPED_TRACE(concat(name(op.format), " ", name(op.scale_layout), " ", in.x));
  const auto expected = run(reference(), op, in);
  expect_same_bits(run(target, op, in), expected);
  const Dequantize back{op.format, kF32, op.axis};
  const InputArrays<Dequantize> q{expected.data, expected.scales, in.norm ? in.norm : expected.norm};
  const auto finite = [](double x) { return std::isnan(x) ? 1 : x; };
  EXPECT_LT(relative_error(run(target, back, q).y.map(finite), run(reference(), back, q).y.map(finite)), 2e-7);
}

TEST_P(Quantizer, GivesTheReferenceBytes) {
  Random random(1);
  int turn = 0;
  for (const Format format : kFormats) {
    for (const Dims& shape : {Dims{131, 576}, Dims{5, 2880}, Dims{7, 40}, Dims{3, 2}, Dims{2, 130, 192}, Dims{3, 5, 22},
                              Dims{0, 32}, Dims{4, 0}}) {
      for (const ScaleLayout layout : {ScaleLayout::row_major, ScaleLayout::swizzled}) {
        expect_reference_bytes(target(), {format, layout},
                               {varied(random, std::array{kBf16, kF16, kF32}[turn++ % 3], shape)});
      }
    }
  }
}

TEST_P(Quantizer, GivesTheReferenceBytesAlongTokens) {
  Random random(2);
  for (const Format format : kFormats) {
    for (const int64_t features : {72, 5}) {
      const Array x = spoil_rows(varied(random, kBf16, {300, features}), 290);
      const ScaleLayout layout = features == 5 ? ScaleLayout::swizzled : ScaleLayout::row_major;
      expect_reference_bytes(target(), {format, layout, Axis::tokens},
                             {x, {}, offsets_of({0, 1, 128, 0, 161}, features == 5 ? DType::int64 : DType::int32)});
      expect_reference_bytes(target(), {format, layout, Axis::tokens}, {x.slice(0, 0, 77)});
    }
  }
}

TEST_P(Quantizer, PadsEachExpertToWholeBlocks) {
  const auto q = run(target(), Quantize{Format::mxfp8, {}, Axis::tokens},
                     {Array::full(kBf16, {40, 8}, 1), {}, offsets_of({1, 0, 33})});
  EXPECT_EQ(q.padded_offsets.values(), (std::vector<double>{32, 32, 96}));
  const Array y = run(target(), Dequantize{Format::mxfp8, kF32, Axis::tokens}, {q.data, q.scales}).y;
  EXPECT_TRUE(same_bits(
      y, Array::generate(kF32, {160, 8}, [](int64_t i) { return i / 8 == 0 || (i / 8 >= 32 && i / 8 < 65); })));
}

TEST_P(Quantizer, KeepsNanAndInfinityInTheirBlocks) {
  Random random(3);
  for (const Format format : kFormats) {
    const Array x = random.normal(kBf16, {4, 256});
    x.put(kNan, 0, 3);
    x.put(-kInf, 2, 255);
    expect_reference_bytes(target(), {format}, {x});
    const auto q = run(target(), Quantize{format}, {x});
    const std::vector<double> y = run(target(), Dequantize{format, kF32}, {q.data, q.scales, q.norm}).y.values();
    EXPECT_EQ(std::ranges::count_if(y, [](double value) { return !std::isfinite(value); }),
              2 * matmul::encoding_of(format).block());
  }
}

// A GPU divides 16-bit values in fewer steps. A row has every mantissa of bfloat16, below its first value, which is the
// largest of the block.
TEST_P(Quantizer, RoundsEveryQuotientOfTwoBfloat16sToFp8) {
  for (const int exponent : {0, -70, -120, 100}) {
    const auto value = [&](int64_t row, int64_t i) {
      const int64_t mantissa = i == 0 ? row % 128 : (i + row / 128) % 128;
      const double magnitude =
          std::ldexp(128 + mantissa, exponent - (i == 0 ? 0 : std::array{1, 2, 17, 40}[row / 128]));
      return i == 5 && row % 2 == 0 ? -0.0 : i % 3 == 0 ? -magnitude : magnitude;
    };
    const Array x = Array::generate(kBf16, {512, 128}, [&](int64_t i) { return value(i / 128, i % 128); });
    const Array turned = Array::generate(kBf16, {128, 512}, [&](int64_t i) { return value(i % 512, i / 512); });
    expect_same_bits(run(target(), Quantize{Format::fp8_block}, {x}), encoded(x, Format::fp8_block));
    const Quantize along_tokens{.format = Format::fp8_block, .axis = Axis::tokens};
    expect_same_bits(run(target(), along_tokens, {turned}), run(reference(), along_tokens, {turned}));
  }
}

TEST_P(Quantizer, TakesExtremeMagnitudes) {
  Random random(4);
  for (const Format format : kFormats) {
    for (const double deviation : {0.0, 1e-42, 1e-37, 1e-30, 1e37}) {
      const Array x = random.normal(kF32, {3, 128}).map([&](double value) { return value * deviation; });
      SCOPED_TRACE(concat(name(format), " ", deviation));
      expect_same_bits(run(target(), Quantize{format}, {x}), encoded(x, format));
    }
  }
}

TEST_P(Quantizer, FindsTheNormFromValidRowsOnly) {
  const Array x = Array::full(kBf16, {6, 32}, 2);
  x.put(1e9, 5, 0);
  x.put(kInf, 0, 0);
  EXPECT_EQ(run(target(), Quantize{Format::nvfp4}, {x, {}, offsets_of({2, 3})}).norm.at(0), 6 * 448 / 2);
  expect_reference_bytes(target(), {Format::nvfp4_e5m3}, {x, Array::of(kF32, {0.37}), offsets_of({2, 3})});
}

TEST_P(Quantizer, ReadsAndWritesViews) {
  Random random(5);
  for (const Format format : kFormats) {
    for (const Quantize& op :
         {Quantize{format}, Quantize{format, ScaleLayout::swizzled}, Quantize{format, {}, Axis::tokens}}) {
      const InputArrays<Quantize> in{varied(random, kBf16, {37, 160}), {}, offsets_of({20, 9})};
      const auto expected = run(reference(), op, in);
      auto into = scattered(random, expected);
      for (const Array& x : {into.data, into.scales}) host::fill(x, 77);
      expect_same_bits(run(target(), op, scattered(random, in), into), expected);
      const Dequantize back{format, kF32, op.axis};
      EXPECT_TRUE(same_bits(run(target(), back, {into.data, into.scales, into.norm}).y,
                            run(target(), back, {expected.data, expected.scales, expected.norm}).y));
    }
  }
}

TEST_P(Quantizer, FindsEachExpertsAmax) {
  Random random(6);
  const Array x = spoil_rows(varied(random, kBf16, {50, 4200}), 45);
  x.put(kInf, 3, 3);
  for (const InputArrays<Amax>& in :
       {InputArrays<Amax>{x, offsets_of({0, 7, 0, 37, 1})}, {x}, {varied(random, kF32, {3, 4, 5})}}) {
    expect_same_bits(run(target(), Amax{}, in), run(reference(), Amax{}, in));
  }
}

TEST(SwizzledScales, LieWhereBlackwellLibrariesPutThem) {
  Random random(7);
  const Array x = varied(random, kBf16, {200, 96});
  const Array plain = encoded(x, Format::nvfp4).scales;
  const std::vector<double> bytes = encoded(x, Format::nvfp4, ScaleLayout::swizzled).scales.values();
  ASSERT_EQ(bytes.size(), 256 * 8);
  for (int r = 0; r < 200; ++r) {
    for (int c = 0; c < 6; ++c)
      ASSERT_EQ(bytes[(r / 128 * 2 + c / 4) * 512 + r % 32 * 16 + r % 128 / 32 * 4 + c % 4], plain.at(r, c));
  }
}

}  // namespace
}  // namespace verglas::test
