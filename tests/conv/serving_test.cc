#include "conv/cases.h"

namespace verglas::test {
namespace {

constexpr CausalConv1d kSilu{.activation = ConvActivation::silu};

Array indices(const std::vector<double>& values) { return Array::of(DType::int32, values); }

class ConvServing : public TargetTest {
 protected:
  // With a gap after each slot, as in a server's cache.
  Array pool(const ConvCase& c, int64_t slots, int64_t length, bool by_column) {
    const int64_t slot = c.channels * length + 16;
    return random.normal(c.dtype, {slots, c.channels, length})
        .with_strides(by_column ? Dims{slot, 1, c.channels} : Dims{slot, length, 1});
  }

  // Compares the output, and every bit of the pool, with `reference`.
  void check(const CausalConv1d& op, const ConvInputs& in) {
    ConvInputs copy = in;
    copy.state_pool = in.state_pool.to(in.state_pool.dtype);
    expect_close<CausalConv1d>(run(target(), op, in), run(reference(), op, copy));
    EXPECT_TRUE(same_bits(in.state_pool, copy.state_pool));
  }

  // Calls `test(c, by_column)` for each kind of decode kernel.
  template <class Test>
  void for_each_kind(int64_t batch, int64_t tokens, const Test& test) {
    for (const ConvCase& c : {ConvCase{batch, tokens, 24},
                              {batch, tokens, 8, 2, DType::float16},
                              {batch, tokens, 12, 3, DType::float32},
                              {batch, tokens, 24, 5},
                              {batch, tokens, 8, 8, DType::float16},
                              {batch, tokens, 12, 7, DType::float32},
                              {batch, tokens, 5, 6}}) {
      for (const bool by_column : {false, true}) {
        SCOPED_TRACE(concat(c, by_column ? ", pool by column" : ""));
        test(c, by_column);
      }
    }
  }

  Random random{8};
};

TEST_P(ConvServing, UpdatesNamedSlotsAndNoOthers) {
  for (const int64_t tokens : {0, 1, 2, 5, 40}) {
    for_each_kind(7, tokens, [&](const ConvCase& c, bool by_column) {
      for (const int64_t extra : {0, 1, 3}) {
        ConvInputs in = c.inputs(random);
        in.state_pool = pool(c, 8, c.width - 1 + extra, by_column);
        check(kSilu, in);
        in.state_indices = Array::of(DType::int64, {5, -1, 0, 8, 2, 0x1p40, 7});
        in.has_initial_state = Array::of(DType::boolean, {1, 1, 1, 1, 0, 0, 1});
        host::fill(in.state_pool.slice(0, 2, 3), NAN);
        check({.activation = ConvActivation::silu, .null_slot = 0}, in);
      }
    });
  }
}

TEST_P(ConvServing, PromptsAndDecodesAmongManyEmptyRows) {
  const int64_t rows = 2100;
  std::vector<double> offsets{0};
  for (int64_t n = 0; n < rows; ++n) offsets.push_back(offsets.back() + (n == 1030 ? 300 : n % 16 == 6 ? n % 5 : 0));
  for (const int64_t channels : {8, 3}) {
    const ConvCase c{1, static_cast<int64_t>(offsets.back()), channels};
    ConvInputs in = c.inputs(random);
    in.state_pool = pool(c, rows, 3, true);
    in.cu_seqlens = indices(offsets);
    in.has_initial_state = Array::generate(DType::boolean, {rows}, [](int64_t n) { return n % 11 != 0; });
    check(kSilu, in);
  }
}

TEST_P(ConvServing, MixesPrefillsAndDecodes) {
  for (const int64_t tokens : {30, 100}) {
    for_each_kind(1, tokens, [&](const ConvCase& c, bool by_column) {
      ConvInputs in = c.inputs(random);
      in.state_pool = pool(c, 6, c.width, by_column);
      in.cu_seqlens = indices({2, 3, 3, 5, 6, tokens - 3.0});
      in.state_indices = indices({4, 1, -1, 0, 3});
      in.has_initial_state = Array::of(DType::boolean, {1, 1, 1, 0, 1});
      check(kSilu, in);
    });
  }
}

TEST_P(ConvServing, TakesSequenceIdsAndAPoolOfAnotherDtype) {
  const ConvCase c{2, 6};
  ConvInputs in = c.inputs(random);
  in.state_pool = random.normal(DType::float32, {3, c.channels, 4});
  in.state_indices = indices({2, -1});
  check(kSilu, in);
  in.seq_idx = indices({-1, -1, 0, 0, 0, -1}).viewed({2, 6}, {0, 1});
  check(kSilu, in);
}

TEST_P(ConvServing, PrefillThenDecodeEqualsOnePrefill) {
  for_each_kind(2, 30, [&](const ConvCase& c, bool by_column) {
    for (const bool ring : {false, true}) {
      ConvInputs in = c.inputs(random);
      const Array x = in.x, whole = run(target(), kSilu, in).y;
      in.state_pool = pool(c, 2, c.width - 1 + (ring ? 4 : 0), by_column);
      int64_t seen = 0;
      for (const int64_t tokens : {1, 19, 1, 1, 3, 5}) {
        in.x = x.slice(1, seen, seen + tokens);
        in.has_initial_state = seen == 0 ? Array::of(DType::boolean, {0, 0}) : Array{};
        if (ring) in.cache_seqlens = Array::full(DType::int32, {2}, static_cast<double>(seen));
        EXPECT_TRUE(same_bits(run(target(), kSilu, in).y, whole.slice(1, seen, seen + tokens))) << seen;
        seen += tokens;
      }
    }
  });
}

TEST_P(ConvServing, KeepsARing) {
  for (const int64_t tokens : {1, 3, 8, 20}) {
    for_each_kind(3, tokens, [&](const ConvCase& c, bool by_column) {
      for (const int64_t extra : {0, 5}) {
        ConvInputs in = c.inputs(random);
        in.state_pool = pool(c, 3, c.width - 1 + extra, by_column);
        in.cache_seqlens = Array::of(DType::int64, {0, 7, 0x1p40 + 2});
        check(kSilu, in);
        in.has_initial_state = Array::of(DType::boolean, {1, 0, 1});
        check(kSilu, in);
      }
    });
  }
}

TEST_P(ConvServing, AcceptingDraftsEqualsPlainDecode) {
  constexpr int64_t kDrafts = 3;
  for_each_kind(1, 40, [&](const ConvCase& c, bool by_column) {
    ConvInputs in = c.inputs(random);
    const Array truth = in.x, whole = run(target(), kSilu, in).y;
    in.state_pool = pool(c, 1, c.width - 1 + kDrafts, by_column);
    in.x = truth.slice(1, 0, 10);
    in.has_initial_state = Array::of(DType::boolean, {0});
    run(target(), kSilu, in);
    in.has_initial_state = {};

    int64_t seen = 10, previous = kDrafts + 1;
    for (const int64_t accepted : {1, 4, 2, 3, 1, 1, 4}) {
      in.x = random.normal(c.dtype, {1, kDrafts + 1, c.channels});
      in.x.slice(1, 0, accepted).assign(truth.slice(1, seen, seen + accepted));
      in.num_accepted_tokens = indices({static_cast<double>(previous)});
      EXPECT_TRUE(same_bits(run(target(), kSilu, in).y.slice(1, 0, accepted), whole.slice(1, seen, seen + accepted)));
      seen += previous = accepted;
    }
  });
}

TEST_P(ConvServing, SpeculatesOnPackedSequencesOfAnyLength) {
  for (const int64_t tokens : {16, 60}) {
    for_each_kind(1, tokens, [&](const ConvCase& c, bool by_column) {
      ConvInputs in = c.inputs(random);
      in.state_pool = pool(c, 6, c.width + 2, by_column);
      in.cu_seqlens = indices({0, 4, 4, 6, 7, static_cast<double>(tokens)});
      in.state_indices = indices({3, 0, 5, -1, 1});
      in.num_accepted_tokens = indices({2, 3, 4, 0, 1});
      check(kSilu, in);
    });
  }
}

TEST_P(ConvServing, ReachesASlotPast2To32Elements) {
  const ConvCase c{1, 1};
  ConvInputs in = c.inputs(random);
  in.state_pool = random.normal(c.dtype, {5, c.channels, 3}).with_strides({(int64_t{1} << 30) + 8, 3, 1});
  in.state_indices = indices({4});
  check(kSilu, in);
}

INSTANTIATE_TEST_SUITE_P(, ConvServing, testing::ValuesIn(targets_of({"cpu", "cuda"})),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
