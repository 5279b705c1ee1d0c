// What the roles of the matmul kernel share: the arguments, the tiles, and the ring of steps between them.
//
// The kernel computes the transposed product. Weights are wgmma's A, which may come from registers, and tokens are its
// N, which is chosen for each tile in units of 16. So an expert's rows are covered with almost no padding.
#pragma once

#include "device/indices.cuh"
#include "device/matmul/staged_tile.cuh"
#include "engines/hopper/ptx/cluster.cuh"
#include "engines/hopper/ptx/wgmma.cuh"

namespace verglas::hopper::gemm {

using namespace matmul;

/// A block's tile has this many columns of the product. Each of two warpgroups has a half, as two slabs of 64.
constexpr int kColumns = 256, kConsumers = 2 * kWarpgroupThreads;

struct Arguments {
  CUtensorMap w_map, x_map, tall_x_map, y_map;
  Matrix w, x;
  /// If present, x is gathered.
  gpu::Indices<1> tokens;
  /// In a weight gradient: the schedule is that of dw's transpose.
  bool swapped;
  /// 1, or 2 blocks that split a tile's tokens and share its weights.
  int cluster;
  Schedule schedule;
  Linear linear;
  Epilogue epilogue;
};

/// One block's share of a tile.
struct Job : Tile {
  /// wgmma's N. It is the same in all blocks of a cluster.
  int tokens;
  int steps;
};

/// Calls `run(job)` for each job of this block.
template <class Operands, class Body>
__device__ __forceinline__ void for_each_job(const Arguments& args, Body run) {
  const int shift = args.cluster - 1, rank = blockIdx.x & shift;
  const uint32_t row_tiles = args.schedule.row_tiles();
#pragma unroll 1
  for (uint32_t index = blockIdx.x >> shift; index < row_tiles * args.schedule.column_tiles();
       index += gridDim.x >> shift) {
    Job job{args.schedule.at(index, row_tiles)};
    job.tokens = gpu::ceil_div((job.rows + shift) >> shift, Operands::kUnit) * Operands::kUnit;
    job.steps = job.has_sums ? gpu::ceil_div<uint32_t>(job.k_end - job.k_begin, Operands::kDepth) : 0;
    job.tokens = uniform(job.tokens);
    job.steps = uniform(job.steps);
    job.begin += rank * job.tokens;
    job.rows = min(max(job.rows - rank * job.tokens, 0), job.tokens);
    run(job);
  }
}

template <class Operands>
struct Shared {
  static constexpr int kSlots = Operands::kSlots;

  struct Slot {
    alignas(1024) std::byte w[2][Operands::kHalfBytes];
    alignas(1024) std::byte x[Operands::kTokens * Operands::kTokenBytes];
  } slots[kSlots];
  typename Operands::template Results<Operands::kTokens> results;
  typename Operands::Extra extras[kSlots];
  Barrier full[kSlots], empty[kSlots];
};

/// One role's position in the ring.
template <class Operands>
class Cursor {
 public:
  __device__ Cursor(Shared<Operands>& shared, const Arguments& args) : shared_(shared), args_(args) {}

  __device__ int index() const { return index_; }
  __device__ auto& slot() const { return shared_.slots[index_]; }
  __device__ auto& extra() const { return shared_.extras[index_]; }
  __device__ Barrier& full() const { return shared_.full[index_]; }

  __device__ void wait_until_full() const {
    full().wait(lap_);
    // Gathered rows come by cp.async, which is not in the proxy that wgmma reads through.
    if (args_.tokens) fence_for_async_readers();
  }
  __device__ void wait_until_empty() const { shared_.empty[index_].wait(lap_ - 1); }
  /// Each consumer warp tells every block that writes into the slot.
  __device__ void release(int index) const {
    const int lane = threadIdx.x % 32;
    if (args_.cluster == 1) return shared_.empty[index].arrive_as_warp();
    __syncwarp();
    if (lane < args_.cluster) arrive_in_block(shared_.empty[index], lane);
  }
  __device__ void advance() {
    if (++index_ == Operands::kSlots) index_ = 0, ++lap_;
  }

 private:
  Shared<Operands>& shared_;
  const Arguments& args_;
  int index_ = 0, lap_ = 0;
};

/// Calls `use` with `value`, a multiple of `Step` from `Least` to `Most`, as a compile-time constant.
template <int Least, int Most, int Step, class Use>
__device__ __forceinline__ void with_constant(int value, Use use) {
  constexpr int kMiddle = Least + (Most - Least) / Step / 2 * Step;
  if constexpr (Least == Most) {
    use(std::integral_constant<int, Least>{});
  } else if (value <= kMiddle) {
    with_constant<Least, kMiddle, Step>(value, use);
  } else {
    with_constant<kMiddle + Step, Most, Step>(value, use);
  }
}

/// The first N / 2 of a slab's sums, which are those of N tokens.
template <int N, int Count>
__device__ __forceinline__ auto& sums_of(float (&sums)[Count]) {
  return reinterpret_cast<float (&)[N / 2]>(sums);
}

}  // namespace verglas::hopper::gemm
