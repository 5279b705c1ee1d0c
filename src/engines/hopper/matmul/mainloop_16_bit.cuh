// The mainloops for 16-bit operands, which wgmma reads from shared memory without conversion.
#pragma once

#include "engines/hopper/matmul/loads.cuh"

namespace verglas::hopper::gemm {

template <Major AOrder, Major BOrder>
struct Mainloop16Bit : RowMajorLoads<128> {
  static constexpr int kTileK = 64, kStages = 4, kSlabBytes = 64 * 128;

  template <int N, class StageIterator, int Count>
  __device__ __forceinline__ static void multiply(float (&acc)[2][Count], StageIterator& stages, const Arguments& args,
                                                  const WorkTile& tile, int half) {
    multiply_slabs<N, 2>(acc, stages, args, tile, half * kHalfBytes, 2 * kHalfBytes, [] {});
  }

 protected:
  /// `a_offset` and `b_offset` are the byte offsets of wgmma's A and B in a stage. A slab is 64 rows of A, and a slice
  /// is 16 elements of K. A stage is released one k-tile late, so that the tensor cores always have a k-tile queued.
  /// `meanwhile` runs while each k-tile's MMAs are in flight.
  template <int N, int Slabs, class StageIterator, int Count, class Meanwhile>
  __device__ __forceinline__ static void multiply_slabs(float (&acc)[2][Count], StageIterator& stages,
                                                        const Arguments& args, const WorkTile& tile, int a_offset,
                                                        int b_offset, Meanwhile meanwhile) {
    with_half_type(args.x.dtype, [&]<class T>(T) VERGLAS_INLINED {
      int previous = 0;
#pragma unroll 1
      for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, stages.advance()) {
        const uint32_t stage = shared_address(&stages.stage());
        const auto a = SharedOperand<AOrder>::at(stage + a_offset);
        const auto b = SharedOperand<BOrder>::at(stage + b_offset, BOrder == Major::k ? 16 : kSlabBytes);
        stages.wait_until_full();
        wgmma_fence();
        unrolled<4 * Slabs>([&](int i) {
          const int slice = i / Slabs, slab = i % Slabs;
          wgmma<T>(acc_of<N>(acc[slab]), a.plus_bytes(slice * slice_bytes(AOrder) + slab * kSlabBytes),
                   b.plus_bytes(slice * slice_bytes(BOrder)), k_tile + slice > 0);
        });
        wgmma_commit();
        wgmma_wait<1>();
        stages.release(previous, k_tile > 0);
        previous = stages.index();
        meanwhile();
      }
      wgmma_wait<0>(acc_of<N>(acc[0]), acc_of<N>(acc[Slabs - 1]));
      stages.release(previous);
    });
  }

 private:
  static constexpr int slice_bytes(Major order) { return order == Major::k ? 32 : 16 * 128; }
};

/// Weights with k contiguous.
struct Forward16Bit : Mainloop16Bit<Major::k, Major::k> {
  /// The common epilogues, which are compiled with their options as constants. Any other takes the generic path.
  using Usual = EpilogueConfigs<kPlain, kSwiglu, kSwigluForTraining, kSwiglu.clamped(), kSwigluForTraining.clamped(),
                                kSwigluToRotatedNvfp4, kSwigluBackward.clamped()>;
  static constexpr int kTokens = 160;
};

/// Weights with n contiguous, as in the gradient of the input. gpt-oss stores its weights this way, so for that model
/// the forward and the backward pass exchange the two mainloops.
struct Transposed16Bit : Mainloop16Bit<Major::mn, Major::k> {
  using Usual = EpilogueConfigs<kPlain, kSwigluBackward, kSwigluBackward.clamped(), kSwiglu.clamped(),
                                kSwigluForTraining.clamped()>;
  static constexpr int kTokens = 160;

  static void make_maps(Arguments& args) {
    args.w_map = map_of_weights(transposed(args.w), 64);
    map_tokens(args);
  }

  template <class Stage>
  __device__ static void load(const Loader& loader, int k_tile, Stage& stage, Barrier& full) {
    loader.for_each_half([&](int half, int column) {
      unrolled<2>([&](int slab) {
        loader.load_weights(stage.w[half] + slab * kSlabBytes, 2 * column + 128 * slab, k_tile * kTileK, full);
      });
    });
    loader.load_tokens(stage.x, k_tile, full);
  }
};

}  // namespace verglas::hopper::gemm
