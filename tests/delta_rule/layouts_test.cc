// Empty work, packing, garbage, views, huge offsets and bad offsets.
#include <gmock/gmock.h>

#include "delta_rule/passes.h"

namespace verglas::test {
namespace {

void expect_same_bits(const Sample& sample, const Arrays& actual, const Arrays& wanted) {
  for (const auto& [name, x] : wanted) EXPECT_TRUE(same_bits(actual.at(name), x)) << name << " of " << sample;
}

void poison(const Array& x) {
  if (x) x.assign(Array::full(x.dtype, x.shape, std::nan("")));
}

TEST_P(DeltaRulePass, NothingToDo) {
  allow_fallback({"there are no tokens", kDecodeCall});
  for (const Flavour flavour : kFlavours) {
    for (const Shape& shape :
         {Shape{.batch = 2, .tokens = 0}, Shape{.batch = 0}, Shape{.tokens = 0, .offsets = {0, 0, 0}},
          Shape{.tokens = 70, .offsets = {0, 0, 0}}, Shape{.tokens = 5, .offsets = {2}}}) {
      Sample s(flavour, shape);
      if (flavour.variant == kKda) s.use_raw_gates();
      for (const auto& [name, x] : compute(s)) {
        const Array passed = pass() == Pass::forward ? s.in.initial_state : s.d_final_state;
        const Array wanted = name.ends_with("state") ? passed : Array::full(x.dtype, x.shape, 0);
        EXPECT_EQ(relative_error(x, wanted), 0) << name << " of " << s;
      }
    }
  }
}

TEST_P(DeltaRulePass, PackedSequencesEqualSeparateOnes) {
  for (const Flavour flavour : kFlavours) {
    Sample s(flavour, {.tokens = 202, .offsets = {0, 1, 3, 8, 8, 72, 202}});
    expect_right(s);
    s.op.batch_invariant = true;
    const Arrays packed = compute(s);
    for (const int64_t n : {0, 1, 2, 4, 5}) expect_same_bits(s, compute(s.sequence(n)), sequence_of(packed, s, n));
    s.in.cu_seqlens = s.in.cu_seqlens.to(DType::int64);
    expect_same_bits(s, compute(s), packed);
  }
}

TEST_P(DeltaRulePass, GarbageOutsideTheSequencesReachesNothing) {
  for (const Flavour flavour : kFlavours) {
    Sample s(flavour, {.tokens = 120, .offsets = {3, 20, 90}});
    if (flavour.variant == kKda) s.use_raw_gates();
    for (const Array* x : s.by_token()) {
      poison(token_slice(*x, 0, 3, 120));
      poison(token_slice(*x, 90, 120, 120));
    }
    expect_right(s);
  }
}

TEST_P(DeltaRulePass, GarbageInASequenceStaysThere) {
  for (const Flavour flavour : kFlavours) {
    Sample s(flavour, {.tokens = 140, .offsets = {0, 21, 50, 140}});
    const Arrays clean = compute(s);
    Sample middle = s.sequence(1);
    for (const Array* x : middle.all()) poison(*x);
    const Arrays dirty = compute(s);
    for (const int64_t n : {0, 2}) expect_same_bits(s, sequence_of(dirty, s, n), sequence_of(clean, s, n));
  }
}

TEST_P(DeltaRulePass, Views) {
  const auto restride = [](Array& x, int64_t factor, int64_t offset) {
    Dims strides = x.strides;
    for (int axis = 0; axis < x.rank(); ++axis) strides[axis] *= factor;
    x = x.with_strides(strides, offset);
  };
  const std::function<void(Sample&)> views[] = {
      [](Sample& s) {  // slices of one projection
        const Array fused = s.random.normal(s.in.q.dtype, {2, 70, 4, 128});
        s.in.q = fused.slice(2, 0, 1), s.in.k = fused.slice(2, 1, 2), s.in.v = fused.slice(2, 2, 4);
      },
      [&](Sample& s) { std::ranges::for_each(s.all(), [&](Array* x) { restride(*x, 1, 1); }); },
      [&](Sample& s) { std::ranges::for_each(s.all(), [&](Array* x) { restride(*x, 3, 0); }); },
      [](Sample& s) { std::ranges::for_each(s.all(), [](Array* x) { x->strides[0] = 0; }); },
      [](Sample& s) { s.in.g.strides[1] = s.in.v.strides[2] = s.d_o.strides[3] = 0; },
      [](Sample& s) {
        std::ranges::for_each(s.all(), [](Array* x) { *x = x->transposed(1, 2).to(x->dtype).transposed(1, 2); });
      },
  };
  for (const Flavour flavour : {Flavour{}, {kGdn, DType::float16}, {kGdn2, DType::float32}}) {
    for (const auto& view : views) {
      Sample s(flavour, {.batch = 2, .tokens = 70});
      view(s);
      const Arrays viewed = compute(s);
      for (Array* x : s.all()) *x = x->to(x->dtype);
      // `hopper` may leave a view to `cuda`, which rounds in other places.
      target().is("hopper") ? expect_close(s, viewed, compute(s), kHard) : expect_same_bits(s, viewed, compute(s));
    }
  }
}

TEST_P(DeltaRulePass, OffsetsPastThirtyTwoBits) {
  Sample s({}, {.tokens = 9, .v_heads = 1});
  s.op.batch_invariant = true;
  const Arrays& wanted = expected(s);
  const Dims strides{0, (int64_t{1} << 29) + 128, 128, 1};
  s.in.v = s.in.v.with_strides(strides);
  const Arrays into{{pass() == Pass::forward ? "o" : "d_v", Array::empty(DType::bfloat16, s.in.v.shape, strides)}};
  expect_close(s, compute(s, into), wanted, kHard);
}

TEST_P(DeltaRulePass, MoreHeadsThanAGridAxisHolds) {
  allow_fallback({kDecodeCall});
  Shape shape{.tokens = 2050, .k_heads = 16, .v_heads = 32, .key_size = 4, .value_size = 2};
  for (int n = 0; n <= 2050; ++n) shape.offsets.push_back(n);
  Sample s({kGdn, DType::float32}, shape);
  const Arrays& wanted = expected(s);
  expect_close(s, compute(s), wanted, kUsual);
  s.op.batch_invariant = true;
  expect_close(s, compute(s), wanted, kUsual);

  shape.key_size = shape.value_size = 8;
  shape.with_states = false;
  Sample in_16_bits({}, shape);
  in_16_bits.op.batch_invariant = true;
  expect_right(in_16_bits, kHard);
}

TEST_P(DeltaRulePass, SplitsCarryNeitherGarbageNorChance) {
  for (const Flavour flavour : {Flavour{}, {kKda, DType::float16}}) {
    Sample s(flavour,
             {.tokens = 6200, .offsets = {0, 3000, 3010, 6200}, .v_heads = 1, .key_size = 16, .value_size = 16});
    const Arrays clean = sequence_of(compute(s), s, 2);
    Sample first = s.sequence(0);
    for (const Array* x : first.all()) poison(*x);
    const auto execution = execute(target(), pass(), s);
    for (int run = 0; run < 20; ++run) expect_same_bits(s, sequence_of(execution->run(), s, 2), clean);
    if (target().device.type == DeviceType::cpu) continue;
    // The run itself checks that no byte outside the outputs changes.
    for (const auto& offsets : {std::vector<double>{0, 6200, 0, 6200}, {6200, -5, 9000, 17}}) {
      s.in.cu_seqlens.assign(Array::of(DType::int32, offsets));
      EXPECT_THROW(execution->run(), InvalidArgument);
    }
  }
}

TEST_P(DeltaRulePass, BadOffsets) {
  const std::pair<std::vector<double>, std::string> cases[] = {
      {{0, 70, 30, 100}, "cu_seqlens[2] is 30, but offsets must not fall"},
      {{0, 70, 5000}, "cu_seqlens[2] is 5000, but it must be from 0 to 100"},
      {{-9, 70, 100}, "cu_seqlens[0] is -9, but it must be from 0 to 100"},
      {{100, 0, 100, 0, 100}, "cu_seqlens[1] is 0, but offsets must not fall"}};
  for (const Flavour flavour : {Flavour{}, {kGdn, DType::float16}, {kGdp}}) {
    for (const auto& [offsets, message] : cases) {
      const Sample s(flavour, {.offsets = offsets});
      // The run itself checks that no byte outside the outputs changes.
      EXPECT_THAT([&] { compute(s); }, testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(message)));
    }
  }
}

TEST_P(DeltaRulePass, ReplaysWithOtherOffsets) {
  for (const Flavour flavour : {Flavour{}, {kKda}}) {
    const Sample s(flavour, {.tokens = 192, .offsets = {0, 64, 128, 192}});
    const auto execution = execute(target(), pass(), s);
    execution->run();
    s.in.cu_seqlens.assign(Array::of(DType::int32, {0, 1, 1, 192}));
    expect_close(s, execution->run(), expected(s), kUsual);
  }
}

TEST_P(DeltaRulePass, TwentyRunsGiveTheSameBits) {
  for (const Flavour flavour : {Flavour{}, {kKda}}) {
    Sample s(flavour, {.offsets = {0, 30, 100}, .v_heads = 2});
    s.use_raw_gates();
    const Arrays first = compute(s);
    const auto execution = execute(target(), pass(), s);
    for (int run = 1; run < 20; ++run) expect_same_bits(s, execution->run(), first);
  }
}

}  // namespace
}  // namespace verglas::test
