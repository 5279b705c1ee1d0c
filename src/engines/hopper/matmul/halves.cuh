// Operands of 16-bit floats, which wgmma reads from shared memory as they are.
#pragma once

#include "engines/hopper/matmul/loads.cuh"

namespace verglas::hopper::gemm {

template <Major AOrder, Major BOrder>
struct Halves : RowMajorLoads<128> {
  static constexpr int kDepth = 64, kSlots = 4, kSlabBytes = 64 * 128;

  template <int N, class Cursor, int Count>
  __device__ __forceinline__ static void multiply(float (&sums)[2][Count], Cursor& cursor, const Arguments& args,
                                                  const Job& job, int half) {
    multiply_slabs<N, 2>(sums, cursor, args, job, half * kHalfBytes, 2 * kHalfBytes, [] {});
  }

 protected:
  /// wgmma's A and B are this many bytes into each slot. A slot is released one step late, so that the tensor cores
  /// always have a step queued. `meanwhile` runs under each step's products.
  template <int N, int Slabs, class Cursor, int Count, class Meanwhile>
  __device__ __forceinline__ static void multiply_slabs(float (&sums)[2][Count], Cursor& cursor, const Arguments& args,
                                                        const Job& job, int a_offset, int b_offset,
                                                        Meanwhile meanwhile) {
    with_half_type(args.x.dtype, [&]<class T>(T) VERGLAS_INLINED {
      int previous = 0;
#pragma unroll 1
      for (int step = 0; step < job.steps; ++step, cursor.advance()) {
        const uint32_t slot = shared_address(&cursor.slot());
        const auto a = SharedOperand<AOrder>::at(slot + a_offset);
        const auto b = SharedOperand<BOrder>::at(slot + b_offset, BOrder == Major::k ? 16 : kSlabBytes);
        cursor.wait_until_full();
        wgmma_begin();
        unrolled<4 * Slabs>([&](int i) {
          const int slice = i / Slabs, slab = i % Slabs;
          wgmma<T>(sums_of<N>(sums[slab]), a.plus_bytes(slice * slice_bytes(AOrder) + slab * kSlabBytes),
                   b.plus_bytes(slice * slice_bytes(BOrder)), step + slice > 0);
        });
        wgmma_commit();
        wgmma_wait<1>();
        cursor.release(previous, step > 0);
        previous = cursor.index();
        meanwhile();
      }
      wgmma_wait<0>(sums_of<N>(sums[0]), sums_of<N>(sums[Slabs - 1]));
      cursor.release(previous);
    });
  }

 private:
  static constexpr int slice_bytes(Major order) { return order == Major::k ? 32 : 16 * 128; }
};

/// Weights with k contiguous.
struct ForwardHalves : Halves<Major::k, Major::k> {
  using Usual = Recipes<kPlain, kSwiglu, kSwigluForTraining, kSwiglu.clamped(), kSwigluForTraining.clamped(),
                        kSwigluToRotatedNvfp4, kSwigluBackward.clamped()>;
  static constexpr int kTokens = 160;
};

/// Weights with n contiguous, as in the gradient of the input. gpt-oss stores its own so, which exchanges the two
/// forms.
struct TransposedHalves : Halves<Major::mn, Major::k> {
  using Usual =
      Recipes<kPlain, kSwigluBackward, kSwigluBackward.clamped(), kSwiglu.clamped(), kSwigluForTraining.clamped()>;
  static constexpr int kTokens = 160;

  static void make_maps(Arguments& args) {
    args.w_map = map_of_weights(transposed(args.w), 128, 64);
    map_tokens(args);
  }

  template <class Slot>
  __device__ static void load(const Loader& loader, int step, Slot& slot, Barrier& full) {
    loader.for_each_half([&](int half, int column) {
      unrolled<2>([&](int slab) {
        loader.load_weights(slot.w[half] + slab * kSlabBytes, 2 * column + 128 * slab, step * kDepth, full);
      });
    });
    loader.load_tokens(slot.x, step, full);
  }
};

}  // namespace verglas::hopper::gemm
