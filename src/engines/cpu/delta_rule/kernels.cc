#include "engines/cpu/delta_rule/tasks.h"

namespace verglas::cpu::VERGLAS_ISA {

void add_delta_rule(std::vector<Kernel>& kernels) {
  kernels.push_back({"delta_rule", {DeltaRule::kName}, delta_rule::configure_forward});
  kernels.push_back({"delta_rule_backward", {DeltaRuleBackward::kName}, delta_rule::configure_backward});
  kernels.push_back({"delta_rule_summary", {DeltaRuleSummary::kName}, delta_rule::configure_summary});
  kernels.push_back(
      {"delta_rule_summary_backward", {DeltaRuleSummaryBackward::kName}, delta_rule::configure_summary_backward});
}

}  // namespace verglas::cpu::VERGLAS_ISA
