#pragma once

#include "support/targets.h"

namespace verglas::test {

/// Every target, and each GPU engine again as if there were four multiprocessors. Small tests then reach what large
/// calls do: other kernels, and blocks that take several tiles in turn.
inline std::vector<Target> all_and_crowded_targets() {
  std::vector<Target> targets = all_targets();
  for (Target crowded : targets_of({"cuda", "hopper"})) {
    crowded.name += "_crowded";
    for (Kernel& kernel : crowded.engines.front().kernels) {
      kernel.configure = [configure = kernel.configure](const Problem& problem) {
        DeviceInfo small = problem.device;
        small.processors = 4;
        return configure({small, problem.nodes});
      };
    }
    targets.push_back(crowded);
  }
  return targets;
}

}  // namespace verglas::test
