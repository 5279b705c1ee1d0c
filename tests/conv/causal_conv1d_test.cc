#include "conv/cases.h"

namespace verglas::test {
namespace {

constexpr CausalConv1d kSilu{.activation = ConvActivation::silu};
constexpr CausalConv1d kSiluWithState{.activation = ConvActivation::silu, .output_final_state = true};
constexpr CausalConv1dBackward kSiluBackward{ConvActivation::silu};

class Convolution : public TargetTest {
 protected:
  // Forward and backward. With an initial state, the final one and its gradient take part too.
  void check(const ConvCase& c, const ConvInputs& in, ConvActivation activation = ConvActivation::silu) {
    SCOPED_TRACE(c);
    const Array& state = in.initial_state;
    expect_matches_reference(target(), CausalConv1d{activation, static_cast<bool>(state)}, in);
    const Array d_final = state ? random.normal(state.dtype, state.shape) : Array{};
    expect_matches_reference(target(), CausalConv1dBackward{activation},
                             backward_inputs(in, c.activations(random), d_final));
  }

  // `states` initial states that are `extra` longer than they need be.
  ConvInputs with_states(const ConvCase& c, int64_t states, int64_t extra = 0) {
    ConvInputs in = c.inputs(random);
    in.initial_state = random.normal(c.dtype, {states, c.channels, c.width - 1 + extra});
    return in;
  }

  Random random{5};
};

TEST_P(Convolution, MatchesAtEveryTunedWidthDtypeAndOrder) {
  for (const DType dtype : kFloats) {
    for (const int64_t width : {2, 3, 4, 5, 6, 7, 8}) {
      for (const bool time_contiguous : {false, true}) {
        const ConvCase c{2, 72, 24, width, dtype, time_contiguous};
        check(c, c.inputs(random), width == 3 ? ConvActivation::none : ConvActivation::silu);
        check(c, with_states(c, 2, width % 2));
      }
    }
  }
}

TEST_P(Convolution, MatchesUpToEightTapsAlongTime) {
  for (const int64_t width : {5, 6, 7, 8}) {
    for (const int64_t tokens : {8712, 601}) {
      const ConvCase c{2, tokens, 3, width, kFloats[width % 3], true};
      check(c, c.inputs(random), width == 5 ? ConvActivation::none : ConvActivation::silu);
      check(c, with_states(c, 2, width % 2));
    }
  }
}

TEST_P(Convolution, MatchesAtWideWidths) {
  for (const int64_t width : {5, 9, 33, 256}) {
    for (const bool time_contiguous : {false, true}) {
      const ConvCase c{2, time_contiguous ? 2100 : 300, 3, width, DType::float32, time_contiguous};
      check(c, c.inputs(random), ConvActivation::none);
      check(c, with_states(c, 2, 1));
    }
  }
}

TEST_P(Convolution, MatchesAtOddSizes) {
  for (const int64_t tokens : {1, 2, 3, 9, 15, 16, 17, 63, 64, 65, 1024, 4099}) {
    for (const ConvCase& c : one_of_each_layout(2, tokens)) check(c, with_states(c, 2, tokens % 3));
  }
  for (const int64_t channels : {1, 7, 60, 100, 1096})
    check({1, 33, channels}, ConvCase{1, 33, channels}.inputs(random));
}

TEST_P(Convolution, MatchesOnRowsOfSeveralSpans) {
  for (const int64_t tokens : {17000, 17003}) {
    for (const ConvCase& c : {ConvCase{1, tokens, 2, 4, DType::bfloat16, true}, {1, tokens, 8}, {1, tokens, 8, 7}})
      check(c, c.inputs(random));
  }
}

TEST_P(Convolution, TakesFloat32WeightsAndStatesAndNoBias) {
  for (const ConvCase& c : one_of_each_layout(3, 40)) {
    ConvInputs in = with_states(c, 3);
    in.weight = in.weight.to(DType::float32);
    check(c, in);
    in.bias = {};
    in.initial_state = in.initial_state.to(DType::float32);
    check(c, in);
  }
}

TEST_P(Convolution, GivesAFinalStateWithoutAnInitialOne) {
  for (const int64_t tokens : {2, 30}) {
    for (const ConvCase& c : one_of_each_layout(2, tokens)) {
      const ConvInputs in = c.inputs(random);
      expect_matches_reference(target(), CausalConv1d{.output_final_state = true, .state_length = c.width}, in);
      const Array d_final = random.normal(c.dtype, {2, c.channels, c.width});
      expect_matches_reference(target(), kSiluBackward, backward_inputs(in, c.activations(random), d_final));
    }
  }
}

TEST_P(Convolution, MatchesOnPackedSequences) {
  const std::vector<std::vector<double>> packings{{0, 1, 3, 8, 72}, {3, 3, 20, 22, 60}, {0, 0, 0}, {0}};
  for (const ConvCase& c : one_of_each_layout(1, 72)) {
    for (const auto& offsets : packings) {
      ConvInputs in = with_states(c, std::ssize(offsets) - 1, 1);
      in.cu_seqlens = Array::of(offsets[0] == 0 ? DType::int32 : DType::int64, offsets);
      check(c, in);
      in.initial_state = {};
      check(c, in);
    }
  }
}

TEST_P(Convolution, MatchesWithSequenceIds) {
  // Rows: several sequences, some very short; padding all round; only padding; one short sequence; one long one.
  const auto id = [](int64_t i) -> double {
    const int64_t t = i % 48;
    const std::array<int64_t, 5> rows{(t > 1) + (t > 2) + (t > 45), t < 35 || t == 40 || t > 45 ? -1 : t / 43, -1,
                                      t == 7 || t == 8 ? 0 : -3, 9};
    return static_cast<double>(rows[i / 48]);
  };
  for (const ConvCase& c : one_of_each_layout(5, 48)) {
    ConvInputs in = with_states(c, 5, 1);
    in.seq_idx = Array::generate(DType::int32, {5, 48}, id);
    check(c, in);
    in.initial_state = {};
    check(c, in);
  }
}

TEST_P(Convolution, KeepsNanInItsOwnSequence) {
  for (const ConvCase& c : one_of_each_layout(1, 64)) {
    ConvInputs in = c.inputs(random);
    in.cu_seqlens = Array::of(DType::int32, {0, 21, 30, 59});
    const Array d_y = c.activations(random);
    const Array y = run(target(), kSilu, in).y, d_x = run(target(), kSiluBackward, backward_inputs(in, d_y)).d_x;
    const auto poison = [&](int64_t begin, int64_t end) {
      for (const Array& x : {in.x, d_y}) host::fill(x.slice(1, begin, end), NAN);
    };
    poison(59, 64);
    expect_matches_reference(target(), kSiluBackward, backward_inputs(in, d_y));
    poison(21, 30);
    const Array dirty_y = run(target(), kSilu, in).y,
                dirty_dx = run(target(), kSiluBackward, backward_inputs(in, d_y)).d_x;
    for (const auto& [begin, end] : {std::pair{0, 21}, {30, 64}}) {
      EXPECT_TRUE(same_bits(dirty_y.slice(1, begin, end), y.slice(1, begin, end))) << c;
      EXPECT_TRUE(same_bits(dirty_dx.slice(1, begin, end), d_x.slice(1, begin, end))) << c;
    }
  }
}

TEST_P(Convolution, SpreadsAnInfinityOnlyAcrossItsWidth) {
  for (ConvCase c : one_of_each_layout(1, 32)) {
    c.width = c.width == 4 ? 2 : c.width;
    const ConvInputs in = c.inputs(random);
    const Array clean = run(target(), kSilu, in).y;
    host::fill(in.x.slice(1, 10, 11), INFINITY);
    EXPECT_TRUE(same_bits(run(target(), kSilu, in).y.slice(1, 10 + c.width, 32), clean.slice(1, 10 + c.width, 32)))
        << c;
  }
}

TEST_P(Convolution, HasNothingToDoOnEmptyInputs) {
  for (const ConvCase& c :
       {ConvCase{2, 0, 8}, {0, 16, 8}, {2, 16, 0}, {2, 0, 3, 7}, {0, 16, 3, 4, DType::float32, true}}) {
    check(c, with_states(c, c.batch));
  }
}

TEST_P(Convolution, HonoursAnyStrides) {
  for (int trial = 0; trial < 24; ++trial) {
    const ConvCase c{trial % 2 == 0 ? 1 : 3, random.integer(1, 70), random.integer(1, 20), random.integer(2, 6),
                     kFloats[trial % 3]};
    SCOPED_TRACE(c);
    ConvInputs in = with_states(c, 3, trial % 4);
    if (c.batch == 1) in.cu_seqlens = Array::of(DType::int64, {0, 0, std::floor(c.tokens * 0.4), c.tokens - 1.0});
    expect_matches_when_scattered(target(), kSiluWithState, in, random);
    const Array d_final = random.normal(c.dtype, in.initial_state.shape);
    expect_matches_when_scattered(target(), kSiluBackward, backward_inputs(in, c.activations(random), d_final), random);
  }
}

TEST_P(Convolution, ReadsAndWritesSlicesWithTheSameBits) {
  const ConvCase c{2, 50, 16};
  const ConvInputs in = c.inputs(random);
  const Array d_y = c.activations(random).viewed({2, 50, 16}, {0, 16, 1});
  const Array y = run(target(), kSilu, in).y;
  const auto gradients = run(reference(), kSiluBackward, backward_inputs(in, d_y));
  // In a fused projection, one element off, and with time contiguous.
  for (const auto& [strides, offset] :
       {std::pair<Dims, int>{{2400, 48, 1}, 8}, {{2400, 48, 1}, 1}, {{900, 1, 51}, 3}}) {
    ConvInputs view = in;
    view.x = in.x.with_strides(strides, offset);
    const Array into = Array::empty(c.dtype, in.x.shape, strides, offset == 3 ? 0 : offset);
    EXPECT_TRUE(same_bits(run(target(), kSilu, view, {.y = into}).y, y)) << strides << " + " << offset;
    expect_close<CausalConv1dBackward>(run(target(), kSiluBackward, backward_inputs(view, d_y), {.d_x = into}),
                                       gradients);
  }
}

TEST_P(Convolution, ReachesPast2To32Elements) {
  for (const int64_t channels : {8, 3}) {
    const ConvCase c{1, 10, channels};
    ConvInputs in = c.inputs(random);
    in.x = in.x.with_strides({0, int64_t{1} << 29, 1});
    check(c, in);
  }
}

TEST_P(Convolution, LaunchesPast65535Sequences) {
  const ConvCase c{66000, 1, 8, 2, DType::float32};
  check(c, with_states(c, c.batch));
}

TEST_P(Convolution, RepeatsItsBits) {
  for (const ConvCase& c : one_of_each_layout(3, 700)) {
    const ConvInputs in = widened(with_states(c, 3));
    expect_same_bits_in_twenty_runs(target(), kSiluWithState, in);
    expect_same_bits_in_twenty_runs(target(), kSiluBackward,
                                    backward_inputs(in, c.activations(random).to(DType::float32)));
  }
}

TEST_P(Convolution, ReplaysWithOtherLengths) {
  ConvInputs in = with_states({1, 192}, 3);
  in.cu_seqlens = Array::of(DType::int32, {0, 64, 128, 192});
  const auto execution = execute(target(), kSiluWithState, in);
  execution->run();
  in.cu_seqlens.assign(Array::of(DType::int32, {0, 1, 1, 192}));
  expect_close<CausalConv1d>(outputs_of<CausalConv1d>(execution->run()), run(reference(), kSiluWithState, in));
}

TEST_P(Convolution, NamesBadOffsets) {
  for (const int64_t tokens : {16, 64}) {
    const ConvCase c{1, tokens};
    ConvInputs in = with_states(c, 4);
    in.cu_seqlens = Array::of(DType::int32, {0, 9, -4, 5000, 2});
    const auto forward = [&] { run(target(), kSiluWithState, in); };
    const auto backward = [&] { run(target(), kSiluBackward, backward_inputs(in, in.x, in.initial_state)); };
    for (const std::function<void()>& pass : {std::function<void()>(forward), {backward}}) {
      EXPECT_THAT(pass, testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr("cu_seqlens[2] is -4")));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Convolution, testing::ValuesIn(targets_of({"cpu", "cuda"})),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
