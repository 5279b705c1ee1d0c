// The fold S <- M S + N along the cuts, on the tensor cores in TF32.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/scan/cuts.cuh"

namespace verglas::hopper::delta_rule {
namespace {

// A block carries this many columns of one head's state, and a warp computes 16 rows of them.
constexpr int kColumns = 32;
constexpr int kTiles = kColumns / 8;

__device__ uint32_t to_tf32(float x) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

// d += A B over two of the lane's keys. A and B may order the keys in any way, so long as they agree.
__device__ void multiply_add(float (&d)[4], float2 upper, float2 lower, uint2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(to_tf32(upper.x)), "r"(to_tf32(lower.x)), "r"(to_tf32(upper.y)), "r"(to_tf32(lower.y)), "r"(b.x), "r"(b.y));
}

// Sum i of tile t is at this row and column of the block's part of the state.
__device__ int row_at(int i) { return static_cast<int>(threadIdx.x / 32) * kBlock + lane_index() / 4 + i / 2 * 8; }
__device__ int column_at(int t, int i) { return 8 * t + lane_index() % 4 * 2 + i % 2; }

// A lane's share of one summary.
template <int Keys>
struct Step {
  float4 m[Keys / kBlock][2];
  alignas(8) float n[kTiles][4];

  __device__ void load(const Summaries& summaries, int cut, int head, int first_column) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float* row = summaries.at(cut, head) + row_at(i) * summaries.width();
#pragma unroll
      for (int k = 0; k < Keys / kBlock; ++k)
        m[k][i / 2] = reinterpret_cast<const float4*>(row + summaries.values)[4 * k + lane_index() % 4];
#pragma unroll
      for (int t = 0; t < kTiles; ++t)
        reinterpret_cast<float2&>(n[t][i]) = *reinterpret_cast<const float2*>(row + first_column + column_at(t, i));
    }
  }

  // n += M S
  __device__ void apply(const uint32_t (&transposed_state)[kColumns][Keys + 16]) {
#pragma unroll
    for (int k = 0; k < Keys / kBlock; ++k) {
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        const uint4 s =
            reinterpret_cast<const uint4*>(transposed_state[8 * t + lane_index() / 4])[4 * k + lane_index() % 4];
        multiply_add(n[t], {m[k][0].x, m[k][0].y}, {m[k][1].x, m[k][1].y}, {s.x, s.y});
        multiply_add(n[t], {m[k][0].z, m[k][0].w}, {m[k][1].z, m[k][1].w}, {s.z, s.w});
      }
    }
  }
};

template <int Keys>
__global__ void __launch_bounds__(2 * Keys)
    fold(const Segment* at_cuts, int cuts, bool reverse, Summaries summaries, StateTensor first) {
  // Padded so that a quarter of a warp reads 16 bytes each from different banks.
  __shared__ __align__(16) uint32_t transposed_state[kColumns][Keys + 16];
  const int head = blockIdx.y;
  const int first_column = blockIdx.x * kColumns;

  // The cuts that are in use come first.
  int used = 0;
  for (int i = 0; i < cuts; i += blockDim.x)
    used += __syncthreads_count(i + threadIdx.x < cuts && at_cuts[i + threadIdx.x].sequence >= 0);
  if (used == 0) return;
  const int direction = reverse ? -1 : 1;
  int cut = reverse ? used - 1 : 0;

  float state[kTiles][4];
  Segment segment = at_cuts[cut];
  Step<Keys> next;
  next.load(summaries, cut, head, first_column);
  for (; used > 0; --used, cut += direction) {
    if (segment.entry(reverse) < 0) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        const int key = row_at(i % 4), value = first_column + column_at(i / 4, i % 4);
        state[i / 4][i % 4] =
            key < first.keys && value < first.values ? first.tensor.at(segment.sequence, head, key, value) : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i)
      transposed_state[column_at(i / 4, i % 4)][row_at(i % 4)] = to_tf32(state[i / 4][i % 4]);
    Step<Keys> step = next;
    if (used > 1) {
      segment = at_cuts[cut + direction];
      next.load(summaries, cut + direction, head, first_column);
    }
    __syncthreads();
    step.apply(transposed_state);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      state[i / 4][i % 4] = step.n[i / 4][i % 4];
      summaries.at(cut, head)[row_at(i % 4) * summaries.width() + first_column + column_at(i / 4, i % 4)] =
          state[i / 4][i % 4];
    }
  }
}

}  // namespace

void launch_fold(const Segments& segments, int cuts, bool reverse, const Summaries& summaries, const StateTensor& first,
                 const Call& call) {
  const gpu::Grid grid{.blocks = dim3(summaries.values / kColumns, summaries.heads), .threads = 2 * summaries.keys};
  gpu::launch(summaries.keys == kChunk ? fold<kChunk> : fold<2 * kChunk>, grid, call, segments.at_cuts(reverse), cuts,
              reverse, summaries, first);
}

}  // namespace verglas::hopper::delta_rule
