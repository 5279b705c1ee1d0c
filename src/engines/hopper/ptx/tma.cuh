// Copies of boxes between global and shared memory by the tensor memory accelerator. One thread issues each.
// Parts of a box that are outside the tensor load as zeros and are not stored.
#pragma once

#include <cuda/ptx>

#include "engines/hopper/ptx/barrier.cuh"
#include "engines/hopper/ptx/tensor_map.cuh"

namespace verglas::hopper {

/// Coordinates are of the box's first element, the contiguous axis first. `map` is a `__grid_constant__` parameter.
template <int Rank>
__device__ void tma_load(void* shared, const CUtensorMap& map, const int (&at)[Rank], Barrier& done) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, shared, &map, at,
                                  reinterpret_cast<uint64_t*>(&done));
}

template <int Rank>
__device__ void tma_store(const CUtensorMap& map, const int (&at)[Rank], const void* shared) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, at, shared);
}

/// For results that will not be read soon: L2 gives them up before anything else.
__device__ inline void tma_store_streaming(const CUtensorMap& map, const int (&at)[3], const void* shared) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      " cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1,%2,%3}], [%4], policy; }" ::"l"(
          &map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(shared_address(shared))
      : "memory");
}

__device__ inline void tma_prefetch_to_l2(const CUtensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1,%2,%3,%4,%5}];" ::"l"(&map), "r"(at[0]), "r"(at[1]),
               "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

/// Contiguous bytes. The size and both addresses are multiples of 16.
__device__ inline void bulk_load(void* shared, const void* global, int bytes, Barrier& done) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_cluster, cuda::ptx::space_global, shared, global, bytes,
                           reinterpret_cast<uint64_t*>(&done));
}

__device__ inline void bulk_prefetch_to_l2(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

/// Closes a group of this thread's stores.
__device__ inline void tma_commit() { cuda::ptx::cp_async_bulk_commit_group(); }

/// Waits until all but the last `Pending` groups have read their shared memory.
template <int Pending>
__device__ void tma_wait_read() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<Pending>{});
}

}  // namespace verglas::hopper
