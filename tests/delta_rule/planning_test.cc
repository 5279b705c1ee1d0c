// Plans for GPUs that need not be here.
#include "delta_rule/samples.h"

namespace verglas::test {
namespace {

struct Setting {
  DeviceInfo device;
  int64_t tokens = 1000, head_size = 128;
  DType dtype = DType::bfloat16;
};

template <class O>
Plan plan_of(const O& op, const Setting& setting, bool with_pool = false) {
  Graph graph;
  const auto input = [&](std::string_view name, DType dtype, const Dims& shape) {
    return graph.input(name, TensorSpec::contiguous(dtype, shape, setting.device.device));
  };
  const Value x = input("x", setting.dtype, {1, setting.tokens, 4, setting.head_size});
  const Value gate = input("gate", DType::float32, {1, setting.tokens, 4});
  typename O::template Inputs<Value> in{.q = x, .k = x, .v = x, .g = gate, .beta = gate};
  if constexpr (requires { in.d_o; }) {
    in.d_o = x;
  } else if (with_pool) {
    in.state_pool = input("pool", DType::float32, {3, 4, setting.head_size, setting.head_size});
  }
  graph.output("result", graph.add(op, in));
  return graph.plan({.device = setting.device});
}

class DeltaRulePlanning : public testing::Test {
 protected:
  void SetUp() override {
    if (!VERGLAS_HAS_CUDA) GTEST_SKIP() << "Verglas was built without CUDA";
  }
};

TEST_F(DeltaRulePlanning, CudaServesWhatHopperDoesNot) {
  for (const int capability : {90, 100, 120}) {
    const Setting largest{.device = made_up_gpu(capability), .head_size = 256, .dtype = DType::float32};
    EXPECT_EQ(plan_of(DeltaRule{}, largest).steps()[0].engine, "cuda");
    EXPECT_EQ(plan_of(DeltaRuleBackward{}, largest).steps()[0].engine, "cuda");
  }
}

TEST_F(DeltaRulePlanning, TheShapesChooseTheDecodeKernel) {
  const auto kernel = [](const DeltaRule& op, int64_t tokens) {
    return plan_of(op, {.device = made_up_gpu(90), .tokens = tokens}, true).steps()[0].kernel;
  };
  EXPECT_EQ(kernel({}, 8), "delta_rule_decode");
  EXPECT_NE(kernel({}, 9), "delta_rule_decode");
  EXPECT_EQ(kernel({.batch_invariant = true}, 1), kernel({.batch_invariant = true}, 1000));
}

TEST_F(DeltaRulePlanning, ABatchThatMayHavePromptsGoesTokenByTokenOnlyByChoice) {
  const DeviceInfo device = made_up_gpu(90);
  const auto plan = [&](int64_t tokens, const std::string& choice) {
    Graph graph;
    const auto input = [&](std::string_view name, DType dtype, const Dims& shape) {
      return graph.input(name, TensorSpec::contiguous(dtype, shape, device.device));
    };
    const Value x = input("x", DType::bfloat16, {1, tokens, 4, 128}), gate = input("g", DType::float32, {1, tokens, 4});
    const Value offsets = input("offsets", DType::int32, {258});
    graph.output("o", graph.add(DeltaRule{}, {.q = x, .k = x, .v = x, .g = gate, .beta = gate, .cu_seqlens = offsets}));
    return graph.plan({.device = device, .choice = choice}).choice();
  };
  EXPECT_EQ(plan(256, ""), "cuda/delta_rule_decode");
  EXPECT_EQ(plan(2048, ""), "hopper/delta_forward");
  // Release 0.1.0 chose these.
  for (const char* stored : {"cuda/delta_rule_decode", "cuda/delta_rule_steps"}) EXPECT_EQ(plan(2048, stored), stored);
}

TEST_F(DeltaRulePlanning, TheWorkspaceIsLinearInTheTokens) {
  for (const DeviceInfo& device : {made_up_gpu(120), query_device(Device::cpu())}) {
    const auto bytes = [&](int64_t tokens) { return plan_of(DeltaRuleBackward{}, {device, tokens}).workspace_bytes(); };
    EXPECT_LE(bytes(100'000), 11 * bytes(10'000));
  }
}

}  // namespace
}  // namespace verglas::test
