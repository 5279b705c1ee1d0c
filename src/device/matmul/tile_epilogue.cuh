// Passes a GEMM's tile through the epilogue. The accumulators are rounded into shared memory, from where each lane
// takes runs of a row, whatever the layout of the accumulators was.
#pragma once

#include "device/matmul/epilogue.cuh"
#include "device/matmul/schedule.cuh"
#include "device/opaque.cuh"

namespace verglas::matmul {

/// Rows of `Columns` values of the chain's dtype. The 16-byte vectors of a row are permuted by its number, so that
/// eight rows of one column lie in different banks.
template <int Columns>
struct StagedRows {
  std::byte* memory;
  DType dtype;

  __device__ int offset(int row, int column) const {
    const int shift = dtype == DType::float32 ? 2 : 1;
    return (row * Columns + column) << shift ^ (row & 7) << 4;
  }
  /// `row` is a multiple of 8.
  __device__ StagedRows from(int row) const { return {memory + offset(row, 0), dtype}; }
  /// The `vec`-th 16 bytes of a run.
  __device__ uint4 load(int row, int column, int vec = 0) const {
    return *reinterpret_cast<const uint4*>(memory + (offset(row, column) ^ vec << 4));
  }
};

/// One of `Threads` threads that take a tile of `Columns` through the epilogue, `Rows` at a time and in order. Few
/// warps run an epilogue, so each must hide its own latencies. With a static config, which `Known` gives, a thread's
/// runs are interleaved and c is prefetched.
template <int Columns, int Threads, int Rows, bool Dense, class Known>
class TileEpilogue {
  // The length of a run. Longer ones halve the work that is done for each block's scale.
  static constexpr int W = Known::kConfig.result == Format::fp8_block ? 16 : 8, kVectors = W / 8;

 public:
  /// The first `Rows` that it takes are the tile's from `first` on.
  __device__ TileEpilogue(const Epilogue& e, const Tile& tile, uint32_t thread, int first = 0)
      : e_(e),
        tile_(tile),
        width_(e.halves_width() ? Columns / 2 : Columns),
        first_row_(e.halves_width() ? thread / (Columns / 2 / W) : thread / (Columns / W)),
        site_(e, e.batch > 1 ? tile.expert : 0, int64_t{tile.column_tile} * width_ + (thread * W & (width_ - 1))),
        rows_(site_.column < e.width ? tile.rows : 0) {
    const int column = thread * W & (width_ - 1);
    const GluSpans<W> spans(e.options, {0, 0, column, Columns / 2});
    columns_[0] = e.halves_width() ? spans.first.column : column;
    columns_[1] = spans.second.column;
    site_.holds_c = kFetchesC;
    // Keeps the compiler from holding the tile's part of the column in a register of its own.
    gpu::make_opaque(site_.column);
    if constexpr (kFetchesC) unrolled<kRuns>([&](int i) { fetch_c(i, first + first_row_ + i * kStride); });
  }

  /// The staged rows are the tile's from `first` on. Without a static config there may be fewer than `Rows`.
  __device__ __forceinline__ void finish(const StagedRows<Columns>& staged, int first, const float* probs,
                                         int count = Rows) {
    if constexpr (Known::kIsKnown) {
      finish(take(staged), first, first + Rows, probs);
    } else {
#pragma unroll 1
      for (int r = first_row_; r < count; r += e_.halves_width() ? 2 * kStride : kStride) {
        finish_run(first + r, probs, [&](int k, int vec) { return staged.load(r, columns_[k], vec); });
      }
    }
  }

  /// With a static config, the same in two steps. After the first the staged rows are no longer needed.
  struct Taken {
    uint4 bits[Rows * Columns / Threads / 8];
  };

  __device__ __forceinline__ Taken take(const StagedRows<Columns>& staged) const {
    Taken taken;
    unrolled<kRuns * kVectors>([&](int i) {
      const int n = i / kVectors;
      taken.bits[i] = staged.load(row_of(n / kSources), columns_[n % kSources], i % kVectors);
    });
    return taken;
  }

  /// `next` is the `first` of the following call.
  __device__ __forceinline__ void finish(const Taken& taken, int first, int next, const float* probs) {
    unrolled<kRuns / kSources>([&](int i) VERGLAS_INLINED {
      if constexpr (kFetchesC) {
        unrolled<2>([&](int k) { site_.c[k] = next_c_[i][k]; });
        fetch_c(i, next + row_of(i));
      }
      finish_run(first + row_of(i), probs,
                 [&](int k, int vec) { return taken.bits[(i * kSources + k) * kVectors + vec]; });
    });
  }

 private:
  // Without a gated activation, a thread has `kRuns` runs that are `kStride` rows apart.
  static constexpr int kStride = Threads * W / Columns, kRuns = Rows / kStride;
  static constexpr bool kFetchesC = Known::kConfig.glu == GluPass::backward;
  static constexpr int kSources = Known::kConfig.glu == GluPass::forward ? 2 : 1;
  static_assert(kRuns % 2 == 0);

  __device__ int row_of(int i) const { return first_row_ + i * kSources * kStride; }

  // `read(k, vec)` gives 16 bytes of the first or second run that the epilogue needs.
  template <class Read>
  __device__ __forceinline__ void finish_run(int row, const float* probs, Read read) {
    site_.row = tile_.begin + row;
    site_.inside = row < rows_;
    const bool live = site_.live = site_.inside && tile_.has_mainloop;
    const float prob = probs[row];
    site_.prob = live ? prob : 0;
    run_epilogue<W, Dense, Known>(e_, site_, [&](int k, const Span& at) {
      Run<W> x = unpack_run<W>(e_.dtype, [&](int vec) {
        const uint4 bits = read(k, vec);
        return make_uint4(live ? bits.x : 0, live ? bits.y : 0, live ? bits.z : 0, live ? bits.w : 0);
      });
      if (!Dense) unrolled<W>([&](int j) { x[j] = at.column + j < at.end ? x[j] : 0; });
      return x;
    });
  }

  __device__ __forceinline__ void fetch_c(int i, int row) {
    const GluSpans<8> spans(e_.options, {0, tile_.begin + row, site_.column, e_.width});
    const bool live = row < rows_ && tile_.has_mainloop;
    next_c_[i][0] = gpu::load_if(live, address_of<true>(e_.c, spans.first), uint4{});
    next_c_[i][1] = gpu::load_if(live, address_of<true>(e_.c, spans.second), uint4{});
  }

  const Epilogue& e_;
  const Tile& tile_;
  int width_, first_row_, columns_[2];
  Site<W> site_;
  int rows_;
  uint4 next_c_[kRuns][2];
};

/// Why tiles of `columns` cannot hold the blocks of the epilogue, or an empty string.
inline std::string why_too_narrow(const EpilogueOps& s, int columns) {
  const int results = s.halves_width() ? columns / 2 : columns;
  if (s.group() <= results) return {};
  return concat("a tile gives ", results, " columns, and the blocks have ", s.group());
}

}  // namespace verglas::matmul
