// What the blocks of a cluster do for each other.
#pragma once

#include "engines/hopper/ptx/tma.cuh"

namespace verglas::hopper {

/// A barrier among all threads of all blocks of the cluster. Each warp arrives converged.
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/// Arrives at the same barrier in the cluster's block number `rank`.
__device__ inline void arrive_in_block(Barrier& barrier, int rank) {
  asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(
                   barrier.address()),
               "r"(rank)
               : "memory");
}

/// As `tma_load`, to the same address and barrier in each block whose bit is set in `blocks`.
template <int Rank>
__device__ void tma_multicast(void* shared, const CUtensorMap& map, const int (&at)[Rank], Barrier& done,
                              uint16_t blocks) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, shared, &map, at,
                                  reinterpret_cast<uint64_t*>(&done), blocks);
}

}  // namespace verglas::hopper
