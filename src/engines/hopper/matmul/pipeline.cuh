// The GEMM kernel's shared memory, and its pipeline of k-tiles from the producer to the consumers.
//
// With block-scaled operands racecheck reports two kinds of hazard, and neither is a race. The first is between the
// write of a k-tile's scales and their reads. It arises because one lane arrives at the barrier for its whole warp; a
// build in which every lane arrives has none. The second, with `fp8_block`, is between the write of the rows' factors
// and their reads. Every path from the one to the other passes a barrier of both consumer warpgroups.
#pragma once

#include "engines/hopper/matmul/tile_queue.cuh"
#include "engines/hopper/ptx/wgmma.cuh"

namespace verglas::hopper::gemm {

__device__ inline void sync_consumers() { named_barrier_sync(1, kConsumers); }

template <class Mainloop>
struct Shared {
  static constexpr int kStages = Mainloop::kStages;

  struct Stage {
    alignas(1024) std::byte w[2][Mainloop::kHalfBytes];
    alignas(1024) std::byte x[Mainloop::kTokens * Mainloop::kTokenBytes];
  } stages[kStages];
  typename Mainloop::template TileOutput<Mainloop::kTokens> output;
  typename Mainloop::Extra extras[kStages];
  Pipeline<kStages> pipeline;
  TileQueue tiles;
};

/// One role's view of the pipeline: its position, and the stage there.
template <class Mainloop>
class StageIterator {
 public:
  __device__ StageIterator(Shared<Mainloop>& shared, const Arguments& args) : shared_(shared), args_(args) {}

  /// Computes which block's empty barriers this lane arrives at, if any. A consumer calls this for each work tile, so
  /// that the results hold no registers during the epilogue.
  __device__ void prepare_releases() {
    const uint32_t thread = gpu::opaque_thread_index();
    first_empty_ = address_in_block(&shared_.pipeline.empty, thread & (args_.cluster - 1));
    tells_ = thread % 32 < args_.cluster;
  }

  __device__ int index() const { return state_.index; }
  __device__ auto& stage() const { return shared_.stages[state_.index]; }
  /// The wgmma descriptor of stage 0. The shuffle keeps the compiler from recomputing the address at each use.
  __device__ auto first_stage() const {
    return SharedOperand<Major::k>{
        static_cast<uint32_t>(uniform(SharedOperand<Major::k>::at(shared_address(shared_.stages)).low))};
  }
  __device__ auto& extra() const { return shared_.extras[state_.index]; }
  __device__ auto& output() const { return shared_.output; }
  __device__ Barrier& full() const { return shared_.pipeline.full[state_]; }

  __device__ void wait_until_full() const {
    shared_.pipeline.consumer_wait(state_);
    // Gathered rows come by cp.async, which is not in the proxy that wgmma reads through.
    if (args_.tokens) fence_proxy_async();
  }
  __device__ void wait_until_empty() const { shared_.pipeline.producer_acquire(state_); }
  /// Each consumer warp arrives at the stage's empty barrier in every block of the cluster, since each block multicasts
  /// into the stage. The arrival is predicated, because in some mainloops a branch would keep the tensor cores idle.
  __device__ void release(int index, bool when = true) const {
    __syncwarp();
    arrive_at(first_empty_ + index * sizeof(Barrier), when && tells_);
  }
  /// Moves to the next stage, and returns the index of the one that it leaves.
  __device__ int advance() {
    const int left = state_.index;
    state_.advance();
    return left;
  }
  /// For a consumer that has no use for these k-tiles.
  __device__ void pass_over(int k_tiles) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      shared_.pipeline.consumer_wait(state_);
      release(advance());
    }
  }

 private:
  Shared<Mainloop>& shared_;
  const Arguments& args_;
  uint32_t first_empty_ = 0;
  bool tells_ = false;
  PipelineState<Mainloop::kStages> state_;
};

/// The GLU's `prob` of a tile's rows. Thread t of the first consumer warpgroup has that of row t as `first`, and thread
/// t of the second has that of row 128 + t as `second`.
struct RowProbs {
  float first, second;

  /// With `InBoth`, each warpgroup has both, which takes a second register.
  template <bool InBoth>
  __device__ static RowProbs of(const Epilogue& e, const Tile& tile) {
    const int row = InBoth ? threadIdx.x % kWarpgroupThreads : threadIdx.x;
    const float own = glu_prob(e, tile, row);
    return {own, InBoth ? glu_prob(e, tile, kWarpgroupThreads + row) : own};
  }
};

/// A slab is the 64 rows of one wgmma. This is the first N / 2 of its accumulators, which are those of N tokens.
template <int N, int Count>
__device__ __forceinline__ auto& acc_of(float (&acc)[Count]) {
  return reinterpret_cast<float (&)[N / 2]>(acc);
}

}  // namespace verglas::hopper::gemm
