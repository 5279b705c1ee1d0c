// The workspace of `hopper`'s backward pass on a made-up GPU, against the formula in micro_batches.cuh.
#include <gmock/gmock.h>

#include "delta_rule/samples.h"

namespace verglas::test {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr int64_t kBudget = 3500, kLeastBudget = 16 << 20, kBytesOfASplitPoint = 262144;

struct Training {
  DeltaRule op;
  int64_t sequences = 1;
  /// Of each sequence of a plain batch, or of all packed ones together.
  int64_t tokens = 1;
  bool packed = false;
  int64_t k_heads = 1, v_heads = 2;

  int64_t batch() const { return packed ? 1 : sequences; }
  int64_t chunks() const { return packed ? tokens / 64 + sequences : sequences * ((tokens + 63) / 64); }
  int64_t budget() const { return std::max(kBudget * batch() * tokens * v_heads, kLeastBudget); }

  Plan plan() const {
    Graph graph;
    const auto input = [&](std::string_view name, const Dims& shape, DType type = DType::bfloat16) {
      return graph.input(name, TensorSpec::contiguous(type, shape, Device::cuda()));
    };
    const Value keys = input("keys", {batch(), tokens, k_heads, 128});
    const Value values = input("values", {batch(), tokens, v_heads, 128});
    DeltaRuleBackward::Inputs<Value> in{.q = keys, .k = keys, .v = values, .g = values, .d_o = values};
    if (op.variant == kGdn2) {
      in.b = in.w = values;
    } else {
      in.beta = input("scalars", {batch(), tokens, v_heads});
    }
    if (op.variant == kGdn) in.g = in.beta;
    if (packed) in.cu_seqlens = input("offsets", {sequences + 1}, DType::int32);
    // A gradient that is no output would be in the workspace.
    const auto out = graph.add(DeltaRuleBackward{op}, in);
    int count = 0;
    for (const Value& x : {out.d_q, out.d_k, out.d_v, out.d_g, out.d_beta, out.d_b, out.d_w}) {
      if (x) graph.output(concat("gradient", count++), x);
    }
    return graph.plan({.engine = "hopper", .device = made_up_gpu(90)});
  }
};

std::ostream& operator<<(std::ostream& out, const Training& t) {
  return out << t.op.label() << ", " << t.sequences << (t.packed ? " sequences in " : " sequences of ") << t.tokens
             << " tokens, " << t.k_heads << " and " << t.v_heads << " heads";
}

// Short, odd and packed lengths, and those from 2049 on, where there are just enough tokens for split points.
std::vector<Training> trainings() {
  std::vector<Training> all;
  for (const DeltaVariant variant : {kGdn, kKda, kGdn2}) {
    for (const int64_t tokens : {1, 9, 20, 40, 63, 64, 65, 81, 129, 257, 2049, 2112, 2561, 8191, 32768}) {
      for (const auto& [k_heads, v_heads] : {std::pair{1, 1}, {1, 2}, {2, 8}, {32, 32}, {16, 48}}) {
        for (const auto& [sequences, packed] :
             {std::pair{1, false}, {3, false}, {200, false}, {1, true}, {4, true}, {8, true}, {200, true}}) {
          for (const bool gate : {false, true})
            all.push_back(
                {{.variant = variant, .use_gate_in_kernel = gate}, sequences, tokens, packed, k_heads, v_heads});
        }
      }
    }
  }
  return all;
}

// The number after `words` in the plan's detail.
int64_t number_after(const Plan& plan, const std::string& words, int64_t otherwise) {
  const std::string detail = plan.steps()[0].detail;
  const size_t at = detail.find(words);
  return at == std::string::npos ? otherwise : std::stoll(detail.substr(at + words.size()));
}

class HopperWorkspace : public testing::Test {
 protected:
  void SetUp() override {
    if (!VERGLAS_HAS_CUDA) GTEST_SKIP() << "built without CUDA";
  }
};

TEST_F(HopperWorkspace, IsWhatTheManualSays) {
  for (Training t : trainings()) {
    const Plan plan = t.plan();
    const int64_t each = number_after(plan, "micro-batches of ", t.sequences),
                  split_points = number_after(plan, "up to ", 0);
    // A shorter last micro-batch may be set up otherwise.
    if (t.sequences % each != 0) continue;
    t.sequences = each;
    const bool vector = t.op.variant != kGdn, ahead = plan.steps()[0].detail.find("ahead") != std::string::npos;
    const int64_t by_padded_token = vector ? 2070 : ahead ? 1572 : 1024;
    const int64_t parameters = !t.op.use_gate_in_kernel ? 0 : vector ? 1024 : 8;
    const int64_t by_token = vector && t.v_heads > t.k_heads ? 512 : 256;
    const int64_t arrays = t.v_heads * (t.chunks() * 64 * by_padded_token + (t.chunks() + 1) * parameters +
                                        t.batch() * t.tokens * by_token + split_points * kBytesOfASplitPoint);
    const int64_t lists = 12 * t.chunks() + 24 * t.sequences + 72 * split_points + 2048;
    EXPECT_GE(plan.workspace_bytes(), arrays) << t;
    EXPECT_LE(plan.workspace_bytes(), arrays + lists) << t;
  }
}

TEST_F(HopperWorkspace, KeepsItsBudgetAtAnyLength) {
  for (const Training& t : trainings()) {
    // No micro-batch is less than a sequence, whose padding passes the budget only at up to 146 tokens.
    constexpr int64_t kOneShortSequence = 520'000;
    EXPECT_LE(t.plan().workspace_bytes(), std::max(t.budget(), t.v_heads * kOneShortSequence)) << t;
  }
}

TEST_F(HopperWorkspace, HasMicroBatchesOnlyForShortSequences) {
  for (const Training& t : trainings()) {
    if (t.batch() * t.tokens < 147 * t.sequences) continue;
    EXPECT_THAT(t.plan().steps()[0].detail, Not(HasSubstr("micro-batches"))) << t;
  }
}

TEST_F(HopperWorkspace, GivesUpSplitsToKeepTheBudget) {
  const auto detail = [](int64_t sequences) {
    return Training{{.variant = kKda}, sequences, 2049, true}.plan().steps()[0].detail;
  };
  EXPECT_THAT(detail(2), HasSubstr("split points"));
  EXPECT_THAT(detail(20), Not(HasSubstr("split points")));
}

}  // namespace
}  // namespace verglas::test
