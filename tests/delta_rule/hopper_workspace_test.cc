// The memory of training with `hopper`, on a made-up GPU, against the figures in docs/hopper_delta_rule.md.
#include <gmock/gmock.h>

#include "delta_rule/samples.h"
#include "ops/delta_rule/saved_states.h"

namespace verglas::test {
namespace {

using testing::HasSubstr;

struct Training {
  DeltaRule op;
  int64_t sequences = 1;
  /// Of each sequence of a plain batch, or of all packed ones together.
  int64_t tokens = 1;
  bool packed = false;
  int64_t k_heads = 1, v_heads = 2;

  int64_t batch() const { return packed ? 1 : sequences; }
  int64_t rows() const { return batch() * tokens * v_heads; }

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
    if (op.output_saved_states) {
      const TensorSpec saved =
          delta::saved_states_spec(op, {batch(), tokens, sequences, k_heads, k_heads, v_heads, 128, 128}, packed,
                                   TensorSpec::contiguous(DType::bfloat16, {}, Device::cuda()));
      in.saved_states = graph.input("saved", saved);
    }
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

std::vector<Training> trainings(bool saves) {
  std::vector<Training> all;
  for (const DeltaVariant variant : {kGdn, kKda, kGdn2}) {
    const DeltaRule op{.variant = variant, .use_gate_in_kernel = true, .output_saved_states = saves};
    for (const auto& [k_heads, v_heads] : {std::pair{2, 8}, {32, 32}, {16, 48}}) {
      for (const int64_t tokens : {8191, 8192, 32768}) {
        for (const auto& [sequences, packed] : {std::pair{1, false}, {3, false}, {1, true}, {8, true}, {14, true}})
          all.push_back({op, sequences, tokens, packed, k_heads, v_heads});
      }
    }
  }
  return all;
}

int64_t saved_bytes(const Plan& plan) {
  const auto found = std::ranges::find(plan.ports(), "saved", &Port::name);
  return found == plan.ports().end() ? 0 : found->spec.elements();
}

class HopperWorkspace : public testing::Test {
 protected:
  void SetUp() override {
    if (!VERGLAS_HAS_CUDA) GTEST_SKIP() << "built without CUDA";
  }
};

TEST_F(HopperWorkspace, SavedStatesKeepToTheirDocumentedSizeAndAreUsed) {
  for (const Training& t : trainings(true)) {
    const Plan plan = t.plan();
    EXPECT_LE(saved_bytes(plan), t.rows() * (t.op.variant == kGdn ? 800 : 1400)) << t;
    EXPECT_THAT(plan.steps()[0].detail, HasSubstr("from saved states")) << t;
  }
}

TEST_F(HopperWorkspace, IsWhatTheManualSays) {
  constexpr int64_t kForSplits = 17'400'000;
  for (const bool saves : {false, true}) {
    for (const Training& t : trainings(saves)) {
      const bool vector = t.op.variant != kGdn;
      const int64_t to_recompute = !vector ? 1110 : t.k_heads < t.v_heads ? 1400 : 1680;
      const int64_t by_row = (!vector ? 830 : t.k_heads < t.v_heads ? 1030 : 520) + (saves ? 0 : to_recompute);
      EXPECT_LE(t.plan().workspace_bytes(), t.rows() * by_row + kForSplits) << t;
    }
  }
}

TEST_F(HopperWorkspace, AndSavedStatesAreOnlyTwoStatesForEachChunkAndTheUpdates) {
  for (const auto& [sequences, tokens] : {std::pair{4, 8192}, {8, 1024}, {4, 131072}}) {
    const Training t{{.output_saved_states = true}, sequences, tokens, false, 16, 32};
    EXPECT_LE(saved_bytes(t.plan()) + t.plan().workspace_bytes(), t.rows() * (2 * 512 + 256)) << t;
  }
}

TEST_F(HopperWorkspace, ShortSequencesSaveOnlyTheirUpdates) {
  for (const DeltaVariant variant : {kGdn, kKda}) {
    const Plan plan = Training{{.variant = variant, .output_saved_states = true}, 256, 8192, true, 32, 32}.plan();
    EXPECT_THAT(plan.steps()[0].detail, HasSubstr("from saved updates"));
    EXPECT_LE(plan.workspace_bytes(), 8192 * 32 * (variant == kGdn ? 1100 : 2700));
  }
}

}  // namespace
}  // namespace verglas::test
