// The weights: each warp copies its own k-tiles to its own stages, and so needs no barrier.
#pragma once

#include "device/cp_async.cuh"
#include "engines/hopper/moe/shared.cuh"
#include "engines/hopper/ptx/wgmma.cuh"

namespace verglas::hopper::few_tokens {

/// Goes through a warp's k-tiles, `kStages` ahead of its MMAs. Eight lanes copy 128 bytes of a row.
class WeightLoader {
 public:
  __device__ __forceinline__ WeightLoader(const Params& a, const Routing& routing, WorkTile first, WorkTile end,
                                          int member)
      : tile_(first), end_(end), member_(member) {
    start(a, routing);
  }

  /// Starts to copy the next k-tile, as one group of copies. Past the end of a row it has zeros.
  __device__ __forceinline__ void request(const Params& a, const Routing& routing, uint32_t stage) {
    const Partition& p = a.partition;
    if (tile_ < end_) {
      const uint32_t target = stage + swizzled(threadIdx.x % 32 / 8, threadIdx.x % 8);
      const uint32_t four_rows = (4 + (4 & a.strip.spread)) * static_cast<uint32_t>(a.w.row_stride);
      const bool is_present = static_cast<int>(threadIdx.x % 8 * 16) < a.row_bytes - k_tile_ * kTileBytes;
      // Four rows further, the swizzle flips the address's bit 6.
      unrolled<4>([&](int i) {
        gpu::cp_async_zfill((target ^ i % 2 * 64) + i * 4 * kTileBytes,
                            next_ + (i / 2 * half_bytes_ + i % 2 * four_rows), is_present);
      });
      next_ += p.group_size * kTileBytes;
      k_tile_ += p.group_size;
      if (k_tile_ >= p.k_tiles) tile_ = tile_.after(p, p.groups), start(a, routing);
    }
    gpu::cp_async_commit();
  }

 private:
  __device__ __forceinline__ void start(const Params& a, const Routing& routing) {
    if (!(tile_ < end_)) return;
    const StripRows rows(a, tile_.strip(), threadIdx.x % 32 / 8);
    const uint32_t expert = routing.tile(tile_.row_tile()).expert, stride = a.w.row_stride;
    next_ = a.w.data + expert * a.w.batch_stride + (rows.first * stride + member_ * kTileBytes + threadIdx.x % 8 * 16);
    half_bytes_ = rows.distance * stride;
    k_tile_ = member_;
  }

  WorkTile tile_, end_;
  int member_, k_tile_ = 0;
  // The lane's first vector of that k-tile, and the bytes from there to the strip's second half.
  const std::byte* next_ = nullptr;
  uint32_t half_bytes_ = 0;
};

}  // namespace verglas::hopper::few_tokens
