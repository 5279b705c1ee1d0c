#include "engines/hopper/delta_rule/kernels.h"

#include "engines/hopper/engine.h"
#include "verglas/ops/delta_rule.h"

namespace verglas::hopper {

void add_delta_rule(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "delta_forward", .chain = {DeltaRule::kName}, .configure = delta_rule::configure_forward});
  kernels.push_back(
      {.name = "delta_backward", .chain = {DeltaRuleBackward::kName}, .configure = delta_rule::configure_backward});
  kernels.push_back(
      {.name = "delta_summary", .chain = {DeltaRuleSummary::kName}, .configure = delta_rule::configure_summary});
  kernels.push_back({.name = "delta_summary_backward",
                     .chain = {DeltaRuleSummaryBackward::kName},
                     .configure = delta_rule::configure_summary_backward});
}

}  // namespace verglas::hopper
