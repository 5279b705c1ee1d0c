// The mainloops for 16-bit operands, which wgmma reads from shared memory without conversion.
#pragma once

#include "engines/hopper/matmul/loads.cuh"
#include "engines/hopper/ptx/wgmma_odd_shapes.cuh"

namespace verglas::hopper::gemm {

template <Major AOrder, Major BOrder>
struct Mainloop16Bit : RowMajorLoads<128> {
  static constexpr int kTileK = 64, kStages = 4, kSlabBytes = 64 * 128;

 protected:
  /// The byte offsets in a stage of wgmma's A and B, and from the first slab of A to the second.
  struct Offsets {
    int a, b, slab = kSlabBytes;
  };

  /// A slab is 64 rows of A, and a slice is 16 elements of K. The last k-tile starts with `empty_slices` of zeros.
  /// `meanwhile` runs while each k-tile's MMAs are in flight. A stage is released as soon as they end, since the other
  /// warpgroup then has the tensor cores.
  template <class T, int N, int Slabs, class StageIterator, int Count, class Meanwhile>
  __device__ __forceinline__ static void multiply_slabs(float (&acc)[2][Count], StageIterator& stages,
                                                        const WorkTile& tile, Offsets offsets, int empty_slices,
                                                        Meanwhile meanwhile) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile) {
      const uint32_t stage = shared_address(&stages.stage());
      const auto a = SharedOperand<AOrder>::at(stage + offsets.a);
      const auto b = SharedOperand<BOrder>::at(stage + offsets.b, BOrder == Major::k ? 16 : kSlabBytes);
      const int first_slice = k_tile == tile.k_tiles - 1 ? empty_slices : 0;
      stages.wait_until_full();
      unrolled<4>([&](int slice) {
        if (slice < 3 && slice < first_slice) return;
        if (slice == 0 || kSumsOverTokens) wgmma_fence();
        unrolled<Slabs>([&](int slab) {
          wgmma<T>(acc_of<N>(acc[slab]), a.plus_bytes(slice * slice_bytes(AOrder)).plus_bytes(slab * offsets.slab),
                   b.plus_bytes(slice * slice_bytes(BOrder)));
        });
      });
      wgmma_commit();
      meanwhile();
      wgmma_wait<0>(acc_of<N>(acc[0]), acc_of<N>(acc[Slabs - 1]));
      stages.release(stages.advance());
    }
  }

 private:
  // Any slice may then be a k-tile's first.
  static constexpr bool kSumsOverTokens = BOrder == Major::mn;

  static constexpr int slice_bytes(Major order) { return order == Major::k ? 32 : 16 * 128; }
};

/// The GEMMs whose tokens are wgmma's N.
template <Major WeightOrder>
struct ByToken16Bit : Mainloop16Bit<WeightOrder, Major::k> {
  using Base = Mainloop16Bit<WeightOrder, Major::k>;
  static constexpr int kTokens = 160, kUnit = 8, kNarrow = 96;

  PendingRows<kTokens> pending;

  template <class StageIterator>
  __device__ __forceinline__ void multiply(float (&acc)[2][kTokens / 2], StageIterator& stages, const Arguments& args,
                                           const WorkTile& tile, int group) {
    constexpr int kHalf = Base::kHalfBytes, kSlab = Base::kSlabBytes;
    const bool pairs = PendingRows<kTokens>::pairs_slabs(args);
    const typename Base::Offsets offsets{group * (pairs ? kSlab : kHalf), 2 * kHalf, pairs ? kHalf : kSlab};
    const auto multiply_as = [&]<class T, class N>(T, N) VERGLAS_INLINED {
      Base::template multiply_slabs<T, N::value, 2>(acc, stages, tile, offsets, 0, [&]() VERGLAS_INLINED {
        if constexpr (std::is_same_v<T, gpu::bf16>) pending.step(stages.output(), args.epilogue);
      });
    };
    const auto multiply_tokens = [&](auto tokens) VERGLAS_INLINED {
      with_half_type(args.x.dtype, [&](auto type) VERGLAS_INLINED { multiply_as(type, tokens); });
    };
    // Loading the weights bounds a narrow tile, so its N may be rounded up.
    if (tile.tokens <= kNarrow) return with_constant<kShortBox, kNarrow, kShortBox>(tile.tokens, multiply_tokens);
    with_constant<kNarrow + kUnit, kTokens, kUnit>(tile.tokens, multiply_tokens);
  }

  template <class StageIterator>
  __device__ __forceinline__ void drain(StageIterator& stages, const Arguments& args) {
    pending.drain(stages.output(), args.epilogue);
  }
};

/// Weights with k contiguous.
struct Forward16Bit : ByToken16Bit<Major::k> {
  /// The common epilogues beside those of `PendingRows`, which are compiled with their options as constants. Any other
  /// takes the generic path.
  using Usual = EpilogueConfigs<kSwiglu.clamped(), kSwigluForTraining.clamped(), kSwigluToRotatedNvfp4,
                                kSwigluBackward.clamped()>;
};

/// Weights with n contiguous, as in the gradient of the input. gpt-oss stores its weights this way, so for that model
/// the forward and the backward pass exchange the two mainloops.
struct Transposed16Bit : ByToken16Bit<Major::mn> {
  using Usual =
      EpilogueConfigs<kSwigluBackward, kSwigluBackward.clamped(), kSwiglu.clamped(), kSwigluForTraining.clamped()>;

  static void make_maps(Arguments& args) {
    args.w_map = map_of_weights(transposed(args.w), 64);
    map_tokens(args);
  }

  template <class Stage>
  __device__ static void load(const Loader& loader, int k_tile, Stage& stage, Barrier& full) {
    loader.for_each_half([&](int half, int column) {
      unrolled<2>([&](int slab) {
        // The column is in bytes.
        loader.load_weights(stage.w[half] + slab * kSlabBytes, 2 * column + 128 * slab, k_tile * kTileK, full);
      });
    });
    loader.load_tokens(stage.x, k_tile, full);
  }
};

}  // namespace verglas::hopper::gemm
