// Rows that indices name. TMA has no such copy, so one warp makes it in pieces of 16 bytes, with TMA's swizzle.
#pragma once

#include "engines/hopper/matmul/pipeline.cuh"

namespace verglas::hopper::gemm {

/// The rows of x that fill up to `Lines` lines of a slot. A lane knows those of its own line and of every 32nd after.
template <int Lines>
struct SourceRows {
  static constexpr int kEach = gpu::ceil_div(Lines, 32), kNone = gpu::Indices<1>::kNone;
  int rows[kEach];

  /// Those at `count` positions from `first` on.
  __device__ SourceRows(const Arguments& args, int first, int count) {
    unrolled<kEach>([&](int i) {
      const int line = threadIdx.x % 32 + 32 * i;
      rows[i] = line >= count ? kNone : args.tokens ? args.tokens.at(first + line) : first + line;
    });
  }

  /// Fills `lines` lines, a multiple of 16, in each of `Panels` panels that are 128 bytes wide. Each row of x is read
  /// from byte `begin` to `end` at most, and what is left of its lines is zero.
  template <int Panels>
  __device__ __forceinline__ void copy(std::byte* to, int lines, const std::byte* x, uint32_t stride, int begin,
                                       int end) const {
    const int line = threadIdx.x % 32 / 8, piece = threadIdx.x % 8, first = begin + 16 * piece;
    const uint32_t targets[2] = {shared_address(to) + swizzled(line, piece),
                                 shared_address(to) + swizzled(line + 4, piece)};
    const std::byte* column = x + first;
#pragma unroll
    for (int i = 0; i < Lines / 4; ++i) {
      if (i % 4 == 0 && 4 * i >= lines) break;
      const int row = __shfl_sync(gpu::kAllLanes, rows[i / 8], i % 8 * 4 + line);
      unrolled<Panels>([&](int panel) {
        gpu::copy_async_or_zero(targets[i % 2] + (i / 2 * 8 + panel * Lines) * 128,
                                column + uint64_t{stride} * static_cast<uint32_t>(row) + 128 * panel,
                                row != kNone && first + 128 * panel < end);
      });
    }
  }
};

/// Keeps the barrier's phase open until the copies that this thread has started are in.
__device__ inline void expect_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
}

}  // namespace verglas::hopper::gemm
