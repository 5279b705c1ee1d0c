#include "conv/cases.h"

namespace verglas::test {
namespace {

Array floats(const Dims& shape) { return Array::full(DType::float32, shape, 1); }
Array indices(const std::vector<double>& values) { return Array::of(DType::int32, values); }

TEST(ConvChecks, NameAWidthOutOfRange) {
  const Array x = floats({1, 6, 6});
  for (const int64_t width : {0, 1, 257}) {
    const std::string rule = concat(" is ", width, ", but it must be from 2 to 256");
    const Array weight = floats({6, width}), mixer = floats({2, width}), proj = floats({6, 3}), skip = floats({2});
    expect_refused(CausalConv1d{}, {x, weight}, "causal_conv1d: weight's width W" + rule);
    expect_refused(CausalConv1dBackward{}, {.x = x, .weight = weight, .d_y = x},
                   "causal_conv1d_backward: weight's width W" + rule);
    expect_refused(B2bCausalConv1d{}, {x, proj, mixer, skip}, "b2b_causal_conv1d: weights_mixer's width Wm" + rule);
    expect_refused(B2bCausalConv1dBackward{}, {x, proj, mixer, skip, floats({1, 2, 6})},
                   "b2b_causal_conv1d_backward: weights_mixer's width Wm" + rule);
  }
  expect_refused(B2bCausalConv1d{}, {x, floats({6, 33}), floats({2, 4}), floats({2})},
                 "weights_proj's width Wp is 33, but it must be from 2 to 32");
}

TEST(ConvChecks, NameTheOperandThatBreaksARule) {
  const Array pool = floats({4, 6, 3});
  const auto refused = [](ConvInputs in, const std::string& message, const CausalConv1d& op = {}) {
    if (!in.x) in.x = floats({2, 5, 6});
    if (!in.weight) in.weight = floats({6, 4});
    expect_refused(op, in, message);
  };
  refused({.weight = floats({5, 4})}, "weight has shape [5, 4], but it must be [C,W] = [6, 4]");
  refused({.x = floats({2, 5, 6}).to(DType::float64)}, "x has dtype float64");
  refused({.initial_state = floats({2, 6, 2})}, "with L at least W-1 = 3");
  refused({.initial_state = floats({2, 6, 3})}, "must be [N,C,L] = [2, 6, 4]", {.state_length = 4});
  refused({}, "state_length is 2, but it must be at least W-1 = 3", {.state_length = 2});
  refused({.cu_seqlens = indices({0, 5})}, "x has batch size 2, but with cu_seqlens it must be 1");
  refused({.state_indices = indices({0, 1})}, "state_indices must not be given without state_pool");
  refused({.cache_seqlens = indices({0, 1})}, "cache_seqlens must not be given without state_pool");
  refused({}, "null_slot must not be given without state_pool", {.null_slot = 0});
  refused({.state_pool = floats({1, 6, 3})}, "state_pool has 1 slots");
  refused({.initial_state = floats({2, 6, 3}), .state_pool = pool}, "initial_state must not be given with state_pool");
  refused({.state_pool = pool}, "output_final_state must be false with state_pool", {.output_final_state = true});
  refused({.state_pool = pool, .state_indices = indices({3, 3})}, "state_indices gives slot 3 to sequences 0 and 1");
  refused({.state_pool = pool, .num_accepted_tokens = indices({1, 1})},
          "x has 5 draft tokens, so state_pool needs L = W-2+T = 7 columns, but it has 3");
  refused({.x = floats({2, 1, 6}), .state_pool = pool, .num_accepted_tokens = indices({1, 2})},
          "num_accepted_tokens[1] is 2, but it must be at most 1");
  refused({.state_pool = pool, .num_accepted_tokens = indices({1, 1}), .cache_seqlens = indices({1, 1})},
          "num_accepted_tokens must not be given with cache_seqlens");
  refused({.x = pool.viewed({2, 5, 6}, {30, 6, 1}), .state_pool = pool},
          "state_pool is written, so it must not overlap x");
}

TEST(ConvPlanning, ChoosesTheTunedKernelsOnAnyGpu) {
  if (!VERGLAS_HAS_CUDA) GTEST_SKIP() << "built without CUDA";
  const auto detail = [](const Dims& shape, const Dims& strides, int64_t width, int gpu) {
    Graph graph;
    const Value x = graph.input("x", {DType::bfloat16, shape, strides, Device::cuda()});
    const Value weight =
        graph.input("weight", TensorSpec::contiguous(DType::float32, {shape[2], width}, Device::cuda()));
    graph.output("y", graph.add(CausalConv1d{}, {x, weight}));
    return graph.plan({.device = made_up_gpu(gpu)}).steps()[0].detail;
  };
  for (const int gpu : {90, 100, 120}) {
    EXPECT_THAT(detail({1, 999, 4096}, {0, 6144, 1}, 4, gpu), testing::StartsWith("across channels"));
    EXPECT_EQ(detail({1, 999, 4096}, {0, 1, 999}, 2, gpu), "along time");
    EXPECT_THAT(detail({1, 999, 4096}, {0, 4096, 1}, 8, gpu), testing::StartsWith("across channels"));
    EXPECT_EQ(detail({1, 999, 4096}, {0, 4096, 1}, 9, gpu), "any layout");
    EXPECT_THAT(detail({1, 999, 4096}, {0, 1, 999}, 128, gpu), testing::StartsWith("windows"));
    EXPECT_EQ(detail({32, 1, 4096}, {6144, 6144, 1}, 4, gpu), "decode");
  }
}

}  // namespace
}  // namespace verglas::test
