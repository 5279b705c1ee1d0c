// The engines that a test runs on.
#pragma once

#include <gtest/gtest.h>

#include "verglas/verglas.h"

namespace verglas::test {

struct Target {
  /// Such as "cpu_avx2" or "hopper".
  std::string name;
  /// The planner's choices: the engine itself, and after `hopper` also `cuda`. See `allow_fallback`.
  std::vector<Engine> engines;
  Device device;
  /// Why it cannot run on this machine, or an empty string.
  std::string unavailable;

  bool is(std::string_view engine) const { return engines.front().name == engine; }
};

inline std::ostream& operator<<(std::ostream& out, const Target& target) { return out << target.name; }

const Target& reference();

/// `cpu` on each instruction set that this processor has, then `cuda` and `hopper`.
std::vector<Target> all_targets();
/// Those of them on the named engines.
std::vector<Target> targets_of(std::initializer_list<std::string_view> engines);

/// A GPU that need not be here, for tests of planning.
DeviceInfo made_up_gpu(int compute_capability);

/// For a fixture's SetUp: an unavailable target skips the test, or fails it under VERGLAS_REQUIRE_GPU=1.
void skip_if_unavailable(const Target& target);

/// A fixture over targets.
///   INSTANTIATE_TEST_SUITE_P(, MyOp, testing::ValuesIn(all_targets()), testing::PrintToStringParamName());
class TargetTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override { skip_if_unavailable(target()); }
  static const Target& target() { return GetParam(); }
};

}  // namespace verglas::test
