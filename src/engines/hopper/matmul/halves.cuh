// Operands of 16-bit floats, which wgmma reads from shared memory as they are.
#pragma once

#include "engines/hopper/matmul/loads.cuh"

namespace verglas::hopper::gemm {

template <Major WOrder, Major XOrder>
struct Halves : RowMajorLoads<128> {
  static constexpr int kDepth = 64, kSlots = 4, kSlabBytes = 64 * 128;

  template <int N, class Cursor, int Count>
  __device__ __forceinline__ static void multiply(float (&sums)[2][Count], Cursor& cursor, const Arguments& args,
                                                  const Job& job, int half) {
    with_half_type(args.x.dtype, [&]<class T>(T) {
      multiply_as<T, N>(sums_of<N>(sums[0]), sums_of<N>(sums[1]), cursor, job.steps, half);
    });
  }

 private:
  static constexpr int slice_bytes(Major order) { return order == Major::k ? 32 : 16 * 128; }

  // A slot is released one step late, so that the tensor cores always have a step queued.
  template <class T, int N, class Cursor>
  __device__ __forceinline__ static void multiply_as(float (&first)[N / 2], float (&second)[N / 2], Cursor& cursor,
                                                     int steps, int half) {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      const auto w = SharedOperand<WOrder>::at(shared_address(cursor.slot().w[half]));
      const auto x = SharedOperand<XOrder>::at(shared_address(cursor.slot().x), XOrder == Major::k ? 16 : kSlabBytes);
      cursor.wait_until_full();
      wgmma_begin();
      unrolled<4>([&](int slice) {
        const auto x_slice = x.plus_bytes(slice * slice_bytes(XOrder));
        wgmma<T>(first, w.plus_bytes(slice * slice_bytes(WOrder)), x_slice, step + slice > 0);
        wgmma<T>(second, w.plus_bytes(slice * slice_bytes(WOrder) + kSlabBytes), x_slice, step + slice > 0);
      });
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) cursor.release(previous);
      previous = cursor.index();
    }
    wgmma_wait<0>(first, second);
    cursor.release(previous);
  }
};

/// Weights with k contiguous.
struct ForwardHalves : Halves<Major::k, Major::k> {
  using Usual = Recipes<kPlain, kSwiglu, kSwigluForTraining>;
  static constexpr int kTokens = 160;
};

/// Weights with n contiguous, as in the gradient of the input.
struct TransposedHalves : Halves<Major::mn, Major::k> {
  using Usual = Recipes<kPlain, kSwigluBackward>;
  static constexpr int kTokens = 160;

  static CUtensorMap w_map(const Matrix& w) { return map_of_weights(transposed(w), 128, 64); }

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

/// The weight gradient. x takes the place of the weights, and the columns of dy that of the tokens.
struct WgradHalves : Halves<Major::mn, Major::mn> {
  using Usual = Recipes<kPlain>;
  static constexpr int kTokens = 128, kUnit = 64;

  static CUtensorMap w_map(const Matrix& x) { return map_of_window(transposed(x)); }
  static CUtensorMap x_map(const Matrix& dy) { return map_of_window(transposed(dy)); }

  template <class Slot>
  __device__ static void load(const Loader& loader, int step, Slot& slot, Barrier& full) {
    const Job& job = loader.job();
    const int first = static_cast<int>(job.k_begin) + step * kDepth,
              rows = min(static_cast<int>(job.k_end) - first, kDepth);
    loader.for_each_half([&](int half, int column) {
      unrolled<2>([&](int slab) {
        loader.load_shared_box(slot.w[half] + slab * kSlabBytes,
                               {2 * column + 128 * slab, kWindow - rows, first + rows, kWindow}, full);
      });
    });
    for (int column = 0; column < job.tokens; column += kUnit) {
      tma_load(slot.x + column * 128, loader.args().x_map,
               {2 * (static_cast<int>(job.begin) + column), kWindow - rows, first + rows, kWindow}, full);
    }
  }
};

}  // namespace verglas::hopper::gemm
