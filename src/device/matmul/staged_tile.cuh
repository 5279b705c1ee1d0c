// The way from a matmul's accumulators to the stages. Scale and bias are applied in registers; the values are then
// rounded into shared memory, from where each lane takes runs of a row, whatever the layout of the accumulators was.
#pragma once

#include "device/matmul/schedule.cuh"
#include "device/matmul/stages.cuh"

namespace verglas::matmul {

/// y[m, n] = scale[m] sum[m, n] + bias[m] bias_row[n]. `prob` is the GLU's.
template <int Rows>
struct RowFactors {
  float scale[Rows], bias[Rows], prob[Rows];
};

class Linear {
 public:
  explicit Linear(const Product& p)
      : prob_(p.prob),
        alpha_(p.alpha),
        row_scale_(p.row_scale),
        bias_scale_(p.bias_scale),
        bias_(p.bias),
        a_norms_(p.a.norms),
        b_norms_(p.b.norms),
        b_norm_stride_(p.b.norm_stride),
        columns_(p.b.rows),
        is_identity_(!p.prob && !p.alpha && !p.row_scale && !p.bias && a_norms_ == nullptr && b_norms_ == nullptr) {}

  __device__ bool is_identity() const { return is_identity_; }

  __device__ float bias(const Tile& tile, int64_t column) const {
    return bias_ && tile.has_sums && column < columns_ ? bias_.at(tile.expert, column) : 0;
  }

  __device__ float expert_scale(const Tile& tile) const {
    const float a_norm = a_norms_ != nullptr ? *a_norms_ : 1;
    const float b_norm = b_norms_ != nullptr ? b_norms_[tile.expert * b_norm_stride_] : 1;
    return factor(alpha_, tile.expert) / a_norm / b_norm;
  }

  /// Fills in row `r` of the tile.
  template <int Rows>
  __device__ void find_factors(RowFactors<Rows>& factors, const Epilogue& e, const Tile& tile, int r) const {
    if (r >= tile.rows || !tile.has_sums) return;
    const int64_t row = tile.begin + r;
    factors.prob[r] = factor(e.prob, row);
    if (is_identity_) return;
    const float prob = factor(prob_, row);
    factors.scale[r] = prob * factor(row_scale_, row) * expert_scale(tile);
    factors.bias[r] = prob * factor(bias_scale_, row);
  }

 private:
  __device__ static float factor(const gpu::Tensor<1>& x, int64_t i) { return x ? x.at(i) : 1.0F; }

  gpu::Tensor<1> prob_, alpha_, row_scale_, bias_scale_;
  gpu::Tensor<2> bias_;
  const float *a_norms_, *b_norms_;
  int64_t b_norm_stride_, columns_;
  bool is_identity_;
};

/// Rows of `Columns` values of the chain's dtype. The 16-byte pieces of a row are permuted by its number, so that eight
/// rows of one column lie in different banks.
template <int Columns>
struct StagedRows {
  std::byte* memory;
  DType dtype;

  __device__ int offset(int row, int column) const {
    const int shift = dtype == DType::float32 ? 2 : 1;
    return (row * Columns + column) << shift ^ (row & 7) << 4;
  }
  __device__ Run<8> load(int row, int column) const {
    return unpack_run<8>(
        dtype, [&](int i) { return *reinterpret_cast<const uint4*>(memory + (offset(row, column) ^ i << 4)); });
  }
};

/// One of `Threads` threads that take the rows of a tile of `Columns` through the stages. `FetchesC` spends registers
/// on the GLU's backward pass, and needs the rows to be finished in order.
template <int Columns, int Threads, bool Dense, bool FetchesC = false>
class TileFinisher {
 public:
  /// Rows are finished in multiples of this.
  static constexpr int kRows = Threads * 16 / Columns;

  __device__ TileFinisher(const Epilogue& e, const Tile& tile, int thread)
      : e_(e),
        tile_(tile),
        width_(e.halves_width() ? Columns / 2 : Columns),
        first_row_(e.halves_width() ? thread / (Columns / 16) : thread / (Columns / 8)),
        site_(e, e.batch > 1 ? tile.expert : 0, int64_t{tile.column_tile} * width_ + (thread * 8 & (width_ - 1))) {
    const int column = thread * 8 & (width_ - 1);
    const GluSpans<8> spans(e.options, {0, 0, column, Columns / 2});
    columns_[0] = e.halves_width() ? spans.first.column : column;
    columns_[1] = spans.second.column;
    site_.holds_c = FetchesC && e.glu == GluPass::backward && e.dtype != DType::float32;
    fetch_c(first_row_);
  }

  /// The staged rows are the tile's from `first` on.
  __device__ __forceinline__ void finish(const StagedRows<Columns>& staged, int first, int count, const float* probs) {
    const int stride = e_.halves_width() ? kRows : kRows / 2;
#pragma unroll 1
    for (int r = first_row_; r < count; r += stride) {
      site_.row = tile_.begin + first + r;
      site_.inside = first + r < tile_.rows && site_.column < e_.width;
      site_.live = site_.inside && tile_.has_sums;
      site_.prob = probs[first + r];
      unrolled<2>([&](int k) { site_.c[k] = next_c_[k]; });
      fetch_c(first + r + stride);
      run_stages<8, Dense>(e_, site_, [&](int k, const Span& at) {
        Run<8> x = staged.load(r, columns_[k]);
        if (!Dense) unrolled<8>([&](int i) { x[i] = at.column + i < at.end ? x[i] : 0; });
        return x;
      });
    }
  }

 private:
  // Few warps run an epilogue, so each reads c a row ahead to hide the latency.
  __device__ __forceinline__ void fetch_c(int row) {
    if (!site_.holds_c || row >= tile_.rows || site_.column >= e_.width) return;
    const GluSpans<8> spans(e_.options, {0, tile_.begin + row, site_.column, e_.width});
    next_c_[0] = *reinterpret_cast<const uint4*>(address_of<true>(e_.c, spans.first));
    if (e_.options.is_gated()) next_c_[1] = *reinterpret_cast<const uint4*>(address_of<true>(e_.c, spans.second));
  }

  const Epilogue& e_;
  const Tile& tile_;
  int width_, first_row_, columns_[2];
  Site<8> site_;
  uint4 next_c_[2] = {};
};

/// Why tiles of `columns` cannot hold the blocks of the stages, or an empty string.
inline std::string why_too_narrow(const Stages& s, int columns) {
  const int results = s.halves_width() ? columns / 2 : columns;
  if (s.group() <= results) return {};
  return concat("a tile gives ", results, " columns, and the blocks have ", s.group());
}

}  // namespace verglas::matmul
