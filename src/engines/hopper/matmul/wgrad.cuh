// The mainloop of the weight gradient, which sums over an expert's tokens. One operand takes the place of the weights.
// The columns of the other, which may be gathered, take the place of the tokens. Both have the same layout in a stage,
// so whichever gives the rows of dw becomes wgmma's A operand.
#pragma once

#include "engines/hopper/matmul/mainloop_16_bit.cuh"
#include "engines/hopper/matmul/wgrad_output.cuh"

namespace verglas::hopper::gemm {

struct Wgrad16Bit : Mainloop16Bit<Major::mn, Major::mn> {
  static constexpr int kTokens = 128, kUnit = 64;
  static constexpr bool kLooksAhead = true;
  template <int>
  using TileOutput = WgradOutput;

  PendingStores unstored;

  static void make_maps(Arguments& args) {
    args.w_map = map_of_window(transposed(args.w));
    if (!args.tokens) args.x_map = map_of_window(transposed(args.x));
    const Matrix& dw = args.epilogue.copy;
    if (dw.dtype == DType::float32) return;
    args.y_map = make_tensor_map(
        dw.data, 1,
        {{2 * dw.columns, 1, 128}, {dw.rows, dw.row_stride, WarpPart::kBoxRows}, {dw.batch, dw.batch_stride}});
  }

  template <class Stage>
  __device__ static void load(const Loader& loader, int k_tile, Stage& stage, Barrier& full) {
    const WorkTile& tile = loader.tile();
    const int first = first_row(tile, k_tile), zeros = leading_zeros(tile, k_tile);
    loader.for_each_half([&](int half, int column) {
      unrolled<2>([&](int slab) {
        loader.load_shared_box(stage.w[half] + slab * kSlabBytes, {2 * column + 128 * slab, -zeros, first}, full);
      });
    });
    for (int column = 0; column < tile.tokens && !loader.args().tokens; column += kUnit) {
      tma_load(stage.x + column * 128, loader.args().x_map,
               {2 * (static_cast<int>(tile.begin) + column), -zeros, first}, full);
    }
  }

  /// Each k-tile has other rows, whose indices are read a k-tile ahead.
  template <int>
  struct Gather {
    GatheredLines<kTileK> lines;

    __device__ Gather(const Arguments& args, int helper) : lines(helper, args.x.column_stride) {}
    __device__ __forceinline__ void find(const Arguments& args, const WorkTile& tile, int k_tile) {
      const auto request = [&](int of_step) {
        const int zeros = leading_zeros(tile, of_step);
        lines.request(args.tokens, first_row(tile, of_step) - zeros, zeros, kTileK);
      };
      if (k_tile == 0) request(0);
      lines.receive(args.tokens);
      request(k_tile + 1);
    }
    __device__ __forceinline__ void copy(const Arguments& args, const WorkTile& tile, int /*k_tile*/,
                                         std::byte* to) const {
      lines.template copy<2>(to, args.x.data, 2 * tile.begin, 2 * (tile.begin + tile.rows));
    }
  };

  template <int N, class StageIterator>
  __device__ __forceinline__ void multiply(float (&acc)[2][64], StageIterator& stages, const Arguments& args,
                                           const WorkTile& tile, int half) {
    const int w = half * kHalfBytes, x = 2 * kHalfBytes;
    const int empty = uniform(leading_zeros(tile, tile.k_tiles - 1) / 16);
    const auto store = [&]() VERGLAS_INLINED { unstored.store_slab(args.y_map); };
    with_half_type(args.x.dtype, [&]<class T>(T) VERGLAS_INLINED {
      if (N == kTokens || args.swapped) {
        multiply_slabs<T, N, 2>(acc, stages, tile, args.swapped ? Offsets{w, x} : Offsets{x, w}, empty, store);
      } else {
        multiply_slabs<T, kTokens, 1>(acc, stages, tile, {x, w}, empty, store);
      }
    });
  }

  template <class StageIterator>
  __device__ __forceinline__ void drain(StageIterator& /*stages*/, const Arguments& args) {
    unstored.store_all(args.y_map);
  }

 private:
  /// An expert's last k-tile may have fewer rows than a box, and the rest must read as zeros, which TMA gives only
  /// outside an axis. So the box starts at a negative coordinate of a short axis of rows, and a second axis slides that
  /// one along the tensor. The zeros then come first, in both operands.
  static CUtensorMap map_of_window(const Matrix& x) {
    return make_tensor_map(x.data, 1,
                           {{2 * x.columns, 1, 128}, {kTileK, x.row_stride, kTileK}, {x.rows, x.row_stride}});
  }

  __device__ static int leading_zeros(const WorkTile& tile, int k_tile) {
    return max(first_row(tile, k_tile + 1) - static_cast<int>(tile.k_end), 0);
  }
  __device__ static int first_row(const WorkTile& tile, int k_tile) {
    return static_cast<int>(tile.k_begin) + k_tile * kTileK;
  }
};

}  // namespace verglas::hopper::gemm
