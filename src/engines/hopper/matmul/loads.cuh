// How TMA sees the operands, and the copies of one k-tile.
#pragma once

#include "engines/hopper/matmul/gather.cuh"
#include "engines/hopper/matmul/transposed_output.cuh"
#include "engines/hopper/matmul/weight_map.cuh"
#include "engines/hopper/ptx/streaming.cuh"

namespace verglas::hopper::gemm {

/// A small TMA copy takes about as long to issue as a large one, so most tokens come in tall boxes.
constexpr int kShortBox = 16, kTallBox = 64;

/// The tokens that TMA loads for a work tile.
__device__ inline int tokens_in_boxes(const WorkTile& tile) {
  return gpu::ceil_div<uint32_t>(tile.tokens, kShortBox) * kShortBox;
}

inline void map_tokens(Arguments& args) {
  const auto map = [&x = args.x](int box) {
    return make_tensor_map(x.data, 1, {{x.columns * x.column_stride, 1, 128}, {x.rows, x.row_stride, box}});
  };
  if (args.tokens) return;
  args.x_map = map(kShortBox);
  args.tall_x_map = map(kTallBox);
}

/// With `fp8_block`: those of the work tile's first k-tile.
__device__ inline const KTileScales* token_scales_of(const Arguments& args, const WorkTile& tile) {
  return args.x_scales + (int64_t{tile.row_tile} * args.cluster + (blockIdx.x & (args.cluster - 1))) * tile.k_tiles;
}

/// Issues the copies of one work tile. In a cluster, each block fetches one half of the weights for both.
class Loader {
 public:
  __device__ Loader(const Arguments& args, const WorkTile& tile)
      : args_(args), tile_(tile), expert_(args.w, tile.expert), first_half_(blockIdx.x & (args.cluster - 1)) {
    unrolled<2>([&](int i) { columns_[i] = half_start<kColumns>(args.epilogue, tile.column_tile, first_half_ + i); });
  }

  /// `box(half, column)` copies that half, whose first column of the GEMM is given.
  template <class Box>
  __device__ __forceinline__ void for_each_half(Box box) const {
    box(first_half_, columns_[0]);
    if (args_.cluster == 1) box(1, columns_[1]);
  }

  template <int Rank>
  __device__ __forceinline__ void load_shared_box(void* to, const int (&at)[Rank], Barrier& full) const {
    args_.cluster == 1 ? tma_load(to, args_.w_map, at, full) : tma_multicast(to, args_.w_map, at, full, 0b11);
  }

  __device__ __forceinline__ void load_weights(void* to, int byte, int row, Barrier& full) const {
    const int at[4] = {byte, row, expert_.low, expert_.high};
    args_.streams_weights ? tma_load_streaming(to, args_.w_map, at, full, args_.cluster > 1)
                          : load_shared_box(to, at, full);
  }

  /// The `segment`-th 128 bytes of each token, unless they are gathered.
  __device__ __forceinline__ void load_tokens(std::byte* to, int segment, Barrier& full) const {
    if (args_.tokens) return;
    int row = 0;
    const auto load_boxes = [&](const CUtensorMap& map, int box) {
#pragma unroll 1
      for (; row + box <= tokens_in_boxes(tile_); row += box) {
        tma_load(to + row * 128, map, {segment * 128, static_cast<int>(tile_.begin) + row}, full);
      }
    };
    load_boxes(args_.tall_x_map, kTallBox);
    load_boxes(args_.x_map, kShortBox);
  }

  __device__ const Arguments& args() const { return args_; }
  __device__ const WorkTile& tile() const { return tile_; }

 private:
  const Arguments& args_;
  const WorkTile& tile_;
  ExpertAddress expert_;
  int first_half_, columns_[2];
};

/// The base of every mainloop, with defaults that a mainloop may replace. Both operands are K-major. A k-tile is
/// `WeightBytes` of each row of the weights, and 128 bytes of each token.
template <int WeightBytes>
struct RowMajorLoads {
  /// wgmma's N is a multiple of `kUnit`. A half is one consumer's 128 rows of the weights, in one k-tile.
  static constexpr int kUnit = 16, kHalfBytes = 128 * WeightBytes, kTokenBytes = 128;
  /// For each thread of the producer warpgroup. The consumers divide the rest of the 168 that each thread starts with.
  static constexpr int kHelperRegisters = 40;
  /// Whether the previous kernel writes only scales, which only the helpers read.
  static constexpr bool kFollowsScaleKernel = false;
  /// Whether the next work tile is queued before a short one is loaded, so that the helpers can fetch its indices
  /// meanwhile. That takes the producer's registers for two.
  static constexpr bool kLooksAhead = false;
  template <int Tokens>
  using TileOutput = TransposedOutput<Tokens>;

  /// `Extra` is a stage's room for the weights' scales. A helper warp reads them from global memory with `Scales::read`
  /// before the stage is free, and then writes them there with `publish`. Helpers take turns, which hides the latency.
  struct Extra {};
  struct Scales {
    __device__ Scales(const Arguments& /*args*/, const WorkTile& /*tile*/) {}
    __device__ void read(const Arguments& /*args*/, const WorkTile& /*tile*/, int /*k_tile*/) {}
    __device__ void publish(Extra& /*extra*/, const Arguments& /*args*/, const WorkTile& /*tile*/,
                            int /*k_tile*/) const {}
  };

  /// Each warpgroup has half of the columns. A short tile leaves a cluster's second block without rows.
  __device__ static bool has_work(const Arguments& args, const WorkTile& tile, int group) {
    return tile.rows > 0 && half_start<kColumns>(args.epilogue, tile.column_tile, group) < args.w.rows;
  }

  /// Ends what is left of the previous tile's epilogue, for a mainloop that overlaps it.
  template <class StageIterator>
  __device__ void drain(StageIterator& /*stages*/, const Arguments& /*args*/) {}

  static void make_maps(Arguments& args) {
    args.w_map = map_of_weights(args.w, 128, WeightBytes);
    map_tokens(args);
  }

  template <class Stage>
  __device__ static void load(const Loader& loader, int k_tile, Stage& stage, Barrier& full) {
    loader.for_each_half(
        [&](int half, int row) { loader.load_weights(stage.w[half], k_tile * WeightBytes, row, full); });
    loader.load_tokens(stage.x, k_tile, full);
  }

  /// `find` comes before a stage is free, and `copy` after.
  template <int Tokens>
  struct Gather {
    GatheredLines<Tokens> lines;

    __device__ Gather(const Arguments& args, int helper) : lines(helper, args.x.row_stride) {}
    __device__ __forceinline__ void find(const Arguments& args, const WorkTile& tile, int k_tile) {
      if (k_tile > 0) return;
      lines.request(args.tokens, tile.begin, 0, tile.rows);
      lines.receive(args.tokens);
    }
    __device__ __forceinline__ void copy(const Arguments& args, const WorkTile& /*tile*/, int k_tile,
                                         std::byte* to) const {
      const Matrix& x = args.x;
      lines.template copy<1>(to, x.data, k_tile * kTokenBytes, x.columns * x.column_stride);
    }
  };
};

}  // namespace verglas::hopper::gemm
