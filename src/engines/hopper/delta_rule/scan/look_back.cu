#include "device/launch.cuh"
#include "engines/hopper/delta_rule/inverse.cuh"
#include "engines/hopper/delta_rule/scan/look_back.cuh"
#include "engines/hopper/delta_rule/vector/prepared_chunk.cuh"

namespace verglas::hopper::delta_rule {
namespace {

constexpr float kForgotten = -32;
constexpr int kThreads = 512, kWarps = kThreads / 32;

// log2 of the largest element of a sequence's first state, if that is above 1. A large state must decay further. A NaN
// gives infinity. The whole block calls this.
__device__ float log2_excess(const StateMatrix& state) {
  __shared__ uint32_t largest;
  if (state.dtype == DType::none) return 0;
  if (threadIdx.x == 0) largest = __float_as_uint(1);
  __syncthreads();
  const bool by_key = state.key_stride < state.value_stride;
  const int inner = by_key ? state.keys : state.values, outer = by_key ? state.values : state.keys;
  uint32_t own = 0;
  const int warp = warp_index();
  for (int j = lane_index(); j < inner; j += 32) {
#pragma unroll 8
    for (int i = warp; i < outer; i += kWarps)
      own = max(own, __float_as_uint(fabsf(by_key ? state.at(j, i) : state.at(i, j))));
  }
  own = __reduce_max_sync(gpu::kAllLanes, own);
  if (lane_index() == 0) atomicMax(&largest, own);
  __syncthreads();
  return gpu::fast_log2(fminf(__uint_as_float(largest), INFINITY));
}

// Each gives one warp log2 of how much a chunk can lengthen a state.
struct ScalarGrowth {
  static constexpr bool kIsEstimate = false;
  KeyInputs in;

  __device__ float operator()(Chunk chunk, int /*chunk_index*/, int head) const {
    const auto pair_of = [&](const gpu::Tensor<3>& x) {
      const auto at = [&](int token) { return x.at(chunk.batch, chunk.begin + min(token, chunk.size - 1), head); };
      return float2{at(2 * lane_index()), at(2 * lane_index() + 1)};
    };
    const float2 g = pair_of(in.g), beta = betas(pair_of(in.beta), chunk.size, in.activations);
    const float2 squares = in.normalise ? float2{1, 1} : squared_norms(chunk, head / in.group);
    const float total = __shfl_sync(gpu::kAllLanes, summed_log_decays(g, chunk.size, in.activations, head).y, 31);
    return all_contract({beta.x * squares.x, beta.y * squares.y}) ? total : INFINITY;
  }

  __device__ float2 squared_norms(Chunk chunk, int k_head) const {
    float2 own{};
#pragma unroll 8
    for (int token = 0; token < kChunk; ++token) {
      float sum = 0;
#pragma unroll
      for (int first = 0; first < kHead; first += 32) {
        const int key = first + lane_index();
        const float x =
            token < chunk.size && key < in.keys ? in.raw_k.at(chunk.batch, chunk.begin + token, k_head, key) : 0;
        sum += x * x;
      }
      sum = gpu::lane_sum(sum);
      if (token / 2 == lane_index()) (token % 2 == 0 ? own.x : own.y) = sum;
    }
    return own;
  }
};

struct VectorGrowth {
  static constexpr bool kIsEstimate = true;
  const PreparedVectorChunk* prepared_chunks;

  __device__ float operator()(Chunk /*chunk*/, int chunk_index, int head) const {
    const PreparedVectorChunk& chunk = prepared_chunks[int64_t{chunk_index} * gridDim.x + head];
    const int part = lane_index() % kFragments;
    return gpu::lane_max<kFragments>(chunk.contracts[part] ? chunk.slowest_decays[part] : INFINITY);
  }
};

// `back` counts chunks from the one that the scan takes last. Each warp bounds one of them at a time.
template <class Growth>
__global__ void __launch_bounds__(kThreads)
    look_back(const __grid_constant__ Growth growth, const __grid_constant__ Splits splits,
              const __grid_constant__ Ends ends) {
  __shared__ float bounds[kWarps];
  gpu::await_previous_kernel();
  const int split_point = blockIdx.y, head = blockIdx.x, warp = warp_index();
  const Segment segment = splits.segments.at_split_points(splits.reverse)[split_point];
  if (segment.sequence < 0) return;
  const float cutoff = kForgotten - log2_excess(ends.first_of(segment.sequence, head));
  const int chunks = segment.chunks();
  LookBack result{.skipped_chunks = 0, .needs_transition = segment.entry(splits.reverse) >= 0};
  float total = 0;
  for (int back = 0; back < chunks && total < INFINITY; ++back) {
    if (back % kWarps == 0) {
      const int own = min(back + warp, chunks - 1);
      const Chunk chunk = segment.chunk(splits.reverse ? own : chunks - 1 - own);
      const float bound = growth(chunk, splits.segments.index_of(segment.sequence, chunk), head);
      __syncthreads();
      if (lane_index() == 0) bounds[warp] = bound;
      __syncthreads();
    }
    total += bounds[back % kWarps];
    // An estimate leaves a margin for the check, and saves nothing unless it skips a chunk.
    if (Growth::kIsEstimate ? total < cutoff - 1 && back + 1 < chunks : total < cutoff) {
      result = {.skipped_chunks = chunks - 1 - back, .needs_transition = Growth::kIsEstimate, .log2_limit = cutoff};
      break;
    }
  }
  if (threadIdx.x == 0) splits.summaries.look_back(split_point, head) = result;
}

__global__ void __launch_bounds__(kThreads) check_look_back(const __grid_constant__ Splits splits, int keys) {
  gpu::await_previous_kernel();
  const Summaries& summaries = splits.summaries;
  const int split_point = blockIdx.y, head = blockIdx.x;
  const Segment segment = splits.segments.at_split_points(splits.reverse)[split_point];
  if (segment.sequence < 0) return;
  LookBack& result = summaries.look_back(split_point, head);
  if (result.skipped_chunks == 0) {
    if (threadIdx.x == 0) result.is_done = true;
    return;
  }
  const float limit = exp2f(result.log2_limit);
  const float* transition = summaries.at(split_point, head) + summaries.values + 4 * lane_index();
  bool is_small = true;
#pragma unroll
  for (int first = 0; first < kHead; first += kWarps) {
    const int key = first + warp_index();
    const float4 m = *reinterpret_cast<const float4*>(transition + key * summaries.width());
    is_small &= key >= keys || fmaxf(fabsf(m.x) + fabsf(m.y), fabsf(m.z) + fabsf(m.w)) <= limit;
  }
  const bool passes = __syncthreads_and(is_small) != 0;
  if (threadIdx.x != 0) return;
  result = {.skipped_chunks = 0, .needs_transition = !passes && segment.entry(splits.reverse) >= 0, .is_done = passes};
}

template <class Growth>
void launch(const Growth& growth, const Splits& splits, const Ends& ends, const Call& call) {
  gpu::launch(look_back<Growth>,
              {.blocks = dim3(splits.summaries.heads, splits.split_points), .threads = kThreads, .starts_early = true},
              call, growth, splits, ends);
}

}  // namespace

void launch_scalar_look_back(const KeyInputs& in, const Splits& splits, const Ends& ends, const Call& call) {
  launch(ScalarGrowth{in}, splits, ends, call);
}

void launch_vector_look_back(const void* prepared_chunks, const Splits& splits, const Ends& ends, const Call& call) {
  launch(VectorGrowth{static_cast<const PreparedVectorChunk*>(prepared_chunks)}, splits, ends, call);
}

void launch_look_back_check(const Splits& splits, int keys, const Call& call) {
  gpu::launch(check_look_back,
              {.blocks = dim3(splits.summaries.heads, splits.split_points), .threads = kThreads, .starts_early = true},
              call, splits, keys);
}

}  // namespace verglas::hopper::delta_rule
