// The weight gradient. One operand takes the place of the weights, and the columns of the other, which may be gathered,
// that of the tokens. Both have the same layout in a slot, so whichever gives the rows of dw is made wgmma's A.
#pragma once

#include "engines/hopper/matmul/halves.cuh"
#include "engines/hopper/matmul/wgrad_results.cuh"

namespace verglas::hopper::gemm {

struct WgradHalves : Halves<Major::mn, Major::mn> {
  static constexpr int kTokens = 128, kUnit = 64;
  template <int>
  using Results = WgradResults;

  UnstoredSums unstored;

  static void make_maps(Arguments& args) {
    args.w_map = map_of_window(transposed(args.w));
    if (!args.tokens) args.x_map = map_of_window(transposed(args.x));
    const Matrix& dw = args.epilogue.copy;
    if (dw.dtype == DType::float32) return;
    args.y_map = make_tensor_map(
        dw.data, 1,
        {{2 * dw.columns, 1, 128}, {dw.rows, dw.row_stride, WarpPart::kBoxRows}, {dw.batch, dw.batch_stride}});
  }

  template <class Slot>
  __device__ static void load(const Loader& loader, int step, Slot& slot, Barrier& full) {
    const Job& job = loader.job();
    const int first = first_row(job, step), zeros = leading_zeros(job, step);
    loader.for_each_half([&](int half, int column) {
      unrolled<2>([&](int slab) {
        loader.load_shared_box(slot.w[half] + slab * kSlabBytes, {2 * column + 128 * slab, -zeros, first}, full);
      });
    });
    for (int column = 0; column < job.tokens && !loader.args().tokens; column += kUnit) {
      tma_load(slot.x + column * 128, loader.args().x_map, {2 * (static_cast<int>(job.begin) + column), -zeros, first},
               full);
    }
  }

  /// Each step has other rows, whose indices are read a step ahead.
  template <int>
  struct Gather {
    GatheredLines<kDepth> lines;

    __device__ Gather(const Arguments& args, int helper) : lines(helper, args.x.column_stride) {}
    __device__ __forceinline__ void find(const Arguments& args, const Job& job, int step) {
      const auto request = [&](int of_step) {
        const int zeros = leading_zeros(job, of_step);
        lines.request(args.tokens, first_row(job, of_step) - zeros, zeros, kDepth);
      };
      if (step == 0) request(0);
      lines.receive(args.tokens);
      request(step + 1);
    }
    __device__ __forceinline__ void copy(const Arguments& args, const Job& job, int /*step*/, std::byte* to) const {
      lines.template copy<2>(to, args.x.data, 2 * job.begin, 2 * (job.begin + job.rows));
    }
  };

  template <int N, class Cursor>
  __device__ __forceinline__ void multiply(float (&sums)[2][64], Cursor& cursor, const Arguments& args, const Job& job,
                                           int half) {
    const int w = half * kHalfBytes, x = 2 * kHalfBytes;
    const auto store = [&]() VERGLAS_INLINED { unstored.store_slab(args.y_map); };
    if (N == kTokens || args.swapped) {
      multiply_slabs<N, 2>(sums, cursor, args, job, args.swapped ? w : x, args.swapped ? x : w, store);
    } else {
      multiply_slabs<kTokens, 1>(sums, cursor, args, job, x, w, store);
    }
  }

  __device__ __forceinline__ void end(const Arguments& args) {
    unstored.store_all(args.y_map);
    tma_wait_read<0>();
  }

 private:
  /// An expert's last step may have fewer rows than a box, and the rest must read as zeros, which TMA gives only
  /// outside an axis. So the box starts at a negative coordinate of a short axis of rows, and a second axis slides that
  /// one along the tensor. The zeros then come first, in both operands.
  static CUtensorMap map_of_window(const Matrix& x) {
    return make_tensor_map(x.data, 1,
                           {{2 * x.columns, 1, 128}, {kDepth, x.row_stride, kDepth}, {x.rows, x.row_stride}});
  }

  __device__ static int leading_zeros(const Job& job, int step) {
    return max(first_row(job, step + 1) - static_cast<int>(job.k_end), 0);
  }
  __device__ static int first_row(const Job& job, int step) { return static_cast<int>(job.k_begin) + step * kDepth; }
};

}  // namespace verglas::hopper::gemm
