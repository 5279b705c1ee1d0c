#pragma once

#include "ops/check.h"

namespace verglas::moe {

/// Checks [T,k] indices and their optional weights, and gives M = T k.
int64_t check_choices(const Operand& indices, const Operand& weights = {});

}  // namespace verglas::moe
