#pragma once

#include "verglas/ops/delta_rule.h"

namespace verglas::delta {

/// The op's name with its variant in place of "delta_rule", such as "gated_delta_net_backward".
template <class O>
std::string_view label_of(const O& op) {
  static const std::vector<std::string> labels = [] {
    std::vector<std::string> all;
    for (const std::string_view variant : detail::split_names(enumerator_names(DeltaVariant{}))) {
      all.push_back(concat(variant, O::kName.substr(DeltaRule::kName.size())));
    }
    return all;
  }();
  return labels.at(static_cast<size_t>(op.variant));
}

}  // namespace verglas::delta
