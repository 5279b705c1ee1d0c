// State pools, speculative tokens and checkpoints.
#include <gmock/gmock.h>

#include "delta_rule/samples.h"
#include "ops/delta_rule/sizes.h"
#include "support/crowded.h"

namespace verglas::test {
namespace {

constexpr Flavour kServed[] = {{kGdn}, {kKda, DType::float16}, {kGdn2, DType::float32}, {kGdp}};

Array indices(const std::vector<double>& values) { return Array::of(DType::int32, values); }

Array slot_of(const Array& states, int64_t slot) { return states.slice(0, slot, slot + 1); }

// Random states, with a gap after each.
Array random_states(Sample& s, int64_t count, DType dtype = DType::float32) {
  Dims shape = delta::state_shape(s.op, delta::sizes_of(s.in));
  shape[0] = count;
  const Array dense = s.random.normal(dtype, shape, 0.1);
  Dims strides = dense.strides;
  strides[0] += 64;
  return dense.with_strides(strides);
}

// What `reference` gives for the first `tokens` tokens of sequence n, or for all, from a given state.
OutputArrays<DeltaRule> alone(const Sample& s, int64_t n, const Array& state, int64_t tokens = -1) {
  Sample one = s.sequence(n);
  const int64_t length = one.in.q.shape[1];
  for (Array* x : one.by_token()) *x = tokens < 0 ? *x : token_slice(*x, 0, tokens, length);
  auto in = delta::shared_inputs(one.in);
  in.initial_state = state;
  one.op.output_final_state = true;
  one.op.null_slot = one.op.checkpoint_every_n_tokens = std::nullopt;
  return run(reference(), one.op, widened(in));
}

Array output_of(const Sample& s, const Array& o, int64_t n) {
  const auto [batch, begin, end] = host::sequence_at(s.in.cu_seqlens, n, o.shape[1]);
  return o.slice(1, begin, end);
}

bool is_zero(const Array& x) { return relative_error(x, Array::full(x.dtype, x.shape, 0)) == 0; }

class DeltaRuleServing : public TargetTest {
 protected:
  static constexpr double kBound = 0.006;
};

TEST_P(DeltaRuleServing, APoolChangesInTheNamedSlotsAlone) {
  allow_fallback({"q is float32", kDecodeCall});
  const std::vector<double> decode{0, 1, 2, 3, 4, 5, 5, 8}, mixed{0, 1, 40, 41, 75, 76, 76, 146};
  const std::vector<double> slots{4, 0, -1, 2, 6, 1, 5};
  int variation = 0;
  for (const Flavour flavour : kServed) {
    for (const std::vector<double>& offsets : {decode, mixed}) {
      Sample s(flavour, {.tokens = 2 + static_cast<int64_t>(offsets.back()), .offsets = offsets, .with_states = false});
      s.use_raw_gates();
      s.op.null_slot = 0;
      s.op.state_v_first = variation / 2 % 2 == 0;
      s.in.state_pool = random_states(s, 6, variation++ % 3 == 0 ? DType::bfloat16 : DType::float32);
      s.in.state_indices = indices(slots);
      // The low halves of these would be slots in the pool.
      if (variation % 4 < 2) s.in.state_indices = Array::of(DType::int64, {4, 0, 3 - 0x1p32, 2, 3 + 0x1p32, 1, 5});
      s.in.has_initial_state = Array::of(DType::boolean, {1, 1, 1, 0, 1, 1, 1});
      for (const Array& garbage : {slot_of(s.in.state_pool, 2), s.sequence(1).in.v}) {
        garbage.assign(Array::full(garbage.dtype, garbage.shape, std::nan("")));
      }
      const Array before = s.in.state_pool.to(s.in.state_pool.dtype);
      const Array o = run(target(), s.op, s.in).o;
      for (const int64_t n : {0, 3, 6}) {
        const auto slot = static_cast<int64_t>(slots[n]);
        const auto wanted = alone(s, n, n == 3 ? Array{} : slot_of(before, slot));
        EXPECT_LE(relative_error(output_of(s, o, n), wanted.o), kBound) << s << ", sequence " << n;
        EXPECT_LE(relative_error(slot_of(s.in.state_pool, slot), wanted.final_state), kBound)
            << s << ", sequence " << n;
      }
      for (const int64_t n : {1, 2, 4}) EXPECT_TRUE(is_zero(output_of(s, o, n))) << s << ", sequence " << n;
      for (const int64_t slot : {0, 1, 3})
        EXPECT_TRUE(same_bits(slot_of(s.in.state_pool, slot), slot_of(before, slot))) << s;
    }
  }
}

TEST_P(DeltaRuleServing, OnePromptMayHaveMostOfALongBatch) {
  if (target().device.type != DeviceType::cuda) return;
  for (const double end : {3500.0, 2100.0}) {
    const Shape shape{.tokens = 4100,
                      .offsets = {0, 1, 100, end, end, 4100},
                      .v_heads = 1,
                      .key_size = 32,
                      .value_size = 32,
                      .with_states = false};
    Sample s({kKda}, shape);
    s.in.state_pool = random_states(s, 5);
    const Array before = s.in.state_pool.to(DType::float32), o = run(target(), s.op, s.in).o;
    for (const int64_t n : {0, 1, 2, 4}) {
      const auto wanted = alone(s, n, slot_of(before, n));
      EXPECT_LE(relative_error(output_of(s, o, n), wanted.o), kBound) << "sequence " << n;
      EXPECT_LE(relative_error(slot_of(s.in.state_pool, n), wanted.final_state), kBound) << "sequence " << n;
    }
  }
}

TEST_P(DeltaRuleServing, PrefillThenDecodeEqualsOnePrefill) {
  allow_fallback({"q is float32", kDecodeCall});
  for (const Flavour flavour : kServed) {
    Sample s(flavour, {.batch = 2, .tokens = 74, .with_states = false});
    s.in.state_pool = random_states(s, 2);
    auto whole = delta::shared_inputs(s.in);
    whole.initial_state = s.in.state_pool;
    const Array wanted = run(reference(), s.op, widened(whole)).o;
    for (const auto& [begin, end] : {std::pair(0, 70), {70, 71}, {71, 74}}) {
      Sample part = s;
      for (Array* x : part.by_token()) *x = token_slice(*x, begin, end, 74);
      EXPECT_LE(relative_error(run(target(), part.op, part.in).o, wanted.slice(1, begin, end)), kBound) << s;
    }
  }
}

TEST_P(DeltaRuleServing, ADecodeCallComputesInFloat32) {
  allow_fallback({kDecodeCall});
  for (const Flavour flavour : kFlavours) {
    const Sample s(flavour, {.batch = 2, .tokens = 8});
    EXPECT_LE(relative_error(run(target(), s.op, s.in).final_state, run(reference(), s.op, s.in).final_state), 2e-6)
        << s;
  }
}

TEST_P(DeltaRuleServing, EachDraftTokenLeavesItsState) {
  allow_fallback({"q is float32"});
  // By V, a GPU reads from one to four drafts at a time.
  for (const int64_t values : {40, 96, 200}) {
    for (const Flavour flavour : kServed) {
      Sample s(
          flavour,
          {.tokens = 60, .offsets = {0, 4, 8, 10, 14, 18}, .key_size = 64, .value_size = values, .with_states = false});
      s.op.state_v_first = flavour.variant == kKda;
      s.in.state_pool = random_states(s, 16);
      s.in.state_indices =
          indices({0, 1, 2, 3, 4, 5, -1, 7, 8, 9, 10, 11, 12, 13, 14, 15, -1, -1, -1, -1}).viewed({5, 4}, {4, 1});
      s.in.num_accepted_tokens = indices({1, 2, 3, 4, 0});
      const Array before = s.in.state_pool.to(DType::float32);
      const Array o = run(target(), s.op, s.in).o;
      EXPECT_TRUE(is_zero(o.slice(1, 14, 60)));
      for (int64_t slot = 0; slot < 16; ++slot) {
        const int64_t n = slot / 4;
        if (slot == 6 || slot == 10 || slot == 11) {
          EXPECT_TRUE(same_bits(slot_of(s.in.state_pool, slot), slot_of(before, slot))) << s << ", slot " << slot;
          continue;
        }
        const Array start = slot_of(before, 5 * n);
        EXPECT_LE(relative_error(slot_of(s.in.state_pool, slot), alone(s, n, start, slot % 4 + 1).final_state), 2e-6)
            << s;
        EXPECT_LE(relative_error(output_of(s, o, n), alone(s, n, start).o), kBound) << s;
      }
    }
  }
}

TEST_P(DeltaRuleServing, CheckpointsHoldTheStateAfterEachFullBlock) {
  allow_fallback({"q is float32", kDecodeCall});
  for (const Flavour flavour : kServed) {
    // Enough empty sequences make it a decode call.
    for (const size_t sequences : {3, 40}) {
      Shape shape{.tokens = 270, .offsets = {0, 140, 203, 267}, .v_heads = 1};
      shape.offsets.resize(sequences + 1, 267);
      Sample s(flavour, shape);
      s.op.checkpoint_every_n_tokens = 64;
      s.op.state_v_first = flavour.variant == kKda;
      s.in.checkpoints = random_states(s, 4, flavour.variant == kKda ? DType::bfloat16 : DType::float32);
      const Array spare = slot_of(s.in.checkpoints, 3).to(s.in.checkpoints.dtype);
      const Array final_state = run(target(), s.op, s.in).final_state;
      const auto expect_state = [&](const Array& state, int64_t n, int64_t tokens) {
        EXPECT_LE(relative_error(state, alone(s, n, slot_of(s.in.initial_state, n), tokens).final_state), kBound) << s;
      };
      expect_state(slot_of(s.in.checkpoints, 0), 0, 64);
      expect_state(slot_of(s.in.checkpoints, 1), 0, 128);
      expect_state(slot_of(s.in.checkpoints, 2), 2, 64);
      for (const int64_t n : {0, 2}) expect_state(slot_of(final_state, n), n, -1);
      EXPECT_TRUE(same_bits(slot_of(s.in.checkpoints, 3), spare));
    }
  }
}

// These are long enough for the GPU engines to split them, which `cuda` does only without checkpoints.
TEST_P(DeltaRuleServing, ALongPrefillUpdatesItsSlotAndLeavesCheckpoints) {
  for (const Flavour flavour : {Flavour{}, {kKda, DType::float16}}) {
    const bool with_checkpoints = flavour.variant == kGdn;
    Sample s(flavour,
             {.tokens = 6200, .offsets = {0, 70, 3100, 6200}, .v_heads = 1, .key_size = 32, .with_states = false});
    s.in.g = s.in.g.map([](double g) { return g / 50; });
    s.op.state_v_first = !with_checkpoints;
    if (with_checkpoints) s.op.checkpoint_every_n_tokens = 704, s.in.checkpoints = random_states(s, 8);
    s.in.state_pool = random_states(s, 2, with_checkpoints ? DType::float32 : DType::bfloat16);
    s.in.state_indices = indices({0, -1, 1});
    s.in.has_initial_state = Array::of(DType::boolean, {0, 1, 1});
    for (const Array& garbage : {slot_of(s.in.state_pool, 0), s.sequence(1).in.v})
      garbage.assign(Array::full(garbage.dtype, garbage.shape, std::nan("")));
    const Array before = slot_of(s.in.state_pool, 1).to(DType::float32);
    const auto execution = execute(target(), s.op, s.in);
    EXPECT_EQ(execution->plan().steps()[0].engine, target().engines[0].name);
    const Array o = execution->run().at("o");
    EXPECT_TRUE(is_zero(output_of(s, o, 1))) << s;
    for (const int64_t n : {0, 2}) {
      const auto wanted = alone(s, n, n == 0 ? Array{} : before);
      EXPECT_LE(relative_error(output_of(s, o, n), wanted.o), kBound) << s;
      EXPECT_LE(relative_error(slot_of(s.in.state_pool, n / 2), wanted.final_state), kBound) << s;
    }
    for (int64_t n = 1; with_checkpoints && n <= 4; ++n)
      EXPECT_LE(relative_error(slot_of(s.in.checkpoints, 3 + n), alone(s, 2, before, 704 * n).final_state), kBound)
          << s;
  }
}

// The long prompt gets launches of its own. With few multiprocessors, each block of the others takes several places.
TEST_P(DeltaRuleServing, ALongPromptAmongManyEmptyRows) {
  constexpr int64_t kRows = 70;
  Shape shape{.tokens = 6200, .offsets = {0, 1, 21, 6190, 6200}, .v_heads = 1, .key_size = 32, .with_states = false};
  shape.offsets.resize(kRows + 1, 6200);
  Sample s({}, shape);
  s.in.g = s.in.g.map([](double g) { return g / 50; });
  s.in.state_pool = random_states(s, kRows + 1);
  s.in.checkpoint_offsets = Array::generate(DType::int32, {kRows}, [](int64_t n) { return n == 2 ? 4032 : 0; });
  s.in.checkpoint_indices = Array::full(DType::int32, {kRows}, kRows);
  const Array before = s.in.state_pool.to(DType::float32);
  const auto execution = execute(target(), s.op, s.in);
  if (target().name == "hopper_crowded") {
    EXPECT_THAT(execution->plan().explain(),
                testing::ContainsRegex("of 4 sequences in each block, .* apart for the longest"));
  }
  const Array o = execution->run().at("o");
  for (int64_t n = 0; n < 4; ++n) {
    const auto wanted = alone(s, n, slot_of(before, n));
    EXPECT_LE(relative_error(output_of(s, o, n), wanted.o), kBound) << n;
    EXPECT_LE(relative_error(slot_of(s.in.state_pool, n), wanted.final_state), kBound) << n;
  }
  EXPECT_LE(relative_error(slot_of(s.in.state_pool, kRows), alone(s, 2, slot_of(before, 2), 4032).final_state), kBound);
  EXPECT_TRUE(same_bits(s.in.state_pool.slice(0, 4, kRows), before.slice(0, 4, kRows)));
}

TEST_P(DeltaRuleServing, ASlotPastThirtyTwoBits) {
  allow_fallback({kDecodeCall});
  for (const double tokens : {1, 40}) {
    Sample s({}, {.tokens = 40, .offsets = {0, tokens}, .v_heads = 1, .with_states = false});
    for (Array* x : s.by_token()) *x = token_slice(*x, 0, static_cast<int64_t>(tokens), 40);
    const Array before = random_states(s, 3, DType::bfloat16);
    s.in.state_pool = before.with_strides({int64_t{1} << 31, 128 * 128, 128, 1});
    s.in.state_indices = indices({2});
    run(target(), s.op, s.in);
    EXPECT_LE(relative_error(slot_of(s.in.state_pool, 2), alone(s, 0, slot_of(before, 2)).final_state), kBound);
    EXPECT_TRUE(same_bits(slot_of(s.in.state_pool, 0), slot_of(before, 0)));
  }
}

std::vector<Target> serving_targets() {
  std::vector<Target> targets = all_and_crowded_targets();
  targets.push_back(reference());
  return targets;
}

INSTANTIATE_TEST_SUITE_P(, DeltaRuleServing, testing::ValuesIn(serving_targets()), testing::PrintToStringParamName());

TEST(DeltaRuleErrors, Serving) {
  Sample s({}, {.batch = 2, .tokens = 130, .key_size = 8, .value_size = 4, .with_states = false});
  const auto expect_refusal = [&](const std::string& message) {
    EXPECT_THAT([&] { run(reference(), s.op, s.in); },
                testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(message)));
  };
  s.in.state_pool = random_states(s, 3).transposed(2, 3);
  expect_refusal("state_pool has shape [3, 2, 4, 8], but it must be [states,HV,K,V]");
  s.op.state_v_first = true;
  s.in.state_indices = indices({1, 1});
  expect_refusal("state_indices gives slot 1 to sequences 0 and 1");
  s.in.checkpoints = random_states(s, 3);
  expect_refusal("checkpoints must not be given without checkpoint_every_n_tokens");
  s.op.checkpoint_every_n_tokens = 100;
  expect_refusal("checkpoint_every_n_tokens is 100, but it must be a positive multiple of 64");
  s.op.checkpoint_every_n_tokens = 64;
  expect_refusal("checkpoints has 3 states, but it needs 4");
}

}  // namespace
}  // namespace verglas::test
