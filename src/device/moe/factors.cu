// The gradients of a grouped matmul's factors and bias.
#include "device/flat_grid.cuh"
#include "device/matmul/run.cuh"
#include "device/matmul/schedule.cuh"
#include "device/moe/kernels.h"
#include "verglas/ops/matmul_backward.h"

namespace verglas::moe {
namespace {

using namespace matmul;
using gpu::flat_grid, gpu::thread_index;
using Vector = gpu::Tensor<1>;

constexpr int kThreads = gpu::kFlatThreads, kRun = 8, kWarpColumns = 32 * kRun;

__device__ int lane() { return static_cast<int>(threadIdx.x % 32); }
__device__ float factor(const Vector& x, int64_t i) { return x ? x.at(i) : 1.0F; }

__device__ void put(const Vector& x, int64_t i, float value) {
  if (x) x.store(x.offset(i), value);
}

bool are_dense(std::initializer_list<Matrix> matrices) {
  return std::ranges::all_of(matrices, [](const Matrix& m) { return !m || (m.dense_rows && m.columns % kRun == 0); });
}

// A run whose load has started. `load_run` branches on the dtype and then waits for its data, so two calls of it are
// never in flight together.
template <bool Dense>
class PendingRun {
 public:
  __device__ PendingRun(const Matrix& m, const Span& at) : m_(m), at_(at) {
    if (Dense) first_ = vector(0);
  }

  __device__ Run<kRun> values() const {
    if (!Dense) return load_run<kRun, false>(m_, at_);
    return unpack_run<kRun>(m_.dtype, [&](int i) { return i == 0 ? first_ : vector(i); });
  }

 private:
  __device__ uint4 vector(int i) const { return reinterpret_cast<const uint4*>(address_of<true>(m_, at_))[i]; }

  const Matrix& m_;
  Span at_;
  uint4 first_{};
};

// The first expert with `position < end(expert)`, or `experts` if there is none. The whole warp searches, first among
// every 32nd expert, so that only two loads follow each other.
template <class End>
__device__ int find_expert(int experts, int64_t position, End end) {
  static_assert(kMaxExperts <= 32 * 32);
  const auto count_before = [&](int e) {
    return __popc(__ballot_sync(gpu::kAllLanes, e < experts && end(e) <= position));
  };
  const int first = 32 * count_before(32 * lane() + 31);
  return first + count_before(first + lane());
}

struct RowParams {
  ExpertRows rows;
  Matrix dgrad, x, d_x, d_y, bias;
  Vector prob, alpha, row_scale, bias_scale, d_prob, d_row_scale, d_bias_scale;
  /// Each row's term of d_alpha, or null.
  float* alpha_terms;
};

// Writes a row of d_x, and gives dgrad[row] . x[row].
template <bool Dense>
__device__ float scale_and_dot(const RowParams& a, int64_t row, float scale) {
  float dot = 0;
#pragma unroll 1
  for (int64_t column = lane() * kRun; column < a.x.columns; column += kWarpColumns) {
    const Span at{0, row, column, a.x.columns};
    const PendingRun<Dense> pending(a.x, at);
    Run<kRun> dgrad = load_run<kRun, Dense>(a.dgrad, at);
    const Run<kRun> x = pending.values();
    unrolled<kRun>([&](int i) {
      dot = fmaf(dgrad[i], x[i], dot);
      dgrad[i] *= scale;
    });
    if (a.d_x) store_run<kRun, Dense>(a.d_x, at, dgrad);
  }
  return gpu::lane_sum(dot);
}

template <bool Dense>
__device__ float dot_with_bias(const RowParams& a, int64_t row, int expert) {
  float dot = 0;
#pragma unroll 1
  for (int64_t column = lane() * kRun; column < a.bias.columns; column += kWarpColumns) {
    const Run<kRun> d_y = load_run<kRun, Dense>(a.d_y, {0, row, column, a.bias.columns});
    const Run<kRun> bias = load_run<kRun, Dense>(a.bias, {0, expert, column, a.bias.columns});
    unrolled<kRun>([&](int i) { dot = fmaf(d_y[i], bias[i], dot); });
  }
  return gpu::lane_sum(dot);
}

template <bool Dense>
__device__ void clear_row(const RowParams& a, int64_t row) {
  for (int64_t column = lane() * kRun; column < a.d_x.columns; column += kWarpColumns) {
    store_run<kRun, Dense>(a.d_x, {0, row, column, a.d_x.columns}, {});
  }
  if (lane() != 0) return;
  put(a.d_prob, row, 0);
  put(a.d_row_scale, row, 0);
  put(a.d_bias_scale, row, 0);
}

// A warp takes a row. An absent matrix has no columns, so its loop is skipped.
template <bool Dense>
__global__ void __launch_bounds__(kThreads) differentiate_rows(const __grid_constant__ RowParams a) {
  const int64_t row = thread_index() / 32;
  if (row >= a.rows.rows) return;
  const float prob = factor(a.prob, row), row_scale = factor(a.row_scale, row);
  const int expert = find_expert(a.rows.experts, row, [&](int e) { return a.rows.end(e); });
  if (expert >= a.rows.experts) return clear_row<Dense>(a, row);
  const float alpha = factor(a.alpha, expert);
  const float p = scale_and_dot<Dense>(a, row, prob * row_scale * alpha), b = dot_with_bias<Dense>(a, row, expert);
  if (lane() != 0) return;
  put(a.d_prob, row, p * alpha * row_scale + b * factor(a.bias_scale, row));
  put(a.d_row_scale, row, p * prob * alpha);
  put(a.d_bias_scale, row, b * prob);
  if (a.alpha_terms != nullptr) a.alpha_terms[row] = p * prob * row_scale;
}

// A sum over each expert's rows takes two passes, so that an expert with most of the rows still fills the GPU. The
// first sums parts of up to `kPartRows` rows. Part i + e holds the rows of expert e that lie in the i-th group of
// `kPartRows`, so each expert's parts are adjacent, and the second pass sums them as it would rows.
constexpr int kPartRows = 32;

struct PartialSums {
  Matrix sums;
  /// [E]: where each expert's parts end.
  int64_t* ends;

  PartialSums(WorkspaceAllocator& allocator, int64_t rows, int64_t experts, int64_t columns)
      : sums(dense_matrix(nullptr, DType::float32, 1, rows / kPartRows + experts, columns)),
        ends(allocator.allocate<int64_t>(experts)) {
    sums.data = allocator.allocate<std::byte>(sums.rows * sums.row_stride);
  }
};

struct SumParams {
  ExpertRows rows;
  Matrix x;
  /// Optional factors of each row.
  Vector prob, scale;
  PartialSums parts;
};

// A warp takes `kWarpColumns` columns of a part.
template <bool Dense>
__global__ void __launch_bounds__(kThreads) sum_parts(const __grid_constant__ SumParams a) {
  const auto parts_end = [&](int e) { return a.rows.end(e) / kPartRows + e + 1; };
  if (const int64_t e = thread_index(); e < a.rows.experts) a.parts.ends[e] = parts_end(static_cast<int>(e));
  const int64_t warp = thread_index() / 32, warps_across = blocks_of(a.x.columns, kWarpColumns);
  const int64_t part = warp / warps_across, column = warp % warps_across * kWarpColumns + lane() * kRun;
  const int expert = find_expert(a.rows.experts, part, parts_end);
  if (expert >= a.rows.experts || part >= a.parts.sums.rows) return;
  const int64_t first = (part - expert) * kPartRows, begin = max(first, a.rows.begin(expert));
  const int64_t count = min(first + kPartRows, a.rows.end(expert)) - begin;
  // Lane i holds the factor of row i. So a lane past the last column stays, reads the first run, and stores nothing.
  static_assert(kPartRows == 32);
  const float lane_scale = lane() < count ? factor(a.prob, begin + lane()) * factor(a.scale, begin + lane()) : 0;
  const bool is_inside = column < a.x.columns;
  const auto start = [&](int64_t i) {
    return PendingRun<Dense>(a.x, {0, begin + min(i, count - 1), is_inside ? column : 0, a.x.columns});
  };
  Run<kRun> sums;
#pragma unroll 1
  for (int i = 0; i < count; i += 4) {
    const PendingRun<Dense> pending[] = {start(i), start(i + 1), start(i + 2), start(i + 3)};
    unrolled<4>([&](int j) {
      const float scale = __shfl_sync(gpu::kAllLanes, lane_scale, i + j);
      const Run<kRun> x = pending[j].values();
      if (i + j < count) unrolled<kRun>([&](int n) { sums[n] = fmaf(scale, x[n], sums[n]); });
    });
  }
  if (is_inside) store_run<kRun, Dense>(a.parts.sums, {0, part, column, a.x.columns}, sums);
}

// `result` is [E,columns], or [E] for one column.
void launch_sums(const SumParams& a, const TensorView& result, const Call& call) {
  if (a.x.columns == 0) return;
  const int64_t warps = a.parts.sums.rows * blocks_of(a.x.columns, kWarpColumns);
  gpu::launch(are_dense({a.x}) ? sum_parts<true> : sum_parts<false>, flat_grid(32 * warps), call, a);
  const TensorView ends(a.parts.ends, TensorSpec::contiguous(DType::int64, {a.rows.experts}, result.device));
  launch_expert_sums(a.parts.sums, ends, {}, {}, result, call);
}

// What the sums of one call need of the workspace.
struct Scratch {
  float* alpha_terms = nullptr;
  std::optional<PartialSums> alpha_parts, bias_parts;

  Scratch(WorkspaceAllocator& allocator, int64_t rows, const TensorSpec& d_alpha, const TensorSpec& d_bias) {
    if (d_alpha) {
      alpha_terms = allocator.allocate<float>(rows);
      alpha_parts.emplace(allocator, rows, d_alpha.shape[0], 1);
    }
    if (d_bias) bias_parts.emplace(allocator, rows, d_bias.shape[0], d_bias.shape[1]);
  }
};

void run_factors_backward(const Call& call) {
  const auto in = call.inputs<MatmulFactorsBackward>();
  const auto out = call.outputs<MatmulFactorsBackward>();
  const ExpertRows rows(in.offsets, (in.dgrad ? in.dgrad : in.d_y).shape[0]);
  WorkspaceAllocator allocator(call.workspace());
  const Scratch scratch(allocator, rows.rows, out.d_alpha, out.d_bias);

  const bool reads_bias = out.d_prob || out.d_bias_scale;
  if (in.dgrad || reads_bias) {
    const RowParams a{.rows = rows,
                      .dgrad = matrix_of({in.dgrad}),
                      .x = matrix_of({in.x}),
                      .d_x = matrix_of({out.d_x}),
                      .d_y = reads_bias ? matrix_of({in.d_y}) : Matrix{},
                      .bias = reads_bias ? matrix_of({in.bias}) : Matrix{},
                      .prob = Vector(in.prob),
                      .alpha = Vector(in.alpha),
                      .row_scale = Vector(in.row_scale),
                      .bias_scale = Vector(in.bias_scale),
                      .d_prob = Vector(out.d_prob),
                      .d_row_scale = Vector(out.d_row_scale),
                      .d_bias_scale = Vector(out.d_bias_scale),
                      .alpha_terms = scratch.alpha_terms};
    const bool dense = are_dense({a.dgrad, a.x, a.d_x, a.d_y, a.bias});
    gpu::launch(dense ? differentiate_rows<true> : differentiate_rows<false>, flat_grid(32 * rows.rows), call, a);
  }
  if (scratch.alpha_parts) {
    const TensorView terms(scratch.alpha_terms, TensorSpec::contiguous(DType::float32, {rows.rows, 1}));
    launch_sums({rows, matrix_of({terms}), {}, {}, *scratch.alpha_parts}, out.d_alpha, call);
  }
  if (scratch.bias_parts) {
    launch_sums({rows, matrix_of({in.d_y}), Vector(in.prob), Vector(in.bias_scale), *scratch.bias_parts}, out.d_bias,
                call);
  }
}

Decision configure_factors_backward(const Problem& problem) {
  const auto in = problem.inputs<MatmulFactorsBackward>();
  const auto out = problem.outputs<MatmulFactorsBackward>();
  WorkspaceAllocator measure;
  const Scratch measured(measure, (in.dgrad ? in.dgrad : in.d_y).shape[0], out.d_alpha, out.d_bias);
  return Launch{run_factors_backward, measure.bytes()};
}

}  // namespace

Kernel factors_backward_kernel() {
  return {.name = "matmul_factors_backward",
          .chain = {MatmulFactorsBackward::kName},
          .configure = configure_factors_backward};
}

}  // namespace verglas::moe
