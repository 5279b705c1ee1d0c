// The two kernels that go token by token, as the rest of the delta rule calls them.
#pragma once

#include "device/decode_list.cuh"
#include "device/delta_rule/route.h"

namespace verglas::gpu::delta_rule {

using LaunchListed = std::function<void(const Call&, const DecodeList&)>;

/// With tiles of a state in a block's registers: see decode/. Empty if that kernel does not take the problem.
///
/// Its blocks do not wait for the kernel before them, which must have waited for the list, and must leave the listed
/// sequences alone.
LaunchListed tiles_for_list(const Problem& problem);
Decision configure_tiles(const Problem& problem);

/// Step by step, for any sizes and layouts.
LaunchListed steps_for_list(const Problem& problem);
Decision configure_steps(const Problem& problem);

/// Why the problem's op number `node` should not go wholly token by token.
std::optional<Refusal> refuse_unless_decode(const Problem& problem, int node = 0);

}  // namespace verglas::gpu::delta_rule
