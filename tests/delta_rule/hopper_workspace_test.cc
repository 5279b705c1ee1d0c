// The workspace of `hopper`'s backward pass on a made-up GPU, against the formula in docs/hopper_delta_rule.md.
#include <gmock/gmock.h>

#include "delta_rule/samples.h"

namespace verglas::test {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr int64_t kBudget = 3500, kBytesOfACut = 262144;

struct Training {
  DeltaRule op;
  int64_t sequences = 1;
  /// Of each sequence of a plain batch, or of all packed ones together.
  int64_t tokens = 1;
  bool packed = false;
  int64_t k_heads = 1, v_heads = 2, head_size = 128;
  DType dtype = DType::bfloat16;

  int64_t batch() const { return packed ? 1 : sequences; }
  int64_t slots() const { return packed ? tokens / 64 + sequences : sequences * ((tokens + 63) / 64); }
  int64_t budget() const { return kBudget * batch() * tokens * v_heads; }

  Plan plan(const PlanOptions& options) const {
    Graph graph;
    const auto input = [&](std::string_view name, const Dims& shape, DType type) {
      return graph.input(name, TensorSpec::contiguous(type, shape, Device::cuda()));
    };
    const Value keys = input("keys", {batch(), tokens, k_heads, head_size}, dtype);
    const Value values = input("values", {batch(), tokens, v_heads, head_size}, dtype);
    DeltaRuleBackward::Inputs<Value> in{.q = keys, .k = keys, .v = values, .g = values, .d_o = values};
    if (op.variant == kGdn2) {
      in.b = in.w = values;
    } else {
      in.beta = input("scalars", {batch(), tokens, v_heads}, dtype);
    }
    if (op.variant == kGdn) in.g = in.beta;
    if (packed) in.cu_seqlens = input("offsets", {sequences + 1}, DType::int32);
    // A gradient that is no output would be in the workspace.
    const auto out = graph.add(DeltaRuleBackward{op}, in);
    int count = 0;
    for (const Value& x : {out.d_q, out.d_k, out.d_v, out.d_g, out.d_beta, out.d_b, out.d_w}) {
      if (x) graph.output(concat("gradient", count++), x);
    }
    return graph.plan(options);
  }
  Plan plan_on(const char* engine) const { return plan({.engine = engine, .device = made_up_gpu(90)}); }
  std::string engine() const { return plan({.device = made_up_gpu(90)}).steps()[0].engine; }
};

std::ostream& operator<<(std::ostream& out, const Training& t) {
  return out << t.op.label() << ", " << t.sequences << (t.packed ? " sequences in " : " sequences of ") << t.tokens
             << " tokens, " << t.k_heads << " and " << t.v_heads << " heads of " << t.head_size << " in " << t.dtype;
}

// Short, odd and packed lengths, and those from 2049 on, where there are just enough tokens for cuts.
std::vector<Training> trainings() {
  std::vector<Training> all;
  for (const DeltaVariant variant : {kGdn, kKda, kGdn2}) {
    for (const int64_t tokens : {9, 20, 40, 63, 64, 65, 81, 129, 257, 2049, 2112, 2561, 8191, 32768}) {
      for (const auto& [k_heads, v_heads] : {std::pair{1, 1}, {1, 2}, {2, 8}, {32, 32}, {16, 48}}) {
        for (const auto& [sequences, packed] :
             {std::pair{1, false}, {3, false}, {1, true}, {4, true}, {8, true}, {200, true}}) {
          if (packed && tokens <= 8 * int64_t{sequences}) continue;
          for (const bool gate : {false, true})
            all.push_back(
                {{.variant = variant, .use_gate_in_kernel = gate}, sequences, tokens, packed, k_heads, v_heads});
        }
      }
    }
  }
  return all;
}

int64_t cuts_of(const Plan& plan) {
  const std::string detail = plan.steps()[0].detail;
  const size_t at = detail.find("up to ");
  return at == std::string::npos ? 0 : std::stoll(detail.substr(at + 6));
}

class HopperWorkspace : public testing::Test {
 protected:
  void SetUp() override {
    if (!VERGLAS_HAS_CUDA) GTEST_SKIP() << "built without CUDA";
  }
};

TEST_F(HopperWorkspace, IsWhatTheManualSays) {
  for (const Training& t : trainings()) {
    const Plan plan = t.plan_on("hopper");
    const bool vector = t.op.variant != kGdn, ahead = plan.steps()[0].detail.find("ahead") != std::string::npos;
    const int64_t by_padded_token = vector ? 2062 : ahead ? 1572 : 1024;
    const int64_t by_slot = 64 * by_padded_token + (!t.op.use_gate_in_kernel ? 0 : vector ? 1024 : 8);
    const int64_t by_token = vector && t.v_heads > t.k_heads ? 512 : 256, cuts = cuts_of(plan);
    const int64_t arrays = t.v_heads * (t.slots() * by_slot + t.batch() * t.tokens * by_token + cuts * kBytesOfACut);
    const int64_t lists = 12 * t.slots() + 24 * t.sequences + 72 * cuts + 2048;
    EXPECT_GE(plan.workspace_bytes(), arrays) << t;
    EXPECT_LE(plan.workspace_bytes(), arrays + lists) << t;
  }
}

TEST_F(HopperWorkspace, PassesItsBudgetOnlyThroughPadding) {
  for (const Training& t : trainings()) {
    const Plan plan = t.plan_on("hopper");
    if (plan.workspace_bytes() <= t.budget()) continue;
    EXPECT_GT(plan.workspace_bytes() - t.v_heads * cuts_of(plan) * kBytesOfACut, t.budget()) << t;
    EXPECT_LT(t.batch() * t.tokens, (t.packed ? 147 : 134) * t.sequences) << t;
  }
}

TEST_F(HopperWorkspace, GivesUpCutsOnlyIfThatKeepsTheBudget) {
  const auto detail = [](int64_t sequences) {
    return Training{{.variant = kKda}, sequences, 2049, true}.plan_on("hopper").steps()[0].detail;
  };
  EXPECT_THAT(detail(2), HasSubstr("cuts"));
  EXPECT_THAT(detail(8), Not(HasSubstr("cuts")));
  EXPECT_THAT(detail(40), HasSubstr("cuts"));
}

TEST_F(HopperWorkspace, ADecodeCallGoesToCudaWhereThatNeedsLess) {
  for (const Flavour flavour : {Flavour{}, {kGdn, DType::float16}, {kKda}, {kGdn2}, {kGdn2, DType::float16}}) {
    for (const auto& [packed, head_size] : {std::pair{false, 128}, {true, 128}, {false, 64}, {true, 64}}) {
      Training t{{.variant = flavour.variant}, 2050, packed ? 2050 : 1, packed, 32, 32, head_size, flavour.dtype};
      const std::string engine = t.engine();
      t.op.batch_invariant = true;
      EXPECT_EQ(t.engine(), "hopper") << t;
      EXPECT_EQ(engine, t.plan_on("cuda").workspace_bytes() < t.plan_on("hopper").workspace_bytes() ? "cuda" : "hopper")
          << t;
    }
  }
  EXPECT_EQ((Training{{.variant = kKda}, 2050, 9}.engine()), "hopper");
}

}  // namespace
}  // namespace verglas::test
