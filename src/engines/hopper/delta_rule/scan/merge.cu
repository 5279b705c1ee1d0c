// The merge kernel: applies S <- M S + N to each split of a sequence in order, on the tensor cores.
#include <cuda/std/bit>

#include "device/launch.cuh"
#include "device/prefetch.cuh"
#include "engines/hopper/delta_rule/head.cuh"
#include "engines/hopper/delta_rule/scan/merge.cuh"

namespace verglas::hopper::delta_rule {
namespace {

// A block carries this many columns of one head's state, and a warp computes 16 rows of them.
constexpr int kColumns = 16;
constexpr int kMmas = kColumns / 8, kThreads = 2 * kHead;
static_assert(kMostSplitPoints <= kThreads);

// A lane's share of a summary: for each of its two rows, four keys of each block of M, and four columns of N.
using Queue = gpu::Prefetcher<gpu::Vector<float>, 3>;
constexpr int kRowVectors = kHeadFragments + 1;

// Part 0 or 1 of x as a sum of two TF32 numbers. One alone would lose a slow decay at every split point.
__device__ uint32_t tf32_part(float x, int part) {
  const uint32_t high = __float_as_uint(x) & 0xFFFFE000;
  return part == 0 ? high : __float_as_uint(x - __uint_as_float(high));
}

// d += A B over two of the lane's keys. A and B may order the keys in any way, so long as they agree.
__device__ void multiply_add(float (&d)[4], float2 upper, float2 lower, float2 b) {
#pragma unroll
  for (int term = 0; term < 3; ++term) {
    const int left = term % 2, right = term / 2;
    gpu::mma_tf32(
        d, {tf32_part(upper.x, left), tf32_part(lower.x, left), tf32_part(upper.y, left), tf32_part(lower.y, left)},
        tf32_part(b.x, right), tf32_part(b.y, right));
  }
}

// Accumulator i of MMA t is at this row and column of the block's part of the state. A lane's columns are adjacent.
__device__ int row_at(int i) {
  return static_cast<int>(threadIdx.x / 32) * kFragmentSize + lane_index() / 4 + i / 2 * 8;
}
__device__ int column_at(int t, int i) { return lane_index() % 4 * 4 + 2 * t + i % 2; }

// Padded so that a quarter of a warp reads 16 bytes each from different banks.
using TransposedState = float[kColumns][kHead + 16];

__device__ void request(Queue& queue, const Summaries& summaries, int split_point, int head, int first_column,
                        bool with_transition) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float* row = summaries.at(split_point, head) + row_at(2 * half) * summaries.width() + column_at(0, 0);
#pragma unroll
    for (int k = 0; k < kHeadFragments; ++k) {
      if (with_transition) queue.request(half * kRowVectors + k, row + summaries.values + k * kFragmentSize);
    }
    queue.request(half * kRowVectors + kHeadFragments, row + first_column);
  }
}

// state = M S + N, or N without the transition
__device__ void apply(float (&state)[kMmas][4], const Queue& queue, const TransposedState& transposed,
                      bool with_transition) {
  const auto read = [&](int half, int k) { return cuda::std::bit_cast<float4>(queue.read(half * kRowVectors + k)); };
  const float4 upper = read(0, kHeadFragments), lower = read(1, kHeadFragments);
  // Two accumulators for each MMA halve the chain of dependent instructions.
  float acc[kMmas][2][4] = {{{upper.x, upper.y, lower.x, lower.y}}, {{upper.z, upper.w, lower.z, lower.w}}};
#pragma unroll
  for (int k = 0; k < kHeadFragments; ++k) {
    if (!with_transition) break;
    const float4 m[2] = {read(0, k), read(1, k)};
#pragma unroll
    for (int t = 0; t < kMmas; ++t) {
      const int column = lane_index() / 8 * 4 + 2 * t + lane_index() / 4 % 2;
      const float4 s = reinterpret_cast<const float4*>(transposed[column])[4 * k + lane_index() % 4];
      multiply_add(acc[t][0], {m[0].x, m[0].y}, {m[1].x, m[1].y}, {s.x, s.y});
      multiply_add(acc[t][1], {m[0].z, m[0].w}, {m[1].z, m[1].w}, {s.z, s.w});
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kMmas; ++i) state[i / 4][i % 4] = acc[i / 4][0][i % 4] + acc[i / 4][1][i % 4];
}

__global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ Splits splits) {
  __shared__ __align__(16) TransposedState transposed;
  // By turn, which is the order in which the scan passes the split points.
  __shared__ bool needs_transition[kMostSplitPoints];
  const Summaries& summaries = splits.summaries;
  const int head = blockIdx.y, first_column = blockIdx.x * kColumns;
  gpu::await_previous_kernel();

  // The split points that are in use come first.
  const int used = __syncthreads_count(threadIdx.x < splits.split_points &&
                                       splits.segments.at_split_points(splits.reverse)[threadIdx.x].sequence >= 0);
  const auto split_point_at = [&](int turn) { return splits.reverse ? used - 1 - turn : turn; };
  needs_transition[threadIdx.x] =
      threadIdx.x < used && summaries.look_back(split_point_at(threadIdx.x), head).needs_transition;
  if (__syncthreads_or(needs_transition[threadIdx.x]) == 0) return;

  Queue queue(kThreads, 2 * kRowVectors);
  float state[kMmas][4] = {};
  for (int turn = -Queue::kAhead; turn < used; ++turn) {
    if (const int later = turn + Queue::kAhead; later < used)
      request(queue, summaries, split_point_at(later), head, first_column, needs_transition[later]);
    queue.commit();
    if (turn < 0) continue;
#pragma unroll
    for (int i = 0; i < 4 * kMmas; ++i) transposed[column_at(i / 4, i % 4)][row_at(i % 4)] = state[i / 4][i % 4];
    queue.advance();
    __syncthreads();
    apply(state, queue, transposed, needs_transition[turn]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      float* at =
          summaries.at(split_point_at(turn), head) + row_at(i) * summaries.width() + first_column + column_at(0, 0);
      *reinterpret_cast<float4*>(at) = {state[0][i], state[0][i + 1], state[1][i], state[1][i + 1]};
    }
  }
}

}  // namespace

void launch_merge(const Splits& splits, const Call& call) {
  const gpu::Grid grid{.blocks = dim3(splits.summaries.values / kColumns, splits.summaries.heads),
                       .threads = kThreads,
                       .shared_bytes = Queue::shared_bytes(kThreads, 2 * kRowVectors),
                       .starts_early = true};
  gpu::launch(merge, grid, call, splits);
}

}  // namespace verglas::hopper::delta_rule
