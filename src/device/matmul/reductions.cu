// The small kernels around the epilogue: amax and the norm, the padding of scales, dprob and dbias.
#include "device/flat_grid.cuh"
#include "device/indices.cuh"
#include "device/matmul/epilogue.cuh"
#include "device/matmul/schedule.cuh"

namespace verglas::matmul {
namespace {

using gpu::flat_grid, gpu::thread_index;

constexpr int kThreads = gpu::kFlatThreads, kWarps = kThreads / 32;

// `x` has elements of one or four bytes, and up to four axes.
__global__ void fill_with_zeros(gpu::Tensor<4> x, int64_t count, uint3 inner_sizes) {
  const int64_t i = thread_index();
  if (i >= count) return;
  const int64_t j = i / inner_sizes.z, k = j / inner_sizes.y;
  const int64_t at = x.offset(k / inner_sizes.x, k % inner_sizes.x, j % inner_sizes.y, i % inner_sizes.z);
  if (x.dtype == DType::float32) {
    x.as<float>()[at] = 0;
  } else {
    x.as<uint8_t>()[at] = 0;
  }
}

void launch_zeros(const TensorView& x, const Call& call) {
  const auto size = [&](int axis) { return static_cast<unsigned>(axis < x.rank() ? x.shape[axis] : 1); };
  gpu::launch(fill_with_zeros, flat_grid(x.elements()), call, gpu::Tensor<4>(x), x.elements(),
              uint3{size(1), size(2), size(3)});
}

// Each warp takes this many columns of one row.
constexpr int kAmaxColumns = 4096;

__global__ void __launch_bounds__(kThreads)
    find_amax(const __grid_constant__ Matrix x, ExpertRows rows, gpu::Tensor<1> amax, bool by_expert) {
  const int64_t warp = thread_index() / 32, vecs = blocks_of(x.columns, kAmaxColumns);
  const int64_t first = warp % vecs * kAmaxColumns;
  Span at{warp / vecs / x.rows, warp / vecs % x.rows, 0, min(first + kAmaxColumns, x.columns)};
  if (at.batch >= x.batch || at.row >= rows.live_rows()) return;
  uint32_t largest = 0;
  for (at.column = first + threadIdx.x % 32 * 16; at.column < at.end; at.column += 32 * 16) {
    const Run<16> run = load_run<16, false>(x, at);
    unrolled<16>([&](int i) { largest = max(largest, fabsf(run[i]) < kInfinity ? bits_of(fabsf(run[i])) : 0); });
  }
  largest = __reduce_max_sync(gpu::kAllLanes, largest);
  if (threadIdx.x % 32 != 0) return;
  int expert = 0;
  for (int step = kMaxExperts / 2; by_expert && step > 0; step /= 2) {
    if (expert + step < rows.experts && rows.begin(expert + step) <= at.row) expert += step;
  }
  // Magnitudes order as their bits do, and a maximum does not depend on the order of its updates.
  uint32_t* target = amax.as<uint32_t>() + amax.offset(at.batch + expert);
  if (largest > __ldcg(target)) atomicMax(target, largest);
}

__global__ void turn_amax_to_norm(const __grid_constant__ Matrix x) {
  const int64_t b = thread_index();
  if (b < x.batch) x.norms[b * x.norm_stride] = norm_for(x.encoding, x.norm(b));
}

__global__ void sum_dprob(const float* parts, int64_t rows, int64_t count, gpu::Tensor<1> dprob) {
  const int64_t row = thread_index();
  if (row >= rows) return;
  float sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += parts[row * count + i];
  dprob.store(dprob.offset(row), sum);
}

// A block sums 64 columns over one expert's rows.
__global__ void __launch_bounds__(kThreads)
    sum_by_expert(const __grid_constant__ Matrix x, ExpertRows rows, gpu::Indices<1> tokens, gpu::Tensor<1> prob,
                  gpu::Tensor<2> result) {
  __shared__ float warp_sums[kWarps][64];
  const int expert = blockIdx.y;
  const int64_t first = int64_t{blockIdx.x} * 64, end = rows.end(expert);
  Run<8> sums;
  for (int64_t m = rows.begin(expert) + threadIdx.x / 8; m < end; m += kThreads / 8) {
    const int64_t row = tokens ? tokens.at(m) : m;
    if (row < 0) continue;
    const float factor = prob ? prob.at(m) : 1;
    const Run<8> run = load_run<8, false>(x, {0, row, first + threadIdx.x % 8 * 8, x.columns});
    unrolled<8>([&](int i) { sums[i] += factor * run[i]; });
  }
  unrolled<8>([&](int i) {
    for (int distance = 8; distance < 32; distance *= 2) sums[i] += __shfl_xor_sync(gpu::kAllLanes, sums[i], distance);
    if (threadIdx.x % 32 < 8) warp_sums[threadIdx.x / 32][threadIdx.x % 8 * 8 + i] = sums[i];
  });
  __syncthreads();
  if (threadIdx.x >= 64 || first + threadIdx.x >= x.columns) return;
  float sum = 0;
  for (const auto& warp : warp_sums) sum += warp[threadIdx.x];
  result.store(result.offset(expert, first + threadIdx.x), sum);
}

}  // namespace

void launch_amax(const Matrix& x, const TensorView& offsets, const TensorView& amax, const Call& call) {
  launch_zeros(amax, call);
  gpu::launch(find_amax, flat_grid(32 * x.batch * x.rows * blocks_of(x.columns, kAmaxColumns)), call, x,
              ExpertRows(offsets, x.rows), gpu::Tensor<1>(amax), amax.shape[0] > x.batch);
}

void launch_expert_sums(const Matrix& x, const TensorView& offsets, const TensorView& tokens, const TensorView& prob,
                        const TensorView& sums, const Call& call) {
  gpu::launch(sum_by_expert, {dim3(blocks_of(x.columns, 64), sums.shape[0]), kThreads}, call, x,
              ExpertRows(offsets, tokens ? tokens.shape[0] : x.rows), gpu::Indices<1>(tokens, x.rows),
              gpu::Tensor<1>(prob), gpu::Tensor<2>(sums));
}

float* take_dprob_parts(WorkspaceAllocator& allocator, const Work& work) {
  return work.dprob ? allocator.allocate<float>(work.epilogue.rows * blocks_of(work.epilogue.width, kDprobColumns))
                    : nullptr;
}

void launch_before_epilogue(const Work& work, const Call& call) {
  const Matrix& q = work.epilogue.quantized;
  if (work.found_norm) {
    const Matrix& x = work.epilogue.source;
    launch_amax(work.axis == Axis::tokens ? transposed(x) : x, work.offsets, work.found_norm, call);
    gpu::launch(turn_amax_to_norm, flat_grid(q.batch), call, q);
  }
  if (work.pads_scales()) launch_zeros(work.scales, call);
}

void launch_after_epilogue(const Work& work, const float* dprob_parts, const Call& call) {
  const EpilogueOps& s = work.epilogue;
  if (work.dprob) {
    gpu::launch(sum_dprob, flat_grid(s.rows), call, dprob_parts, s.rows, blocks_of(s.width, kDprobColumns),
                gpu::Tensor<1>(work.dprob));
  }
  if (work.dbias) launch_expert_sums(s.dc, work.offsets, {}, {}, work.dbias, call);
}

}  // namespace verglas::matmul
