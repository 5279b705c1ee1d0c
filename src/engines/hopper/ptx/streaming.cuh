// Loads of data that is read once. The L2 cache gives it up before anything else, and so keeps what is read again.
#pragma once

#include "engines/hopper/ptx/tma.cuh"

namespace verglas::hopper {

/// Hides the latency of the first copy that uses the map.
__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// As `tma_load`, or with `to_both` as `tma_multicast` to a cluster of two.
__device__ inline void tma_load_streaming(void* shared, const CUtensorMap& map, const int (&at)[4], Barrier& done,
                                          bool to_both) {
  if (to_both) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%2,%3,%4,%5}], [%6], %7, %8;" ::"r"(shared_address(shared)),
        "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(done.address()), "h"(uint16_t{0b11}),
        "l"(evict_first_policy())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2,%3,%4,%5}], [%6], %7;" ::"r"(shared_address(shared)),
        "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(done.address()), "l"(evict_first_policy())
        : "memory");
  }
}

}  // namespace verglas::hopper
