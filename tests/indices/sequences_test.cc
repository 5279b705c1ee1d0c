// Bad offsets, slots and counts of accepted tokens, in every kernel that serves sequences.
#include <numeric>

#include "indices/faults.h"
#include "support/compare.h"

namespace verglas::test {
namespace {

constexpr DType kBf16 = DType::bfloat16;
constexpr int64_t kNullSlot = 0, kSpareSlots = 3;

enum class Ops : uint8_t { conv, delta_rule, fused_step };

struct Workload {
  std::string name;
  Ops ops;
  int64_t sequences = 5, tokens_each = 1, head_size = 32, width = 4, drafts = 0;
  bool is_packed = true, has_pool = true;
  DType index_type = DType::int32;

  int64_t slots_each() const { return ops == Ops::delta_rule && drafts > 0 ? drafts : 1; }
  // A packed call has a token before its first sequence, and one after its last.
  int64_t first_token(int64_t n) const { return 1 + n * tokens_each; }
  int64_t tokens() const { return first_token(sequences) + 1; }
};

const std::vector<Workload>& workloads() {
  static const std::vector<Workload> all{
      {.name = "conv decode", .ops = Ops::conv},
      {.name = "conv decode of a batch", .ops = Ops::conv, .is_packed = false, .index_type = DType::int64},
      {.name = "conv decode without a pool", .ops = Ops::conv, .has_pool = false},
      {.name = "conv decode of any width", .ops = Ops::conv, .head_size = 100, .width = 11},
      {.name = "conv decode of 100", .ops = Ops::conv, .sequences = 100, .head_size = 8},
      {.name = "conv decode of 600", .ops = Ops::conv, .sequences = 600, .head_size = 8},
      {.name = "conv with drafts", .ops = Ops::conv, .tokens_each = 3, .drafts = 3},
      {.name = "conv prefill", .ops = Ops::conv, .tokens_each = 40},
      {.name = "decode", .ops = Ops::delta_rule, .head_size = 128, .index_type = DType::int64},
      {.name = "decode of a batch", .ops = Ops::delta_rule, .is_packed = false},
      {.name = "decode without a pool", .ops = Ops::delta_rule, .has_pool = false},
      {.name = "decode of 100", .ops = Ops::delta_rule, .sequences = 100, .head_size = 8},
      {.name = "decode of 600", .ops = Ops::delta_rule, .sequences = 600, .head_size = 8},
      {.name = "decode step by step", .ops = Ops::delta_rule, .tokens_each = 2, .head_size = 30},
      {.name = "drafts", .ops = Ops::delta_rule, .tokens_each = 3, .drafts = 3},
      {.name = "drafts step by step", .ops = Ops::delta_rule, .tokens_each = 3, .head_size = 30, .drafts = 3},
      {.name = "drafts of 70", .ops = Ops::delta_rule, .sequences = 70, .tokens_each = 3, .head_size = 8, .drafts = 3},
      {.name = "prefill", .ops = Ops::delta_rule, .tokens_each = 70, .head_size = 128},
      {.name = "prefill of a batch", .ops = Ops::delta_rule, .tokens_each = 70, .head_size = 128, .is_packed = false},
      {.name = "prefill without a pool", .ops = Ops::delta_rule, .tokens_each = 70, .has_pool = false},
      {.name = "fused step", .ops = Ops::fused_step},
      {.name = "fused step without a pool", .ops = Ops::fused_step, .has_pool = false}};
  return all;
}

// x holds one head of q, one of k and two of v. The call has the pool's slots from 1 on, and not its last two.
Arrays inputs_of(const Workload& c) {
  Random random(1);
  const int64_t batch = c.is_packed ? 1 : c.sequences, tokens = c.is_packed ? c.tokens() : c.tokens_each;
  const int64_t size = c.head_size, slots = c.sequences * c.slots_each() + kSpareSlots;
  Arrays in{{"x", random.normal(kBf16, {batch, tokens, 4 * size})}};
  if (c.is_packed)
    in["cu_seqlens"] = Array::generate(c.index_type, {c.sequences + 1}, [&](int64_t n) { return c.first_token(n); });
  if (c.has_pool) {
    const Dims shape = c.slots_each() > 1 ? Dims{c.sequences, c.drafts} : Dims{c.sequences};
    in["state_indices"] = Array::generate(c.index_type, shape, [](int64_t i) { return i + 1; });
  }
  if (c.drafts > 0) in["num_accepted_tokens"] = Array::full(c.index_type, {c.sequences}, 2);
  if (c.ops != Ops::delta_rule) {
    const int64_t length = c.width - 1 + std::max<int64_t>(c.drafts - 1, 0);
    in["weight"] = random.normal(kBf16, {4 * size, c.width}, 0.5);
    if (c.has_pool) in["conv_pool"] = random.normal(kBf16, {slots, length, 4 * size}).transposed(1, 2);
  }
  if (c.ops != Ops::conv) {
    in["g"] = random.uniform(DType::float32, {batch, tokens, 2}, -0.1, 0);
    in["beta"] = random.uniform(DType::float32, {batch, tokens, 2}, 0, 1);
    // Its slots have gaps, which must stay as they are.
    if (c.has_pool) in["pool"] = random.normal(DType::float32, {slots, 2, size, size + 4}).slice(3, 0, size);
  }
  return in;
}

Values build(const Workload& c, Graph& graph, Values& in) {
  const auto null_slot = c.has_pool ? std::optional(kNullSlot) : std::nullopt;
  Values out{{"y", in["x"]}};
  if (c.ops != Ops::delta_rule) {
    const auto [y, state] = graph.add(CausalConv1d{.output_final_state = !c.has_pool, .null_slot = null_slot},
                                      {.x = in["x"],
                                       .weight = in["weight"],
                                       .cu_seqlens = in["cu_seqlens"],
                                       .state_pool = in["conv_pool"],
                                       .state_indices = in["state_indices"],
                                       .num_accepted_tokens = in["num_accepted_tokens"]});
    out = {{"y", y}, {"conv_state", state}};
  }
  if (c.ops == Ops::conv) return out;
  const TensorSpec x = graph.spec(out["y"]);
  const auto heads = [&](int64_t first, int64_t count) {
    return graph.view(out["y"], {x.shape[0], x.shape[1], count, c.head_size},
                      {x.strides[0], x.strides[1], c.head_size, 1}, first * c.head_size);
  };
  const DeltaRule op{.output_final_state = !c.has_pool, .use_qk_l2norm_in_kernel = true, .null_slot = null_slot};
  const auto rule = graph.add(op, {.q = heads(0, 1),
                                   .k = heads(1, 1),
                                   .v = heads(2, 2),
                                   .g = in["g"],
                                   .beta = in["beta"],
                                   .cu_seqlens = in["cu_seqlens"],
                                   .state_pool = in["pool"],
                                   .state_indices = in["state_indices"],
                                   .num_accepted_tokens = in["num_accepted_tokens"]});
  out["y"] = c.ops == Ops::fused_step ? graph.add(RmsNorm{}, {.x = rule.o}).y : rule.o;
  out["state"] = rule.final_state;
  return out;
}

// A call that has run once with valid indices, so that on a GPU the later runs are replays.
class Trial {
 public:
  Trial(const Target& target, const Workload& call)
      : in(inputs_of(call)), target_(target), call_(call), execution_(target, builder(), in) {
    EXPECT_EQ(error_of(execution_), "");
    restore();
  }

  // `touched` are the sequences whose outputs and states must be NaN on a GPU.
  void expect_fault(const std::string& message, const std::vector<int64_t>& touched) {
    EXPECT_EQ(error_of(execution_),
              concat(call_.ops == Ops::delta_rule ? "gated_delta_net: " : "causal_conv1d: ", message));
    if (is_gpu(target_)) {
      for (const int64_t n : touched) expect_poisoned(n);
      expect_other_slots_unchanged();
    }
    restore();
    expect_right();
  }

  void expect_right(const std::function<void(Arrays&)>& change_for_reference = [](Arrays&) {}) {
    Arrays copies;
    for (const auto& [name, x] : in) copies[name] = x.with_strides(x.strides);
    change_for_reference(copies);
    Execution expected(reference(), builder(), copies);
    ASSERT_EQ(error_of(execution_), "");
    for (const auto& [name, x] : expected.run()) EXPECT_LT(relative_error(output(name), x), 0.02) << name;
    for (const auto& [name, x] : copies) {
      if (!name.ends_with("pool")) continue;
      EXPECT_LT(relative_error(in[name], x), 0.02) << name;
    }
    restore();
  }

  const Array& output(const std::string& name) const { return execution_.outputs().at(name); }

  Arrays in;

 private:
  Builder builder() const { return std::bind_front(build, call_); }

  void restore() {
    for (const auto& [name, x] : inputs_of(call_)) in[name].assign(x);
  }

  void expect_poisoned(int64_t n) {
    SCOPED_TRACE(concat("sequence ", n));
    const Array& y = output("y");
    EXPECT_TRUE(is_all_nan(call_.is_packed ? y.slice(1, call_.first_token(n), call_.first_token(n + 1))
                                           : y.slice(0, n, n + 1)));
    for (const auto& [name, x] : execution_.outputs()) {
      if (!name.ends_with("state")) continue;
      EXPECT_TRUE(is_all_nan(x.slice(0, n, n + 1))) << name;
    }
    for (const auto& [name, x] : in) {
      for (int64_t column = 0; name.ends_with("pool") && column < call_.slots_each(); ++column) {
        const auto slot = static_cast<int64_t>(in["state_indices"].at(n, column));
        EXPECT_TRUE(is_all_nan(x.slice(0, slot, slot + 1))) << name << ", slot " << slot;
      }
    }
  }

  void expect_other_slots_unchanged() {
    for (const auto& [name, before] : inputs_of(call_)) {
      if (!name.ends_with("pool")) continue;
      for (const int64_t slot : {kNullSlot, before.shape[0] - 2, before.shape[0] - 1})
        EXPECT_TRUE(same_bits(in[name].slice(0, slot, slot + 1), before.slice(0, slot, slot + 1))) << name << slot;
    }
  }

  const Target& target_;
  Workload call_;
  Execution execution_;
};

class Sequences : public TargetTest {};

TEST_P(Sequences, BadOffsets) {
  allow_fallback({kConvolution, kDecodeCall, kDraftTokens});
  for (const Workload& c : workloads()) {
    if (!c.is_packed) continue;
    SCOPED_TRACE(c.name);
    Trial trial(target(), c);
    const Array offsets = trial.in["cu_seqlens"];
    std::vector<int64_t> all(c.sequences);
    std::iota(all.begin(), all.end(), 0);
    const std::string range = concat(", but it must be from 0 to ", c.tokens());

    offsets.put(0, c.sequences - 2);
    trial.expect_fault(
        concat("cu_seqlens[", c.sequences - 2, "] is 0, but offsets must not fall, and the one before is ",
               c.first_token(c.sequences - 3)),
        all);
    offsets.put(static_cast<double>(c.tokens() + 1), c.sequences);
    trial.expect_fault(concat("cu_seqlens[", c.sequences, "] is ", c.tokens() + 1, range), all);
    offsets.put(-1, 0);
    trial.expect_fault(concat("cu_seqlens[0] is -1", range), all);
    // The first of two is named. Its lower half alone would be a valid offset.
    const int64_t huge = (c.index_type == DType::int64 ? int64_t{1} << 32 : 1 << 30) + c.first_token(1);
    offsets.put(static_cast<double>(huge), 1);
    trial.expect_fault(concat("cu_seqlens[1] is ", huge, range), all);
  }
}

TEST_P(Sequences, SharedSlots) {
  allow_fallback({kConvolution, kDecodeCall, kDraftTokens});
  for (const Workload& c : workloads()) {
    if (!c.has_pool) continue;
    SCOPED_TRACE(c.name);
    Trial trial(target(), c);
    const Array slots = trial.in["state_indices"];
    const int64_t last = c.sequences - 1;
    const double slot = slots.at(1, c.slots_each() / 2);
    slots.put(slot, last, c.slots_each() - 1);
    trial.expect_fault(concat("state_indices gives slot ", slot, " to sequences 1 and ", last,
                              ", but only padding (a negative slot, or null_slot) may repeat"),
                       {1, last});
  }
}

TEST_P(Sequences, PaddingAndASequencesOwnSlotMayRepeat) {
  allow_fallback({kConvolution, kDecodeCall, kDraftTokens});
  for (const Workload& c : workloads()) {
    if (!c.has_pool) continue;
    SCOPED_TRACE(c.name);
    Trial trial(target(), c);
    for (const double padding : {-1.0, double{kNullSlot}, 1e6}) {
      const Array slots = trial.in["state_indices"];
      host::fill(slots.slice(0, 1, 4), padding);
      host::fill(slots.slice(0, 0, 1), 1);
      trial.expect_right();
    }
  }
}

TEST_P(Sequences, AcceptedTokens) {
  allow_fallback({kConvolution, kDraftTokens});
  for (const Workload& c : workloads()) {
    if (c.drafts == 0) continue;
    SCOPED_TRACE(c.name);
    Trial trial(target(), c);
    const Array accepted = trial.in["num_accepted_tokens"];
    for (const int64_t count : {int64_t{INT32_MAX}, c.drafts + 1}) {
      accepted.put(static_cast<double>(count), 3);
      trial.expect_fault(concat("num_accepted_tokens[3] is ", count, ", but it must be at most ", c.drafts), {3});
    }
    accepted.put(0, 3);
    trial.expect_right([](Arrays& in) { in["num_accepted_tokens"].put(1, 3); });
    // Padding may hold any count.
    accepted.put(99, 3);
    host::fill(trial.in["state_indices"].slice(0, 3, 4), -1);
    trial.expect_right();
  }
}

TEST_P(Sequences, ASlotIsFoundSharedInAPoolOfAnySize) {
  allow_fallback({kConvolution});
  Random random(2);
  const int64_t slots = 200'000;
  const InputArrays<CausalConv1d> in{.x = random.normal(kBf16, {3, 20, 1}),
                                     .weight = random.normal(kBf16, {1, 2}),
                                     .state_pool = Array::full(kBf16, {slots, 1, 1}, 1),
                                     .state_indices = Array::of(DType::int32, {7, 7 + 65536, slots - 1})};
  const auto execution = execute(target(), CausalConv1d{}, in);
  EXPECT_EQ(error_of(*execution), "");
  in.state_indices.put(slots - 1, 0);
  EXPECT_THAT(error_of(*execution), testing::HasSubstr("gives slot 199999 to sequences 0 and 2"));
}

TEST_P(Sequences, TheOffsetsOfNoSequenceAreCheckedToo) {
  allow_fallback({"there are no tokens"});
  Random random(3);
  const Array x = random.normal(kBf16, {1, 4, 1, 8}), gate = random.uniform(kBf16, {1, 4, 1}, -1, 0);
  const auto execution =
      execute(target(), DeltaRule{},
              {.q = x, .k = x, .v = x, .g = gate, .beta = gate, .cu_seqlens = Array::of(DType::int32, {5})});
  EXPECT_EQ(error_of(*execution), "gated_delta_net: cu_seqlens[0] is 5, but it must be from 0 to 4");
  EXPECT_EQ(is_all_nan(execution->outputs().at("o")), is_gpu(target()));
}

INSTANTIATE_TEST_SUITE_P(, Sequences, testing::ValuesIn(one_target_of_each_engine()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
