// What the blocks of a cluster do for each other.
#pragma once

#include "engines/hopper/ptx/tma.cuh"

namespace verglas::hopper {

/// A barrier among all threads of all blocks of the cluster. Each warp arrives converged.
__device__ inline void sync_cluster() {
  cuda::ptx::barrier_cluster_arrive();
  cuda::ptx::barrier_cluster_wait();
}

/// The address of the same shared memory in the cluster's block number `rank`.
__device__ inline uint32_t address_in_block(const void* shared, int rank) {
  uint32_t address;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(shared)), "r"(rank));
  return address;
}

/// Arrives at the barrier that has such an address.
__device__ inline void arrive_at(uint32_t address, bool when) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(address),
               "r"(uint32_t{when})
               : "memory");
}

/// Writes `word` in block number `rank`. Its bytes count toward that block's `done`.
__device__ inline void send_to_block(uint32_t& word, uint32_t value, Barrier& done, int rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                   address_in_block(&word, rank)),
               "r"(value), "r"(address_in_block(&done, rank))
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
