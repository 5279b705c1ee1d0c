// A fixture that runs each test for the forward and the backward op on every target.
#pragma once

#include "delta_rule/samples.h"

namespace verglas::test {

enum class Pass : uint8_t { forward, backward };

/// Bounds on the relative error of 16-bit calls. Those of float32 calls are 1e-4 on a CPU and 1e-3 on a GPU.
struct Bounds {
  double output, gradient, gate_gradient;
};

constexpr Bounds kUsual{0.006, 0.008, 0.02}, kHard{0.01, 0.025, 0.025}, kSteep{0.01, 0.04, 0.04},
    kOneKey{0.05, 0.05, 0.05};

std::unique_ptr<Execution> execute(const Target& target, Pass pass, const Sample& sample, const Arrays& into = {});

class DeltaRulePass : public testing::TestWithParam<std::tuple<Pass, Target>> {
 protected:
  void SetUp() override {
    skip_if_unavailable(target());
    allow_fallback({"q is float32"});
  }
  static Pass pass() { return std::get<0>(GetParam()); }
  static const Target& target() { return std::get<1>(GetParam()); }

  static Arrays compute(const Sample& sample, const Arrays& into = {}) {
    return execute(target(), pass(), sample, into)->run();
  }
  /// What `reference` gives. A test must ask for the same samples in the same order on every target.
  const Arrays& expected(Sample sample);

  static void expect_close(const Sample& sample, const Arrays& actual, const Arrays& wanted, const Bounds& bounds);
  void expect_right(const Sample& sample, const Bounds& bounds = kUsual) {
    expect_close(sample, compute(sample), expected(sample), bounds);
  }

 private:
  size_t asked_ = 0;
};

/// The part of each output that belongs to sequence n of a packed sample. A_log and dt_bias belong to none.
Arrays sequence_of(const Arrays& outputs, const Sample& sample, int64_t n);

}  // namespace verglas::test
