#pragma once

#include "verglas/engine.h"

namespace verglas::hopper {

/// Lets the L2 cache drop this part of the workspace without writing it to memory. Its contents become undefined.
void launch_discard(std::byte* data, int64_t bytes, const Call& call);

}  // namespace verglas::hopper
