// Mamba-2 on packed sequences, views and huge offsets, and what must not change its bits.
#include <cmath>

#include "mamba2/sample.h"
#include "support/crowded.h"

namespace verglas::test {
namespace {

class Mamba2Layouts : public Mamba2Test {
 protected:
  static Arrays both_passes(const Sample& s) {
    Arrays results = forward(target(), s);
    results.merge(backward(target(), s, true));
    return results;
  }
};

TEST_P(Mamba2Layouts, PackedSequences) {
  Sample s({.tokens = 470, .offsets = {3, 4, 6, 11, 11, 75, 203, 460}});
  expect_right(target(), s);
  s.in.cu_seqlens = s.in.cu_seqlens.to(DType::int64);
  s.in.z = s.random.normal(DType::bfloat16, s.in.x.shape);
  s.in.D = s.random.normal(DType::float32, {2, 16});
  expect_right(target(), s, kHard);
}

TEST_P(Mamba2Layouts, WithBatchInvariantASequenceHasTheBitsThatItHasAlone) {
  const double end = is_gpu() ? 3000 : 300;
  Sample s({.tokens = static_cast<int64_t>(end), .offsets = {0, 1, 3, 8, 72, 81, end}});
  s.op.batch_invariant = true;
  const Arrays packed = both_passes(s);
  for (int64_t n = 0; n < 6; ++n) expect_same_bits(both_passes(s.sequence(n)), part_of(packed, s, n));
  s.op.output_saved = true;
  expect_same_bits(forward(target(), s), {{"y", packed.at("y")}, {"final_state", packed.at("final_state")}});
}

TEST_P(Mamba2Layouts, GarbageReachesNoOtherSequence) {
  const double middle = is_gpu() ? 2950 : 150;
  Sample s({.tokens = 2 * static_cast<int64_t>(middle) + 20, .offsets = {0, 50, middle, 2 * middle}});
  s.in.z = s.random.normal(DType::bfloat16, s.in.x.shape);
  const Arrays clean = both_passes(s);
  const Sample second = s.sequence(1);
  for (const Array& x :
       {second.in.x, second.in.dt, second.in.B, second.in.C, second.in.initial_state, second.d_y, second.d_final_state})
    host::fill(x, NAN);
  const auto tail = [&](const Array& x) { return x.slice(1, x.shape[1] - 20, x.shape[1]); };
  for (const Array& x : {s.in.x, s.in.dt, s.in.B, s.in.C, s.in.z, s.d_y}) host::fill(tail(x), NAN);
  const Arrays dirty = both_passes(s);
  for (const int64_t n : {0, 2}) expect_same_bits(part_of(dirty, s, n), part_of(clean, s, n));
  for (const char* name : {"y", "d_x", "d_dt", "d_B", "d_C", "d_z"})
    EXPECT_THAT(tail(dirty.at(name)).values(), testing::Each(0)) << name;
}

TEST_P(Mamba2Layouts, GarbageReachesNoOtherIdOfSeqIdx) {
  // Runs that end within a chunk, with one, and with a span, and on a GPU a run that crosses split points.
  const std::vector<int64_t> decode{0, 2, 3, 6},
      prefill{0, 1, 31, 50, 64, 128, 129, 170, 230, 384, is_gpu() ? 2100 : 390, is_gpu() ? 3000 : 420};
  for (const auto& [offsets, dtype] :
       {std::pair{decode, DType::bfloat16}, {prefill, DType::bfloat16}, {prefill, DType::float16}}) {
    for (const int parity : {0, 1}) {
      Sample s({.tokens = offsets.back(), .dtype = dtype});
      s.in.z = s.random.normal(dtype, s.in.x.shape);
      s.in.seq_idx = Array::generate(DType::int32, {1, offsets.back()},
                                     [&](int64_t t) { return std::ranges::upper_bound(offsets, t) - offsets.begin(); });
      if (parity == 0) expect_right(target(), s, kHard);
      const Arrays clean = both_passes(s);
      const auto run_of = [&](const Array& x, size_t n) { return x.slice(1, offsets[n], offsets[n + 1]); };
      for (size_t n = parity; n + 1 < offsets.size(); n += 2) {
        for (const Array& x : {s.in.x, s.in.dt, s.in.B, s.in.C, s.in.z, s.d_y})
          host::fill(run_of(x, n), n % 4 < 2 ? NAN : INFINITY);
      }
      // There is an odd number of runs.
      if (parity == 0) host::fill(s.in.initial_state, NAN), host::fill(s.d_final_state, NAN);
      const Arrays dirty = both_passes(s);
      for (size_t n = 1 - parity; n + 1 < offsets.size(); n += 2) {
        for (const char* name : {"y", "d_x", "d_dt", "d_B", "d_C", "d_z"})
          EXPECT_TRUE(same_bits(run_of(dirty.at(name), n), run_of(clean.at(name), n))) << name << " of run " << n;
      }
      for (const char* name : {"final_state", "d_initial_state"})
        EXPECT_EQ(same_bits(dirty.at(name), clean.at(name)), parity == 1) << name;
    }
  }
}

TEST_P(Mamba2Layouts, SlicesOfOneProjection) {
  Sample s({.batch = 2});
  const Arrays dense = both_passes(s);
  const int64_t width = 56, row = 150 * width;
  const Array projection = Array::empty(DType::bfloat16, {2, 150, width});
  const auto move = [&](Array& x, const Dims& strides, int64_t first) {
    const Array view = projection.viewed(x.shape, strides, first);
    view.assign(std::exchange(x, view));
  };
  move(s.in.x, {row, width, 16, 1}, 0), move(s.in.B, {row, width, 8, 1}, 32), move(s.in.C, {row, width, 8, 1}, 40);
  move(s.in.dt, {row, width, 1}, 48);
  expect_same_bits(both_passes(s), dense);
}

TEST_P(Mamba2Layouts, AnyStrides) {
  allow_fallback({"has strides", "is aligned to"});
  for (const int64_t tokens : {2, 70}) {
    Sample s({.batch = 2, .tokens = tokens});
    s.in.z = s.random.normal(DType::bfloat16, s.in.x.shape);
    std::apply([&](auto&... x) { ((x = x ? s.random.scattered(x) : x), ...); }, s.in.fields());
    s.d_y = Array::full(DType::bfloat16, {1}, 1).viewed(s.in.x.shape, {0, 0, 0, 0});
    expect_right(target(), s, kHard);
  }
}

TEST_P(Mamba2Layouts, OffsetsPastThirtyTwoBits) {
  Sample s({.tokens = 9, .heads = 1});
  s.in.x = s.in.x.with_strides({0, (int64_t{1} << 29) + 128, 16, 1});
  expect_right(target(), s, kHard);
  s.use_pool(1);
  const Arrays expected = forward(target(), s);
  const Array pool = Array::empty(DType::float32, {4100, 1, 16, 8}, {(1 << 19) + 8, 128, 8, 1});
  pool.slice(0, 4099, 4100).assign(std::exchange(s.in.state_pool, pool));
  s.in.state_indices = Array::of(DType::int32, {4099});
  EXPECT_TRUE(same_bits(run(target(), s.op, s.in).y, expected.at("y")));
  EXPECT_TRUE(same_bits(pool.slice(0, 4099, 4100), expected.at("state_pool")));
}

TEST_P(Mamba2Layouts, MoreBlocksThanAGridAxisHolds) {
  if (!is_gpu()) return;
  Shape shape{.tokens = 2050, .heads = 32, .head_size = 8};
  for (int n = 0; n <= 2050; ++n) shape.offsets.push_back(n);
  Sample s(shape);
  expect_right_forward(target(), s);
  s.op.batch_invariant = true;
  expect_right_forward(target(), s);
}

TEST_P(Mamba2Layouts, BadOffsets) {
  const std::pair<std::vector<double>, std::string> cases[] = {
      {{0, 700, 300, 2000}, "cu_seqlens[2] is 300, but offsets must not fall"},
      {{0, 700, 5000}, "cu_seqlens[2] is 5000, but it must be from 0 to 2000"},
      {{2000, 0, 2000, -9, 2000}, "cu_seqlens[1] is 0, but offsets must not fall"}};
  for (const auto& [offsets, message] : cases) {
    const Sample s({.tokens = 2000, .offsets = offsets, .head_size = 8});
    // The run itself checks that no byte outside the outputs changes.
    const auto throws = testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(message));
    EXPECT_THAT([&] { forward(target(), s); }, throws);
    EXPECT_THAT([&] { backward(target(), s, false); }, throws);
  }
}

TEST_P(Mamba2Layouts, ReplaysWithOtherOffsets) {
  const Sample s({.tokens = 192, .offsets = {0, 64, 128, 192}});
  const auto first = execute(target(), s.op, s.in),
             second = execute(target(), Mamba2Backward{s.op}, s.backward_inputs());
  first->run(), second->run();
  s.in.cu_seqlens.assign(Array::of(DType::int32, {0, 1, 1, 192}));
  expect_same_bits(first->run(), forward(target(), s));
  expect_same_bits(second->run(), backward(target(), s, false));
}

TEST_P(Mamba2Layouts, TwentyRunsGiveTheSameBits) {
  const Sample s(is_gpu() ? Shape{.tokens = 2000, .heads = 8, .head_size = 64, .groups = 2, .state_size = 128}
                          : Shape{.tokens = 40});
  expect_same_bits_in_twenty_runs(target(), s.op, s.in);
  expect_same_bits_in_twenty_runs(target(), Mamba2Backward{s.op}, s.backward_inputs());
}

INSTANTIATE_TEST_SUITE_P(, Mamba2Layouts, testing::ValuesIn(all_and_crowded_targets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
