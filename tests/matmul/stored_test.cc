#include "matmul/stored.h"

#include "support/compare.h"

namespace verglas::test {
namespace {

VERGLAS_ON_ALL_TARGETS(Stored);

TEST_P(Stored, Int4IsSymmetricAndRoundsToEven) {
  const Array x = Array::of(kF32, {14, -14, 1, 3, -5, 0, 0, 0, 0, 0, 0, 0, 1, kInf, 2, 3, 4, 5}).viewed({3, 6}, {6, 1});
  const auto q = run(target(), Quantize{Format::int4}, {x});
  EXPECT_THAT(q.data.values(), testing::ElementsAre(0x1F, 0xA8, 0x86, 0x88, 0x88, 0x88, 0x88, 0x88, 0x88));
  EXPECT_THAT(q.scales.values(), testing::ElementsAre(2, 0, testing::IsNan()));
}

TEST_P(Stored, Int4HasTheReferenceBytes) {
  Random random(1);
  for (const Dims& shape : {Dims{9, 400}, Dims{2, 5, 22}}) {
    const InputArrays<Quantize> in{random.normal(shape.size() == 2 ? kBf16 : kF32, shape)};
    expect_same_bits(run(target(), Quantize{Format::int4}, in), run(reference(), Quantize{Format::int4}, in));
  }
}

TEST_P(Stored, TransposedWeightsHaveTheReferenceBytesInFp8) {
  Random random(2);
  for (const DType dtype : {kBf16, kF16}) {
    const Array w = random.normal(dtype, {2, 144, 264});
    w.put(kNan, 1, 130, 3);
    const InputArrays<Quantize> in{w.transposed(1, 2)};
    expect_same_bits(run(target(), Quantize{Format::fp8_block}, in), run(reference(), Quantize{Format::fp8_block}, in));
  }
}

// From the definition in quantize.h.
double value_of(const Layout& layout, const InputArrays<Dequantize>& w, int64_t e, int64_t n, int64_t k) {
  using namespace matmul;
  const Encoding encoding = encoding_of(layout.format);
  const int64_t length = layout.scales == DType::none ? encoding.block() : layout.length;
  const int64_t row = layout.height == 0 ? 0 : n / layout.height, block = length == 0 ? 0 : k / length;
  const auto byte = [](const Array& x, int64_t i, int64_t j, int64_t l) -> uint32_t {
    return x.as<uint8_t>()[i * x.strides[0] + j * x.strides[1] + l];
  };
  const uint32_t code = encoding.packing() == 0 ? byte(w.data, e, n, k) : byte(w.data, e, n, k / 2) >> k % 2 * 4 & 15;
  const double element = w.zeros ? code - w.zeros.at(e, row, block) : decode(encoding.data, code);
  const Number scale_type = layout.scales == DType::uint8 ? Number::e8m0 : encoding.scale;
  const double scale =
      size_of(w.scales.dtype) > 1 ? w.scales.at(e, row, block) : decode(scale_type, byte(w.scales, e, row, block));
  return element * scale / (!w.norm ? 1 : w.norm.rank() == 1 ? w.norm.at(e) : w.norm.at(e, 2 * n / w.data.shape[1]));
}

TEST_P(Stored, EachLayoutHasItsValues) {
  Random random(3);
  for (const Layout& layout : kStoredLayouts) {
    const auto w = stored_weights(random, layout, {2, 136, 160});
    const Array expected = Array::generate(
        kF32, {2, 136, 160}, [&](int64_t i) { return value_of(layout, w, i / 160 / 136, i / 160 % 136, i % 160); });
    for (const auto& in : {w, scattered(random, w)}) {
      EXPECT_LT(relative_error(run(target(), Dequantize{layout.format, kF32}, in).y, expected), 2e-7) << layout;
    }
  }
}

// With few rows and with many, `hopper` has different kernels. A GPU may round the weights and their scales to x's
// dtype.
TEST_P(Stored, EachLayoutIsMultipliedOnTheTunedKernels) {
  Random random(4);
  const bool is_gpu = target().device.type == DeviceType::cuda;
  for (const Layout& layout : kStoredLayouts) {
    for (const auto& counts : {std::vector<double>{1, 0, 21}, {3, 50, 0, 9}, {170, 0, 100}, {400}}) {
      const int64_t k = counts.size() == 3 ? 288 : 448, rows = static_cast<int64_t>(offsets_of(counts).values().back());
      if (rows > 22 && !is_gpu) continue;
      const auto w = stored_weights(random, layout, {std::ssize(counts), 264, k});
      for (const DType dtype : {kBf16, kF16}) {
        const InputArrays<GroupedMatmul> in{.x = spoil_rows(random.normal(dtype, {rows + 3, k}), rows),
                                            .w = w.data,
                                            .offsets = offsets_of(counts),
                                            .w_scales = w.scales,
                                            .w_norm = w.norm,
                                            .bias = random.normal(kF32, {std::ssize(counts), 264}),
                                            .w_zeros = w.zeros};
        const Array expected = run(reference(), GroupedMatmul{Format::none, layout.format, kF32}, in).y;
        EXPECT_LT(relative_error(run(target(), GroupedMatmul{.w_format = layout.format}, in).y, expected),
                  1.5 * tolerance(dtype))
            << layout << ", " << in.x;
      }
    }
  }
}

TEST_P(Stored, Fp8TensorCoresTakeAnyScalesOfWholeKTiles) {
  Random random(5);
  const auto x = encoded(random.normal(kBf16, {40, 272}), Format::fp8_block);
  for (const Layout& layout : {Layout{Format::fp8_block, kBf16, 128, 128},
                               {Format::fp8_block, DType::uint8, 64, 128},
                               {Format::fp8_block, kF16, 0, 0},
                               {Format::fp8_block, kBf16, 1, 128},
                               {Format::fp8_block, DType::uint8, 32, 128},
                               {Format::fp8_block, kF32, 1, 0}}) {
    const auto w = stored_weights(random, layout, {2, 200, 272});
    const GroupedMatmul op{Format::fp8_block, Format::fp8_block, kF32};
    const InputArrays<GroupedMatmul> in{
        .x = x.data, .w = w.data, .offsets = offsets_of({9, 31}), .x_scales = x.scales, .w_scales = w.scales};
    EXPECT_LT(relative_error(run(target(), op, in).y, run(reference(), op, in).y), 2e-3) << layout;
  }
}

// The activations are quantised for these weights. The gates end inside a tile.
TEST_P(Stored, ALayerOfManyTokensTakesFp8ScalesForEachRow) {
  Random random(7);
  const Layout layout{Format::fp8_block, kF32, 1, 128};
  const auto up = stored_weights(random, layout, {2, 192, 272}), down = stored_weights(random, layout, {2, 272, 96});
  const Moe op{.gate_up_format = layout.format, .down_format = layout.format};
  const InputArrays<Moe> in{
      .x = random.normal(kBf16, {170, 272}),
      .topk_indices = Array::generate(DType::int32, {170, 2}, [](int64_t i) { return i % 5 == 0; }),
      .topk_weights = random.uniform(kF32, {170, 2}, 0, 1),
      .gate_up = up.data,
      .down = down.data,
      .gate_up_scales = up.scales,
      .down_scales = down.scales};
  // Rounding c moves some of the activations to the next code of E4M3.
  EXPECT_LT(relative_error(run(target(), op, in).y, run(reference(), op, in).y), 0.02);
}

TEST(StoredChecks, NameTheRule) {
  Random random(6);
  const auto w = stored_weights(random, {Format::int4, kBf16, 1, 32, true}, {2, 6, 256});
  const Dequantize int4{Format::int4};
  expect_refused(int4, {w.data, w.scales.slice(2, 0, 3)},
                 "it must be [2, 6, 2], or that of blocks of 32, of 64 or of a whole axis");
  expect_refused(int4, {w.data, w.scales.slice(1, 0, 1)}, "scales has shape [2, 1, 8]");
  expect_refused<InvalidDType>(int4, {w.data, w.zeros}, "scales has dtype uint8");
  expect_refused(int4, {w.data, w.scales, {}, w.zeros.slice(2, 0, 4)}, "zeros has shape [2, 6, 4]");
  expect_refused(Dequantize{Format::mxfp4}, {w.data, w.zeros, {}, w.zeros},
                 "zeros must not be given unless the format is int4");
  expect_refused(Quantize{Format::int4, ScaleLayout::swizzled}, {random.normal(kF32, {2, 8})},
                 "int4 has only row_major scales");
  const auto odd = stored_weights(random, {Format::nvfp4, {}, 1, 16, true}, {2, 5, 32});
  expect_refused(Dequantize{Format::nvfp4}, odd, "one for each half of an expert's rows, but data has 5 rows");
}

}  // namespace
}  // namespace verglas::test
