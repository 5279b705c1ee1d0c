// Gathers rows by index. TMA cannot do that, so the helper warps use cp.async on 16-byte vectors, and apply TMA's
// swizzle themselves.
#pragma once

#include "device/cp_async.cuh"
#include "engines/hopper/matmul/pipeline.cuh"

namespace verglas::hopper::gemm {

/// Fills `Lines` 128-byte lines of a stage. The helper warps take four lines each in turn. Shuffles and wide
/// multiplications are slow while the tensor cores are busy, so each lane keeps the offsets of all its lines in
/// registers.
template <int Lines>
class GatheredLines {
 public:
  /// Rows are `stride` apart.
  __device__ GatheredLines(int helper, uint32_t stride) : first_line_(4 * helper + threadIdx.x % 32 / 8) {
    shift_ = __ffs(stride | 1 << 30) - 1;
    stride_ = stride >> shift_;
    gpu::make_opaque(shift_, stride_);
  }

  /// Starts to read the indices of the lines from `begin` up to `end`; the others get no row. That of line i is at
  /// position `first + i`. Each lane reads those of different lines.
  __device__ __forceinline__ void request(const gpu::Indices<1>& tokens, int64_t first, int begin, int end) {
    unrolled<kEach>([&](int i) {
      const int line = first_line_ / 4 * 4 + (8 * i + threadIdx.x % 32 / 4) * kSpacing + threadIdx.x % 4;
      rows_[i] = begin <= line && line < end ? line : gpu::Indices<1>::kNone;
    });
    tokens.fetch(rows_, first);
  }

  /// Takes the rows that were requested.
  __device__ __forceinline__ void receive(const gpu::Indices<1>& tokens) {
    uint32_t found[kEach];
    unrolled<kEach>([&](int i) { found[i] = tokens.is_valid(rows_[i]) ? rows_[i] * stride_ : kNoRow; });
    int lane = first_line_ % 4;
    gpu::make_opaque(lane);
    unrolled<kCopies>([&](int i) { offsets_[i] = __shfl_sync(gpu::kAllLanes, found[i / 8], i % 8 * 4 + lane); });
  }

  /// Fills the lines of each of `Segments` segments that are 128 bytes wide. Each row of x is read from byte `begin` to
  /// `end` at most, and what is left of its lines is zero.
  template <int Segments>
  __device__ __forceinline__ void copy(std::byte* to, const std::byte* x, int begin, int end) const {
    const int vec = threadIdx.x % 8, first = begin + 16 * vec;
    const uint32_t target = shared_address(to) + swizzled(first_line_, vec), targets[2] = {target, target ^ 64};
    const std::byte* column = x + first;
    gpu::make_opaque(column);
    unrolled<kCopies * Segments>([&](int n) {
      const int i = n / Segments, segment = n % Segments;
      if (kSpacing * (i + 1) > Lines && first_line_ + kSpacing * i >= Lines) return;
      gpu::cp_async_zfill(targets[i % 2] + (kSpacing * i + segment * Lines) * 128,
                          column + (uint64_t{offsets_[i]} << shift_) + 128 * segment,
                          offsets_[i] != kNoRow && first + 128 * segment < end);
    });
  }

 private:
  static constexpr int kSpacing = 4 * kHelpers, kCopies = gpu::ceil_div(Lines, kSpacing),
                       kEach = gpu::ceil_div(kCopies, 8);
  static_assert(kSpacing % 8 == 4);

  static constexpr uint32_t kNoRow = UINT32_MAX;

  int first_line_, rows_[kEach];
  // The stride and offsets are in units of the largest power of two that divides the stride.
  int shift_;
  uint32_t stride_, offsets_[kCopies];
};

/// Keeps the barrier's phase open until the copies that this thread has started are in.
__device__ inline void cp_async_mbarrier_arrive(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
}

}  // namespace verglas::hopper::gemm
