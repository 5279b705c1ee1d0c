// Decides what the compiler keeps in registers, where they are scarce.
#pragma once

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

}  // namespace verglas::gpu
