#include <gmock/gmock.h>

#include "matmul/chains.h"
#include "ops/matmul/row_tiles.h"

namespace verglas::test {
namespace {

VERGLAS_ON_ALL_TARGETS(HardGemm);

void expect_both_gemms(const Target& target, const Array& x, const Array& w, const Array& dy, const Array& offsets) {
  SCOPED_TRACE(concat(x, " ", w));
  const InputArrays<GroupedMatmul> in{
      .x = x, .w = w, .offsets = offsets, .bias = Array::full(kF32, {w.shape[0], w.shape[1]}, 0.25)};
  const GroupedMatmul forward{.out_dtype = kF32};
  EXPECT_LT(relative_error(run(target, forward, in).y, run(reference(), forward, in).y), 1e-5);
  const GroupedMatmulWgrad wgrad{.out_dtype = kF32};
  EXPECT_LT(relative_error(run(target, wgrad, {dy, x, offsets}).dw, run(reference(), wgrad, {dy, x, offsets}).dw),
            1e-5);
}

TEST_P(HardGemm, NothingToDo) {
  allow_fallback({kEmptyGemm});
  Random random(1);
  for (const auto& [rows, n, k, middle] :
       {std::array{8, 16, 32, 8}, {8, 16, 32, 0}, {0, 16, 32, 0}, {8, 0, 32, 8}, {8, 16, 0, 8}}) {
    expect_both_gemms(target(), random.normal(kBf16, {rows, k}), random.normal(kBf16, {3, n, k}),
                      random.normal(kBf16, {rows, n}), offsets_of({0, static_cast<double>(middle), 0}));
  }
}

TEST_P(HardGemm, TheMostExperts) {
  Random random(2);
  std::vector<double> counts(kMaxExperts);
  for (double& count : counts) count = static_cast<double>(random.integer(0, 3));
  for (const int64_t n : {8, 264}) {
    expect_both_gemms(target(), random.normal(kBf16, {3072, 16}), random.normal(kBf16, {kMaxExperts, n, 16}),
                      random.normal(kBf16, {3072, n}), offsets_of(counts, DType::int64));
  }
}

TEST_P(HardGemm, NanInOneExpertStaysThere) {
  Random random(3);
  const Array x = random.normal(kBf16, {100, 64}), w = random.normal(kBf16, {3, 48, 64}),
              dy = random.normal(kBf16, {100, 48});
  const Array offsets = offsets_of({30, 5, 65});
  const auto results = [&] {
    return std::pair(run(target(), GroupedMatmul{}, {x, w, offsets}).y,
                     run(target(), GroupedMatmulWgrad{}, {dy, x, offsets}).dw);
  };
  const auto [clean_y, clean_dw] = results();
  for (const Array& part : {x.slice(0, 30, 35), dy.slice(0, 30, 35), w.slice(0, 1, 2)}) host::fill(part, kNan);
  const auto [y, dw] = results();
  for (const auto& [begin, end, e] : {std::array{0, 30, 0}, {35, 100, 2}}) {
    EXPECT_TRUE(same_bits(y.slice(0, begin, end), clean_y.slice(0, begin, end)));
    EXPECT_TRUE(same_bits(dw.slice(0, e, e + 1), clean_dw.slice(0, e, e + 1)));
  }
}

TEST_P(HardGemm, AnInfinityStaysOne) {
  allow_fallback({kFloat32Gemm});
  for (const DType dtype : {kBf16, kF32}) {
    const Array x = Array::generate(dtype, {2, 8}, [](int64_t i) { return i == 3 ? -kInf : 1; });
    const Array w = Array::generate(dtype, {1, 8, 8}, [](int64_t /*i*/) { return 0.5; });
    const Array expected = Array::generate(dtype, {2, 8}, [](int64_t i) { return i < 8 ? -kInf : 4; });
    EXPECT_EQ(run(target(), GroupedMatmul{}, {x, w, offsets_of({2})}).y.values(), expected.values()) << name_of(dtype);
  }
}

constexpr int64_t kFar = int64_t{1} << 30;

TEST_P(HardGemm, RowsPastFourBillionElements) {
  Random random(4);
  const Array x = random.normal(kBf16, {5, 64}).with_strides({kFar, 1});
  const Array w = random.normal(kBf16, {2, 32, 64}), offsets = offsets_of({1, 4});
  expect_both_gemms(target(), x, w, random.normal(kBf16, {5, 32}), offsets);
  expect_same_bits(run(target(), Quantize{Format::nvfp4}, {x}), encoded(x.to(kBf16), Format::nvfp4));
}

TEST_P(HardGemm, GatheredRowsPastFourBillionElements) {
  Random random(4);
  const Array near = random.normal(kBf16, {5, 64}), far = near.with_strides({kFar + 8, 1});
  const Array w = random.normal(kBf16, {2, 32, 64}), dy = random.normal(kBf16, {6, 32}), offsets = offsets_of({2, 4});
  const Array rows = Array::of(DType::int32, {4, 0, 3, 4, 2, 1});
  const auto gemm = [&](const Array& x) {
    return run(target(), GroupedMatmul{}, {.x = x, .w = w, .offsets = offsets, .x_rows = rows}).y;
  };
  const auto gradient = [&](const Array& x) {
    return run(target(), GroupedMatmulWgrad{}, {.dy = dy, .x = x, .offsets = offsets, .x_rows = rows}).dw;
  };
  EXPECT_TRUE(same_bits(gemm(far), gemm(near)));
  EXPECT_TRUE(same_bits(gradient(far), gradient(near)));
}

TEST_P(HardGemm, ExpertsAndResultsPastFourBillionElements) {
  Random random(4);
  const Array near = random.normal(kBf16, {5, 64}), w = random.normal(kBf16, {2, 32, 64}), offsets = offsets_of({1, 4});
  const Array y = Array::empty(kBf16, {5, 32}, {kFar, 1});
  run(target(), GroupedMatmul{}, {near, w.with_strides({4 * kFar, 64, 1}), offsets}, {y});
  EXPECT_TRUE(same_bits(y, run(target(), GroupedMatmul{}, {near, w, offsets}).y));
}

TEST_P(HardGemm, WeightGradientsPastFourBillionElementsAndInWiderRows) {
  Random random(4);
  const InputArrays<GroupedMatmulWgrad> in{random.normal(kBf16, {9, 72}), random.normal(kBf16, {9, 136}),
                                           offsets_of({3, 6})};
  for (const auto& [dtype, distance] : {std::pair{kBf16, 4 * kFar}, {kF32, 2 * kFar}}) {
    const GroupedMatmulWgrad op{.out_dtype = dtype};
    const Array dw = Array::empty(dtype, {2, 72, 136}, {distance, 200, 1});
    const auto execution = execute(target(), op, in, {dw});
    EXPECT_TRUE(target().is(execution->plan().steps()[0].engine));
    execution->run();
    EXPECT_TRUE(same_bits(dw, run(target(), op, in).dw));
  }
}

TEST_P(HardGemm, AReplayFollowsTheOffsetsAndRepeatsItsBits) {
  Random random(5);
  const Array offsets = offsets_of({0, 64, 64, 64});
  const Arrays inputs{{"x", random.normal(kBf16, {192, 128})},
                      {"w", random.normal(kBf16, {4, 160, 128})},
                      {"offsets", offsets},
                      {"c", random.normal(kBf16, {192, 320})},
                      {"prob", random.normal(kF32, {192})}};
  const Builder build = backward_chain({.output_d_bias = true});
  Execution captured(target(), build, inputs);
  captured.run();
  offsets.assign(offsets_of({0, 1, 0, 190}));
  const Arrays expected = Execution(target(), build, inputs).run();
  for (int round = 0; round < 20; ++round) {
    for (const auto& [name, actual] : captured.run()) ASSERT_TRUE(same_bits(actual, expected.at(name))) << name;
  }
}

InputArrays<GroupedMatmul> fp8_operands(const Array& x, const Array& w, const Array& offsets) {
  const auto a = encoded(x, Format::fp8_block), b = encoded(w, Format::fp8_block);
  return {.x = a.data, .w = b.data, .offsets = offsets, .x_scales = a.scales, .w_scales = b.scales};
}

TEST_P(HardGemm, AReplayInFp8FollowsTheOffsets) {
  Random random(7);
  const GroupedMatmul op{Format::fp8_block, Format::fp8_block};
  const auto in =
      fp8_operands(random.normal(kBf16, {600, 384}), random.normal(kBf16, {3, 136, 384}), offsets_of({200, 200, 200}));
  const auto captured = execute(target(), op, in);
  captured->run();
  in.offsets.assign(offsets_of({3, 0, 530}));
  EXPECT_TRUE(same_bits(captured->run().at("y"), run(target(), op, in).y));
}

// The harness fails the test if anything but an output is written.
TEST_P(HardGemm, BadOffsetsAreNamed) {
  Random random(6);
  const Array x = random.normal(kBf16, {200, 64}), w = random.normal(kBf16, {4, 64, 64});
  const Array offsets = Array::of(DType::int64, {150, -7, 1e12, 20});
  for (const auto& attempt : std::initializer_list<std::function<void()>>{
           [&] { run(target(), GroupedMatmul{}, {x, w, offsets}); },
           [&] { run(target(), GroupedMatmul{Format::fp8_block, Format::fp8_block}, fp8_operands(x, w, offsets)); },
           [&] { run(target(), GroupedMatmulWgrad{}, {x, x, offsets}); },
           [&] { run(target(), Quantize{Format::nvfp4, {}, Axis::tokens}, {x, {}, offsets}); },
           [&] { run(target(), Amax{}, {x, offsets}); },
           [&] {
             run(target(), GluBackward{.activation = Activation::srelu, .output_d_bias = true}, {x, x, {}, offsets});
           }}) {
    EXPECT_THAT(attempt, testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr("offsets[1] is -7")));
  }
}

TEST(RowTiles, CoverEachRowOnce) {
  for (const matmul::Tiling tiling : {matmul::Tiling{320, 32}, {144, 16}, {128, 128}, {132, 3}}) {
    for (int64_t rows = 0; rows < 1500; ++rows) {
      int64_t next = 7;
      for (int64_t i = 0; i < tiling.count(rows); ++i) {
        const matmul::RowTile tile = tiling.tile(0, 7, 7 + rows, i);
        ASSERT_TRUE(tile.begin == next && tile.rows > 0 && tile.rows <= tiling.most) << rows;
        next += tile.rows;
      }
      ASSERT_EQ(next, 7 + rows);
    }
  }
}

TEST(RowTiles, AreEachPlacedOnce) {
  const matmul::Tiling tiling{128, 16};
  for (const uint32_t rows : {1, 8, 13, 24, 41}) {
    // The second expert has the tiles from 3 on.
    std::vector<int> visits((3 + rows) * 5);
    for (uint32_t index = 0; index < visits.size(); ++index) {
      const uint32_t row = index / 5;
      const matmul::Band band = row < 3 ? tiling.band(0, 3, row) : tiling.band(3, rows, row - 3);
      const matmul::TilePlace place = matmul::place_of(index, band, 5);
      EXPECT_LE(band.height, tiling.tallest);
      ++visits.at(place.row * 5 + place.column);
    }
    EXPECT_THAT(visits, testing::Each(1));
  }
}

}  // namespace
}  // namespace verglas::test
