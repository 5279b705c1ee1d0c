// The weight gradient. One operand takes the place of the weights, and the columns of the other, which may be gathered,
// that of the tokens. Both have the same layout in a slot, so whichever gives the rows of dw is made wgmma's A.
#pragma once

#include "engines/hopper/matmul/halves.cuh"

namespace verglas::hopper::gemm {

/// With few rows for each expert, writing dw takes as long as computing it. So each warp hands its sums to TMA, with no
/// barrier, and goes on to the next tile.
struct WgradResults {
  static constexpr int kBoxRows = 16, kBoxColumns = 64;
  alignas(1024) std::byte boxes[kConsumers / 32][2][kBoxRows * 128];

  template <class Operands>
  __device__ __forceinline__ void finish(float (&sums)[2][64], const Arguments& args, const Job& job, int warp,
                                         float /*prob*/) {
    const Epilogue& e = args.epilogue;
    const int side = job.column_tile * kColumns + warp / 4 * 128;
    const int top = (args.swapped ? side : job.begin) + warp % 4 * kBoxRows, left = args.swapped ? job.begin : side;
    const int bottom = args.swapped ? e.copy.rows : job.begin + job.rows;
    const int right = args.swapped ? job.begin + job.rows : e.copy.columns;
    if (args.linear.changes(job)) {
      const float scale = args.linear.expert_scale(job);
      unrolled<128>([&](int n) { sums[n / 64][n % 64] *= scale; });
    }
    // The compiler may decline to unroll a loop this long, and would then keep the sums in memory.
    repeat<4, true>([&](int box) VERGLAS_INLINED {
      const int row = top + box / 2 * 64, column = left + box % 2 * kBoxColumns;
      if (row >= bottom || column >= right) return true;
      const float* values = sums[box / 2] + box % 2 * 32;
      if (e.dtype == DType::float32) {
        store_floats(values, e, {job.expert, row, column, right}, bottom);
      } else {
        store_halves(values, args, boxes[warp][box % 2], {2 * column, row, job.expert}, left + kBoxColumns >= right);
      }
      return true;
    });
  }

 private:
  // The two boxes of a warp take turns. If this one is `alone` in its rows, an empty group stands for the other.
  __device__ __forceinline__ static void store_halves(const float* values, const Arguments& args, std::byte* box,
                                                      const int (&at)[3], bool alone) {
    const int lane = threadIdx.x % 32;
    tma_wait_read<1>();
    __syncwarp();
    with_half_type(args.epilogue.dtype, [&]<class T>(T) {
      unrolled<4>([&](int j) {
        uint32_t pairs[4];
        unrolled<4>([&](int i) { pairs[i] = gpu::pack<T>(values[8 * j + 2 * i], values[8 * j + 2 * i + 1]); });
        store_matrices(shared_address(box) + swizzled(lane % 16, 2 * j + lane / 16), pairs);
      });
    });
    fence_for_async_readers();
    __syncwarp();
    if (elect_one()) tma_store(args.y_map, at, box);
    tma_commit();
    if (alone) tma_commit();
  }

  __device__ __forceinline__ static void store_floats(const float* values, const Epilogue& e, Span at, int bottom) {
    at.row += threadIdx.x % 32 / 4;
    at.column += threadIdx.x % 4 * 2;
    std::byte* first = e.copy.data + at.batch * e.copy.batch_stride + at.row * e.copy.row_stride + 4 * at.column;
    const auto for_each_pair = [&](auto visit) {
      unrolled<16>([&](int i) {
        if (at.row + i % 2 * 8 >= bottom || at.column + i / 2 * 8 >= at.end) return;
        visit(i, reinterpret_cast<float2*>(first + i % 2 * 8 * e.copy.row_stride)[i / 2 * 4]);
      });
    };
    float2 old[16] = {};
    if (e.accumulates) for_each_pair([&](int i, const float2& pair) { old[i] = pair; });
    for_each_pair([&](int i, float2& pair) { pair = {old[i].x + values[2 * i], old[i].y + values[2 * i + 1]}; });
  }
};

struct WgradHalves : Halves<Major::mn, Major::mn> {
  static constexpr int kTokens = 128, kUnit = 64;
  template <int>
  using Results = WgradResults;

  static void make_maps(Arguments& args) {
    args.w_map = map_of_window(transposed(args.w));
    if (!args.tokens) args.x_map = map_of_window(transposed(args.x));
    const Matrix& dw = args.epilogue.copy;
    if (dw.dtype == DType::float32) return;
    args.y_map = make_tensor_map(
        dw.data, 1,
        {{2 * dw.columns, 1, 128}, {dw.rows, dw.row_stride, WgradResults::kBoxRows}, {dw.batch, dw.batch_stride}});
  }

  template <class Slot>
  __device__ static void load(const Loader& loader, int step, Slot& slot, Barrier& full) {
    const Job& job = loader.job();
    const int first = first_row(job, step), rows = min(static_cast<int>(job.k_end) - first, kDepth);
    loader.for_each_half([&](int half, int column) {
      unrolled<2>([&](int slab) {
        loader.load_shared_box(slot.w[half] + slab * kSlabBytes,
                               {2 * column + 128 * slab, kWindow - rows, first + rows, kWindow}, full);
      });
    });
    for (int column = 0; column < job.tokens && !loader.args().tokens; column += kUnit) {
      tma_load(slot.x + column * 128, loader.args().x_map,
               {2 * (static_cast<int>(job.begin) + column), kWindow - rows, first + rows, kWindow}, full);
    }
  }

  /// Each step has other rows, whose indices are read a step ahead.
  template <int>
  struct Gather {
    GatheredLines<kDepth> lines;

    __device__ Gather(const Arguments& args, int helper) : lines(helper, args.x.column_stride) {}
    __device__ __forceinline__ void find(const Arguments& args, const Job& job, int step) {
      const auto request = [&](int first) { lines.request(args.tokens, first, static_cast<int>(job.k_end) - first); };
      if (step == 0) request(first_row(job, 0));
      lines.receive(args.tokens);
      request(first_row(job, step + 1));
    }
    __device__ __forceinline__ void copy(const Arguments& args, const Job& job, int /*step*/, std::byte* to) const {
      lines.template copy<2>(to, args.x.data, 2 * job.begin, 2 * (job.begin + job.rows));
    }
  };

  template <int N, class Cursor>
  __device__ __forceinline__ static void multiply(float (&sums)[2][64], Cursor& cursor, const Arguments& args,
                                                  const Job& job, int half) {
    const int w = half * kHalfBytes, x = 2 * kHalfBytes;
    if (N == kTokens || args.swapped) {
      multiply_slabs<N, 2>(sums, cursor, args, job, args.swapped ? w : x, args.swapped ? x : w);
    } else {
      multiply_slabs<kTokens, 1>(sums, cursor, args, job, x, w);
    }
  }

 private:
  __device__ static int first_row(const Job& job, int step) { return static_cast<int>(job.k_begin) + step * kDepth; }
};

}  // namespace verglas::hopper::gemm
