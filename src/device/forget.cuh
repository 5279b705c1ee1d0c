// Decides what the compiler keeps in registers, where they are scarce.
#pragma once

#include <cstdint>

namespace verglas::gpu {

/// Makes the compiler forget where these integers or pointers came from. It then holds each as it is, and computes what
/// follows from it after this point, and not ahead of an enclosing loop.
template <class... Values>
__device__ void forget(Values&... values) {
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
__device__ inline uint32_t forgotten_thread() {
  uint32_t thread = threadIdx.x;
  forget(thread);
  return thread;
}

}  // namespace verglas::gpu
