// Global loads and stores that take no branch, which would keep the compiler from interleaving the work around them.
#pragma once

#include <cstdint>

namespace verglas::gpu {

/// Gives `bits` unless `when`.
__device__ inline uint4 load_if(bool when, const void* from, uint4 bits) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0,%1,%2,%3}, [%4]; }"
               : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
               : "l"(from), "r"(uint32_t{when}));
  return bits;
}

__device__ inline float2 load_if(bool when, const float2* from, float2 pair) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.f32 {%0,%1}, [%2]; }"
               : "+f"(pair.x), "+f"(pair.y)
               : "l"(from), "r"(uint32_t{when}));
  return pair;
}

__device__ inline uint32_t load_if(bool when, const void* from, uint32_t bits) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }"
               : "+r"(bits)
               : "l"(from), "r"(uint32_t{when}));
  return bits;
}

__device__ inline void store_if(bool when, void* to, uint4 bits) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%4], {%0,%1,%2,%3}; }" ::"r"(bits.x),
               "r"(bits.y), "r"(bits.z), "r"(bits.w), "l"(to), "r"(uint32_t{when}));
}

__device__ inline void store_if(bool when, float2* to, float2 pair) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.f32 [%2], {%0,%1}; }" ::"f"(pair.x), "f"(pair.y),
               "l"(to), "r"(uint32_t{when}));
}

__device__ inline void store_if(bool when, float* to, float value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(to), "f"(value),
               "r"(uint32_t{when}));
}

}  // namespace verglas::gpu
