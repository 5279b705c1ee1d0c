// Loops and branches whose index is a compile-time constant, so that it can name a register.
#pragma once

#include <type_traits>
#include <utility>

/// On a lambda that is too large for the compiler to inline by itself.
#define VERGLAS_INLINED __attribute__((always_inline))

namespace verglas::gpu {

/// Calls `body(i)` for i below `Count`.
template <int Count, class Body>
__device__ __forceinline__ void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < Count; ++i) body(i);
}

/// Calls `use` with `value`, a multiple of `Step` from `Least` to `Most`, as a compile-time constant.
template <int Least, int Most, int Step, class Use>
__device__ __forceinline__ void with_constant(int value, Use use) {
  constexpr int kMiddle = Least + (Most - Least) / Step / 2 * Step;
  if constexpr (Least == Most) {
    use(std::integral_constant<int, Least>{});
  } else if (value <= kMiddle) {
    with_constant<Least, kMiddle, Step>(value, use);
  } else {
    with_constant<kMiddle + Step, Most, Step>(value, use);
  }
}

/// Calls `visit(i)` from 0 until it gives false, or `Count` times. If `Unrolls`, i is a compile-time constant.
template <int Count, bool Unrolls, class Visit>
__device__ __forceinline__ void repeat(Visit visit) {
  if constexpr (Unrolls) {
    [&]<int... I>(std::integer_sequence<int, I...>)
        VERGLAS_INLINED { (visit(I) && ...); }(std::make_integer_sequence<int, Count>{});
  } else {
#pragma unroll 1
    for (int i = 0; i < Count && visit(i); ++i) {
    }
  }
}

}  // namespace verglas::gpu
