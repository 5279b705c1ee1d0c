// Rows that indices name. TMA has no such copy, so one warp makes it in pieces of 16 bytes, with TMA's swizzle.
#pragma once

#include "engines/hopper/matmul/pipeline.cuh"

namespace verglas::hopper::gemm {

/// The rows of x that fill up to `Lines` lines of a slot. A lane knows those of its own line and of every 32nd after.
template <int Lines>
struct SourceRows {
  static constexpr int kEach = gpu::ceil_div(Lines, 32), kNone = gpu::Indices<1>::kNone;
  int rows[kEach];

  /// Takes those at `count` positions from `first` on.
  __device__ __forceinline__ void find(const Arguments& args, int first, int count) {
    unrolled<kEach>([&](int i) {
      const int line = threadIdx.x % 32 + 32 * i;
      rows[i] = line < count ? first + line : kNone;
    });
    if (args.tokens) args.tokens.fetch(rows, 0);
    unrolled<kEach>([&](int i) { rows[i] = args.tokens.is_valid(rows[i]) ? rows[i] : kNone; });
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
    asm("" : "+l"(column));
    // A lone warp issues slowly, so the addresses of four copies are found side by side.
#pragma unroll
    for (int group = 0; group < Lines / 16; ++group) {
      if (16 * group >= lines) break;
      int four[4];
      const std::byte* sources[4];
      unrolled<4>(
          [&](int i) { four[i] = __shfl_sync(gpu::kAllLanes, rows[group / 2], group % 2 * 16 + 4 * i + line); });
      unrolled<4>([&](int i) { sources[i] = column + uint64_t{stride} * static_cast<uint32_t>(four[i]); });
      asm volatile("" : "+l"(sources[0]), "+l"(sources[1]), "+l"(sources[2]), "+l"(sources[3]));
      unrolled<4 * Panels>([&](int n) {
        const int i = n / Panels, panel = n % Panels;
        gpu::copy_async_or_zero(targets[i % 2] + (16 * group + i / 2 * 8 + panel * Lines) * 128,
                                sources[i] + 128 * panel, four[i] != kNone && first + 128 * panel < end);
      });
    }
  }
};

/// Keeps the barrier's phase open until the copies that this thread has started are in.
__device__ inline void expect_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
}

}  // namespace verglas::hopper::gemm
