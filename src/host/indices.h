#pragma once

#include <optional>

#include "host/elements.h"

namespace verglas::host {

/// x[index...] of an int32 or int64 tensor, if it is in [0, `end`).
template <class... Index>
std::optional<int64_t> index_below(int64_t end, const TensorView& x, Index... index) {
  const int64_t value = index_at(x, index...);
  return 0 <= value && value < end ? std::optional(value) : std::nullopt;
}

}  // namespace verglas::host
