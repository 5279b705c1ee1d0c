// Stores the accumulators of a weight gradient to dw.
#pragma once

#include "device/predicated.cuh"
#include "engines/hopper/matmul/pipeline.cuh"

namespace verglas::hopper::gemm {

/// A warp's part of a tile of dw: 16 rows of each of two slabs that are 64 rows apart, in up to two boxes of columns.
struct WarpPart {
  static constexpr int kBoxRows = 16, kBoxColumns = 64;
  int expert, top, left;
  /// How many of each exist.
  int slabs, boxes;
};

/// A warp's rounded accumulators. They stay in registers, and are stored a slab at a time during the next tile's
/// mainloop.
class PendingStores {
 public:
  using Boxes = std::byte[2][WarpPart::kBoxRows * 128];

  /// Nothing may be pending.
  __device__ __forceinline__ void take(const float (&acc)[2][64], DType dtype, const WarpPart& part, Boxes& boxes) {
    with_half_type(dtype, [&]<class T>(T) {
      unrolled<64>([&](int n) {
        const float* pair = acc[n / 32] + n % 32 * 2;
        pairs_[n / 32][n / 4 % 8][n % 4] = gpu::pack<T>(pair[0], pair[1]);
      });
    });
    part_ = part;
    boxes_ = &boxes;
  }

  /// Hands the next slab to TMA, if one is left.
  __device__ __forceinline__ void store_slab(const CUtensorMap& map) {
    if (part_.slabs == 0) return;
    const int lane = threadIdx.x % 32;
    tma_wait_read<0>();
    __syncwarp();
    unrolled<8>([&](int j) {
      stmatrix(shared_address((*boxes_)[j / 4]) + swizzled(lane % 16, j % 4 * 2 + lane / 16), pairs_[0][j]);
      unrolled<4>([&](int i) { pairs_[0][j][i] = pairs_[1][j][i]; });
    });
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) {
      tma_store_streaming(map, {2 * part_.left, part_.top, part_.expert}, (*boxes_)[0]);
      if (part_.boxes > 1) tma_store_streaming(map, {2 * part_.left + 128, part_.top, part_.expert}, (*boxes_)[1]);
    }
    tma_commit();
    part_.top += 64;
    --part_.slabs;
  }

  __device__ __forceinline__ void store_all(const CUtensorMap& map) {
#pragma unroll 1
    while (part_.slabs > 0) store_slab(map);
  }

 private:
  // [slab][16 columns]
  uint32_t pairs_[2][8][4] = {};
  WarpPart part_{};
  Boxes* boxes_ = nullptr;
};

/// With few rows for each expert, writing dw takes as long as computing it. So each warp stores its own part, with no
/// barrier.
struct WgradOutput {
  alignas(1024) PendingStores::Boxes boxes[kConsumers / 32];

  template <class Mainloop>
  __device__ __forceinline__ void finish(Mainloop& mainloop, float (&acc)[2][64], const Arguments& args,
                                         const WorkTile& tile, int warp, RowProbs /*probs*/) {
    const Epilogue& e = args.epilogue;
    const int side = tile.column_tile * kColumns + warp / 4 * 128;
    const int top = uniform(args.swapped ? side : tile.begin) + warp % 4 * WarpPart::kBoxRows;
    const int left = uniform(args.swapped ? tile.begin : side);
    const int bottom = uniform(args.swapped ? e.copy.rows : tile.begin + tile.rows);
    const int right = uniform(args.swapped ? tile.begin + tile.rows : e.copy.columns);
    const WarpPart part{uniform(tile.expert), top, left, left < right ? (top < bottom) + (top + 64 < bottom) : 0,
                        1 + (left + WarpPart::kBoxColumns < right)};
    if (uniform(args.linear.changes(tile))) {
      const float scale = args.linear.expert_scale(tile.expert);
      unrolled<128>([&](int n) { acc[n / 64][n % 64] *= scale; });
    }
    if (e.dtype != DType::float32) return mainloop.unstored.take(acc, e.dtype, part, boxes[warp]);
    // No stores are pending in float32, but without this the compiler would keep their registers.
    mainloop.unstored = {};
    // The compiler may decline to unroll a loop this long, and would then keep the accumulators in memory.
    repeat<4, true>([&](int n) VERGLAS_INLINED {
      const int slab = n / 2, box = n % 2;
      if (slab >= part.slabs || box >= part.boxes) return true;
      store_floats(acc[slab] + box * 32, e, {part.expert, top + slab * 64, left + box * WarpPart::kBoxColumns, right},
                   bottom);
      return true;
    });
  }

 private:
  // Predicated, because one divergent branch would stop the compiler from keeping the mainloop's descriptors in uniform
  // registers.
  __device__ __forceinline__ static void store_floats(const float* values, const Epilogue& e, Span at, int bottom) {
    at.row += threadIdx.x % 32 / 4;
    at.column += threadIdx.x % 4 * 2;
    std::byte* first = e.copy.data + at.batch * e.copy.batch_stride + at.row * e.copy.row_stride + 4 * at.column;
    const auto exists = [&](int i) { return at.row + i % 2 * 8 < bottom && at.column + i / 2 * 8 < at.end; };
    const auto pair = [&](int i) {
      return reinterpret_cast<float2*>(first + i % 2 * 8 * e.copy.row_stride) + i / 2 * 4;
    };
    float2 old[16];
    unrolled<16>([&](int i) { old[i] = gpu::load_if(e.accumulates && exists(i), pair(i), float2{}); });
    unrolled<16>([&](int i) {
      gpu::store_if(exists(i), pair(i), float2{old[i].x + values[2 * i], old[i].y + values[2 * i + 1]});
    });
  }
};

}  // namespace verglas::hopper::gemm
