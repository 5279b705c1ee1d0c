// The calling thread's CUDA context. context.cu also defines the `DeviceGuard` of launch.cuh.
#pragma once

#include <cstdint>

namespace verglas::gpu {

/// A number for the current context that no other context of this process has or will have. Needs a `DeviceGuard`.
uint64_t current_context_id();

}  // namespace verglas::gpu
