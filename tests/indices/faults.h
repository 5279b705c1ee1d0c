// Runs a call with bad indices, on a CPU or on a GPU.
#pragma once

#include <gmock/gmock.h>

#include "support/run.h"

namespace verglas::test {

inline bool is_gpu(const Target& target) { return target.device.type == DeviceType::cuda; }

/// The checks do not depend on the instruction set.
inline std::vector<Target> one_target_of_each_engine() {
  std::vector<Target> targets = targets_of({"cuda", "hopper"});
  targets.push_back(targets_of({"cpu"}).back());
  return targets;
}

/// The message of the `InvalidArgument` that the run ends with, or an empty string. The outputs start as zeros, so that
/// one which nothing writes does not pass for poisoned.
inline std::string error_of(Execution& execution) {
  for (const auto& [name, x] : execution.outputs()) host::fill(x, 0);
  try {
    execution.run();
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return {};
}

/// One-byte floats read as their codes, and 0xFF is NaN in each.
inline bool is_all_nan(const Array& x) {
  const auto is_nan = [&](double value) { return size_of(x.dtype) == 1 ? value == 0xFF : std::isnan(value); };
  return x.elements() > 0 && std::ranges::all_of(x.values(), is_nan);
}

}  // namespace verglas::test
