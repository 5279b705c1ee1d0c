// Batches as a server makes them: prompts, decodes, drafts and empty rows in one call, each equal to its tokens alone.
#include <gmock/gmock.h>

#include <numeric>

#include "indices/faults.h"
#include "serving/models.h"
#include "support/crowded.h"

namespace verglas::test {
namespace {

constexpr int64_t kSlots = 32, kDrafts = 5, kDraftRows = 4;
// The mixers round to 16 bits between their ops.
constexpr double kBound = 0.012;

struct Row {
  int64_t tokens, slot;
  bool resumes = true;
  int64_t checkpoint = 0, checkpoint_slot = -1;
  /// With `Speculation::in_pool` the count of accepted tokens, whose slots follow `slot`. Otherwise the row of
  /// `draft_states`.
  int64_t drafts = -1;
  /// Empty for a chain.
  std::vector<int64_t> parents{};

  int64_t parent(int64_t t) const { return t < std::ssize(parents) ? parents[t] : t - 1; }
};

enum class Speculation : uint8_t { none, in_pool, tree, sliding_windows };

Array slot_of(const Array& states, int64_t slot) { return states.slice(0, slot, slot + 1); }

Dims with_leading(Dims leading, const Dims& shape) {
  for (const int64_t size : shape) leading.push_back(size);
  return leading;
}

// One plan, or on a GPU one captured graph, that serves any rows that fit it.
class Server {
 public:
  Server(const Model& model, const Target& target, int64_t sequences, Speculation speculation,
         bool has_checkpoints = false)
      : model_(model), speculation_(speculation), inputs_(model.by_token) {
    const auto add = [&](const std::string& name, DType dtype, const Dims& shape) {
      inputs_[name] = Array::empty(dtype, shape);
    };
    add("cu_seqlens", DType::int32, {sequences + 1});
    add("state_indices", DType::int32,
        speculation == Speculation::in_pool ? Dims{sequences, kDrafts} : Dims{sequences});
    add("has_initial_state", DType::boolean, {sequences});
    if (has_checkpoints)
      add("checkpoint_offsets", DType::int32, {sequences}), add("checkpoint_indices", DType::int64, {sequences});
    if (speculation == Speculation::in_pool) add("num_accepted_tokens", DType::int64, {sequences});
    if (speculation >= Speculation::tree) add("draft_indices", DType::int32, {sequences});
    if (speculation == Speculation::tree) add("draft_parents", DType::int64, {sequences, kDrafts});
    for (const StateKind& kind : model.states) add_states(kind);
    execution_ = model.execute(target, inputs_);
  }

  Execution& execution() { return *execution_; }
  const Array& operator[](const std::string& name) const { return inputs_.at(name); }

  /// The rows start at token `first`.
  void load(const std::vector<Row>& rows, int64_t first = 0) {
    const auto put = [&](const std::string& name, int64_t value, auto... index) {
      if (inputs_.contains(name)) inputs_[name].put(static_cast<double>(value), index...);
    };
    put("cu_seqlens", first, 0);
    for (int64_t n = 0; n + 1 < inputs_["cu_seqlens"].shape[0]; ++n) {
      const Row row = n < std::ssize(rows) ? rows[n] : Row{0, -1};
      put("cu_seqlens", first += row.tokens, n + 1);
      put("state_indices", row.slot, n);
      for (int64_t t = 1; speculation_ == Speculation::in_pool && t < kDrafts; ++t)
        put("state_indices", row.drafts >= 0 ? row.slot + t : -1, n, t);
      put("has_initial_state", row.resumes, n);
      put("checkpoint_offsets", row.checkpoint, n), put("checkpoint_indices", row.checkpoint_slot, n);
      put("num_accepted_tokens", row.drafts, n), put("draft_indices", row.drafts, n);
      for (int64_t t = 0; t < kDrafts; ++t) put("draft_parents", row.parent(t), n, t);
    }
  }

  Array run() { return execution_->run().at(model_.result); }

  void expect_right(const std::vector<Row>& rows, int64_t first = 0) {
    SCOPED_TRACE(model_.name);
    load(rows, first);
    before_ = expected_ = {};
    for (const StateKind& kind : model_.states) {
      for (const std::string& name : {kind.pool, kind.drafts}) {
        if (inputs_.contains(name))
          before_[name] = inputs_[name].to(kind.dtype), expected_[name] = inputs_[name].to(DType::float32);
      }
    }
    const Array result = run();
    expected_["result"] = Array::full(DType::float32, result.shape, 0);
    for (const Row& row : rows) {
      if (row.slot >= 0) row.drafts >= 0 ? add_drafts(row, first) : add_plain(row, first);
      first += row.tokens;
    }
    expect_parts_close("the result", result, expected_["result"], 1);
    for (const auto& [name, unused] : before_) expect_parts_close(name, inputs_[name], expected_[name], 0);
  }

 private:
  void add_states(const StateKind& kind) {
    Dims shape = with_leading({kSlots}, kind.shape);
    if (kind.is_convolution && speculation_ == Speculation::in_pool) shape[2] += kDrafts - 1;
    const Array pool = random_.normal(kind.dtype, shape, 0.1);
    // As vLLM stores them, with contiguous channels.
    inputs_[kind.pool] = kind.is_convolution ? pool.with_strides({shape[1] * shape[2], 1, shape[1]}) : pool;
    if (speculation_ < Speculation::tree) return;
    shape = with_leading({kDraftRows, kDrafts}, kind.shape);
    inputs_[kind.drafts] = random_.normal(kind.dtype, shape);
    if (speculation_ != Speculation::sliding_windows) return;
    Array& drafts = inputs_[kind.drafts];
    if (kind.is_convolution) {
      const int64_t width = kDrafts + shape[3] - 1;
      drafts = drafts.viewed(shape, {shape[2] * width, 1, width, 1});
    } else {
      // Rows that start at odd elements.
      Dims strides = drafts.strides;
      ++strides[0];
      drafts = drafts.with_strides(strides);
    }
  }

  std::vector<Array> initial_states(const Row& row) {
    const int64_t accepted = speculation_ == Speculation::in_pool ? std::max<int64_t>(row.drafts, 1) - 1 : 0;
    std::vector<Array> states;
    for (const StateKind& kind : model_.states) {
      const Array state = kind.is_convolution
                              ? slot_of(before_[kind.pool], row.slot).slice(2, accepted, accepted + kConvWidth - 1)
                              : slot_of(before_[kind.pool], row.slot + accepted);
      states.push_back(row.resumes ? state : Array::full(state.dtype, state.shape, 0));
    }
    return states;
  }

  void add_plain(const Row& row, int64_t first) {
    const auto store = [&](int64_t tokens, int64_t slot) {
      std::vector<int64_t> path(tokens);
      std::iota(path.begin(), path.end(), first);
      const Arrays alone = model_.alone(path, initial_states(row));
      expected_["result"].slice(1, first, first + tokens).assign(alone.at(model_.result));
      for (const StateKind& kind : model_.states)
        slot_of(expected_[kind.pool], slot).slice(2, 0, kind.shape[1]).assign(alone.at(kind.final));
    };
    if (row.checkpoint > 0 && row.checkpoint_slot >= 0) store(row.checkpoint, row.checkpoint_slot);
    store(row.tokens, row.slot);
  }

  void add_drafts(const Row& row, int64_t first) {
    for (int64_t t = 0; t < row.tokens; ++t) {
      std::vector<int64_t> path;
      for (int64_t token = t; token >= 0; token = row.parent(token)) path.insert(path.begin(), first + token);
      const Arrays alone = model_.alone(path, initial_states(row));
      expected_["result"]
          .slice(1, first + t, first + t + 1)
          .assign(alone.at(model_.result).slice(1, std::ssize(path) - 1, std::ssize(path)));
      for (const StateKind& kind : model_.states) {
        const Array& state = alone.at(kind.final);
        if (speculation_ != Speculation::in_pool) {
          slot_of(expected_[kind.drafts], row.drafts)
              .slice(1, t, t + 1)
              .assign(state.viewed(with_leading({1}, state.shape), with_leading({0}, state.strides)));
        } else if (kind.is_convolution) {
          slot_of(expected_[kind.pool], row.slot).slice(2, t, t + kConvWidth - 1).assign(state);
        } else {
          slot_of(expected_[kind.pool], row.slot + t).assign(state);
        }
      }
    }
    if (speculation_ == Speculation::sliding_windows) overlap_windows(row);
  }

  // The windows after a row's last draft share columns with those before.
  void overlap_windows(const Row& row) {
    if (!model_.states[0].is_convolution || row.tokens == 0) return;
    const Array windows = slot_of(expected_[model_.states[0].drafts], row.drafts);
    for (int64_t t = row.tokens; t < kDrafts; ++t)
      windows.slice(1, t, t + 1)
          .slice(3, 0, kConvWidth - 2)
          .assign(windows.slice(1, t - 1, t).slice(3, 1, kConvWidth - 1));
  }

  // A token's error varies more than that of a whole state.
  static void expect_parts_close(const std::string& name, const Array& actual, const Array& expected, int axis) {
    EXPECT_LE(relative_error(actual, expected), kBound) << name;
    for (int64_t i = 0; i < actual.shape[axis]; ++i) {
      ASSERT_LE(relative_error(actual.slice(axis, i, i + 1), expected.slice(axis, i, i + 1)),
                axis == 0 ? kBound : 5 * kBound)
          << name << ", at " << i;
    }
  }

  const Model& model_;
  Speculation speculation_;
  Random random_{2};
  Arrays inputs_, before_, expected_;
  std::unique_ptr<Execution> execution_;
};

class Batches : public TargetTest {
 protected:
  void SetUp() override {
    TargetTest::SetUp();
    allow_fallback({kConvolution, kNorm, kDecodeCall, kDraftTokens});
  }
};

TEST_P(Batches, OnePlanServesAnyMixOfPromptsAndDecodes) {
  for (const Model& model : serving_models(250)) {
    Server server(model, target(), 40, Speculation::none, true);
    server.expect_right({{1, 3},
                         {0, 4},
                         {1, -1},
                         {8, 5, false},
                         {0, 6, false},
                         {130, 7, true, 64, 8},
                         {20, -1},
                         {9, 9, false},
                         {64, 10, false, 64, 0},
                         {1, 1, true, 64, -1}},
                        3);
    // More short prompts than the chunked kernels have places for.
    std::vector<Row> rows(12);
    for (int64_t n = 0; n < 12; ++n) rows[n] = {9 + n % 2, n};
    rows.push_back({136, 12, true, 128, 13});
    server.expect_right(rows);
    server.expect_right({{1, 2}, {2, 0}});
  }
}

TEST_P(Batches, DraftsInThePoolShareACallWithPlainRows) {
  for (const int64_t prompt : {3, 70}) {
    for (const Model& model : serving_models(prompt + 14)) {
      Server(model, target(), 6, Speculation::in_pool, true)
          .expect_right({{.tokens = 5, .slot = 0, .drafts = 3},
                         {1, 5},
                         {prompt, 6, true, prompt / 64 * 64, 7},
                         {.tokens = 2, .slot = 10, .drafts = 5},
                         {.tokens = 0, .slot = 15, .drafts = 2},
                         {4, 8, false}});
    }
  }
}

TEST_P(Batches, EachPathOfATreeEqualsItsTokensAlone) {
  for (const int64_t prompt : {2, 70}) {
    for (const Model& model : serving_models(prompt + 17)) {
      Server server(model, target(), 6, Speculation::tree);
      server.expect_right({{.tokens = 5, .slot = 1, .drafts = 2, .parents = {-1, 0, 0, 1, 2}},
                           {prompt, 2},
                           {.tokens = 5, .slot = 0, .resumes = false, .drafts = 0, .parents = {-1, -1, 0, 2, -1}},
                           {.tokens = 3, .slot = -1, .drafts = 0},
                           {.tokens = 3, .slot = 7, .drafts = 3, .parents = {-1, -1, 1}},
                           {.tokens = 0, .slot = 8, .resumes = false, .drafts = 1}});
    }
  }
}

TEST_P(Batches, TheStatesOfAChainMayBeSlidingWindows) {
  for (const Model& model : serving_models(9)) {
    Server(model, target(), 3, Speculation::sliding_windows)
        .expect_right({{.tokens = 5, .slot = 4, .drafts = 3}, {1, 0}, {.tokens = 3, .slot = 2, .drafts = 1}});
  }
}

TEST_P(Batches, APromptWithACountOfAcceptedTokensIsAnError) {
  for (const int64_t tokens : {8, 70}) {
    for (const Model& model : serving_models(tokens)) {
      Server server(model, target(), 2, Speculation::in_pool);
      server.load({{.tokens = 1, .slot = 0, .drafts = 1}, {.tokens = tokens - 1, .slot = 5, .drafts = 0}});
      EXPECT_THAT(error_of(server.execution()), testing::HasSubstr(concat("sequence 1 has ", tokens - 1, " drafts")));
    }
  }
}

TEST_P(Batches, BadIndicesAreNamed) {
  const auto draft = [](int64_t tokens, int64_t slot, int64_t row, std::vector<int64_t> parents = {}) {
    return Row{.tokens = tokens, .slot = slot, .drafts = row, .parents = std::move(parents)};
  };
  const std::pair<std::vector<Row>, std::string> faults[] = {
      {{{70, 0, true, 32, 1}}, "checkpoint_offsets[0] is 32, but it must be a multiple of 64"},
      {{{1, 2}, {70, 0, true, 128, 1}}, "checkpoint_offsets[1] is 128, but it must be from 0 to 70"},
      {{{70, 0, true, 64, 2}, {1, 2}}, "checkpoint_indices[0] is 2, but sequence 1 uses that already"},
      {{{64, 0, true, 64, 2}, {64, 1, true, 64, 2}}, "checkpoint_indices[1] is 2, but sequence 0 uses that already"},
      {{draft(2, 0, 1), draft(2, 1, 1)}, "draft_indices[1] is 1, but sequence 0 uses that already"},
      {{draft(2, 0, 4)}, "draft_indices[0] is 4, but it must be at most 3"},
      {{draft(6, 0, 0)}, "sequence 0 has 6 drafts, but there is room for the states of 5"},
      {{draft(3, 0, 0, {-1, 0, 2})}, "draft_parents[0, 2] is 2, but it must be -1 or an earlier token"}};
  for (const Model& model : serving_models(128)) {
    for (const auto& [rows, message] : faults) {
      Server server(model, target(), 2, Speculation::tree, true);
      server.load(rows);
      EXPECT_THAT([&] { server.run(); }, testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(message)))
          << model.name;
      if (!is_gpu(target())) continue;
      const Row& row = rows.back().checkpoint > 0 ? rows.back() : rows.front();
      if (row.checkpoint > 0) {
        EXPECT_TRUE(is_all_nan(slot_of(server["state_pool"], row.checkpoint_slot))) << message;
      } else if (row.drafts < kDraftRows) {
        EXPECT_TRUE(is_all_nan(slot_of(server["draft_states"], row.drafts))) << message;
      }
      EXPECT_FALSE(is_all_nan(slot_of(server["state_pool"], 9))) << message;
    }
  }
}

std::vector<Target> serving_targets() {
  std::vector<Target> targets = all_and_crowded_targets();
  targets.push_back(reference());
  return targets;
}

INSTANTIATE_TEST_SUITE_P(, Batches, testing::ValuesIn(serving_targets()), testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
