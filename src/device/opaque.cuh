// Decides what the compiler keeps in registers, where they are scarce.
#pragma once

#include <cstdint>

namespace verglas::gpu {

/// A compiler barrier: hides how these integers or pointers were computed. The compiler then keeps each in a register
/// as it is, and cannot hoist what is derived from it above this point, such as out of an enclosing loop.
template <class... Values>
__device__ void make_opaque(Values&... values) {
  const auto hide = [](auto& value) {
    if constexpr (sizeof value == 8) {
      asm volatile("" : "+l"(value));
    } else {
      asm volatile("" : "+r"(value));
    }
  };
  (hide(values), ...);
}

/// `threadIdx.x`, from which nothing is computed ahead of this point.
__device__ inline uint32_t opaque_thread_index() {
  uint32_t thread = threadIdx.x;
  make_opaque(thread);
  return thread;
}

}  // namespace verglas::gpu
