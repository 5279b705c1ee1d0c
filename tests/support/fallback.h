// A case that is meant for `hopper` must not pass on `cuda` unnoticed.
#pragma once

#include "support/targets.h"

namespace verglas::test {

/// For the rest of the current test, `hopper` may leave a step to `cuda` if its reason contains one of these. For an op
/// that it has no kernel for, the reason is "no kernel for <op>".
void allow_fallback(std::initializer_list<std::string_view> reasons);

/// The reasons that many tests expect.
constexpr std::string_view kDecodeCall = "a decode call computes in float32",
                           kDraftTokens = "it has no state after each speculative token", kOddHeadSize = "has strides",
                           kOddResult = "it needs results whose rows are contiguous",
                           kFloat32Gemm = "it has no float32 operands", kEmptyGemm = "the GEMM has a size of 0",
                           kConvolution = "no kernel for causal_conv1d", kNorm = "no kernel for rms_norm";

/// Fails the test for each step that is not on the target's first engine, unless its reason has been allowed.
void expect_no_other_fallback(const Target& target, const Plan& plan);

}  // namespace verglas::test
