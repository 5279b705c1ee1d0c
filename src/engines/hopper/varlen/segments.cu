#include "device/launch.cuh"
#include "engines/hopper/varlen/segments.cuh"

namespace verglas::hopper {
namespace {

// The most sequences that are sorted by length, with a thread for each. More than this fill the GPU in any order.
constexpr int kMostListed = 1024;
// In chunks. A shorter split costs more to start than it saves.
constexpr int kShortestSplit = 8;

// The length of a split in chunks, from the chunks of all sequences, those of the longest, and the segments that run at
// once.
__host__ __device__ int split_length(int64_t total, int longest, int lanes, float least_gain) {
  const int64_t share = lanes > 0 ? std::max<int64_t>(gpu::ceil_div(total, lanes), kShortestSplit) : longest;
  return longest > least_gain * share ? static_cast<int>(share) : std::max(longest, 1);
}

__device__ void zero_unused_tokens(const PerTokenOutputs& outputs, int tokens) {
  const gpu::Sequence all = outputs.cu_seqlens.all(outputs.sequences, tokens);
  const int64_t first = all.begin, used = all.end - all.begin;
  for (int64_t unused = blockIdx.x; unused < tokens - used; unused += gridDim.x) {
    const int64_t token = unused < first ? unused : unused + used;
    for (int i = 0; i < outputs.count; ++i) {
      const gpu::Tensor<4>& x = outputs.tensors[i];
      for (int at = threadIdx.x; at < outputs.heads[i] * outputs.channels[i]; at += blockDim.x) {
        x.store(x.offset(0, token, at / outputs.channels[i], at % outputs.channels[i]), 0);
      }
    }
  }
}

__device__ void list_segments(const Segments& segments, const Schedule& schedule) {
  __shared__ int2 split_into[kMostListed];  // splits, and chunks in the longest
  // Over the sequences: all their chunks, the most that one has, and how many come before the last unused entries.
  __shared__ int total, longest, used;
  const int n = threadIdx.x;
  const Segment whole = n < schedule.sequences ? segments.whole_sequence(n) : Segment{.sequence = -1};
  if (n == 0) total = 0, longest = used = 0;
  for (int i = n; i < schedule.split_points; i += blockDim.x) {
    segments.list[schedule.sequences + i].sequence = segments.before_split_points[i].sequence =
        segments.after_split_points[i].sequence = -1;
  }
  __syncthreads();
  const unsigned chunks = whole.sequence >= 0 ? whole.chunks() : 0, count = whole.sequence + 1;
  const auto sum = static_cast<int>(__reduce_add_sync(gpu::kAllLanes, chunks));
  const auto most = static_cast<int>(__reduce_max_sync(gpu::kAllLanes, chunks));
  const auto last = static_cast<int>(__reduce_max_sync(gpu::kAllLanes, count));
  if (lane_index() == 0) atomicAdd(&total, sum), atomicMax(&longest, most), atomicMax(&used, last);
  __syncthreads();

  const int splits =
      max(gpu::ceil_div(whole.chunks(), split_length(total, longest, schedule.split_points, schedule.least_gain)), 1);
  const int length = gpu::ceil_div(whole.chunks(), splits);
  split_into[n] = {splits, length};
  __syncthreads();
  if (n >= schedule.sequences) return;

  int position = max(n - used, 0), split_point = 0;
#pragma unroll 8
  for (int m = 0; m < used; ++m) {
    const int2 other = split_into[m];
    if (other.y > length || (other.y == length && m < n)) position += other.x;
    if (m < n) split_point += other.x - 1;
  }
  for (int split = 0; split < splits; ++split) {
    Segment segment = whole;
    segment.begin = whole.begin + split * length * kChunk;
    if (split > 0) segment.start_point = split_point + split - 1;
    if (split + 1 < splits) {
      segment.end = segment.begin + length * kChunk;
      segment.end_point = split_point + split;
      segments.before_split_points[split_point + split] = segment;
    }
    if (split > 0) segments.after_split_points[segment.start_point] = segment;
    segments.list[position + split] = segment;
  }
}

__device__ void list_chunks(const Segments& segments, const Schedule& schedule) {
  const auto first_index = [&](int n) { return segments.index_of(n, segments.whole_sequence(n).chunk(0)); };
  for (int chunk_index = blockIdx.x * blockDim.x + threadIdx.x; chunk_index < schedule.chunk_count;
       chunk_index += gridDim.x * blockDim.x) {
    int n = 0;
    for (int step = 1 << (31 - __clz(schedule.sequences)); step > 0; step /= 2) {
      if (n + step < schedule.sequences && first_index(n + step) <= chunk_index) n += step;
    }
    const Segment sequence = segments.whole_sequence(n);
    const int index = chunk_index - first_index(n);
    segments.chunks[chunk_index] = 0 <= index && index < sequence.chunks() ? sequence.chunk(index) : Chunk{};
  }
}

__global__ void __launch_bounds__(kMostListed)
    schedule_segments(Segments segments, Schedule schedule, const __grid_constant__ PerTokenOutputs outputs) {
  gpu::await_previous_kernel();
  if (blockIdx.x == 0 && schedule.listed) list_segments(segments, schedule);
  if (segments.chunks != nullptr) list_chunks(segments, schedule);
  if (outputs.cu_seqlens) zero_unused_tokens(outputs, segments.tokens);
}

}  // namespace

PerTokenOutputs::PerTokenOutputs(const TensorView& offsets, std::initializer_list<TensorView> outputs)
    : cu_seqlens(offsets), sequences(offsets ? static_cast<int>(offsets.shape[0]) - 1 : 0) {
  for (const TensorView& x : outputs) {
    if (!x) continue;
    heads[count] = static_cast<int>(x.shape[2]);
    channels[count] = x.rank() > 3 ? static_cast<int>(x.shape[3]) : 1;
    tensors[count++] = gpu::Tensor<4>(x);
  }
}

Schedule::Schedule(const SequenceCounts& sizes, bool packed, int blocks_per_segment, int processors, bool may_split,
                   float least_gain)
    : sequences(static_cast<int>(sizes.sequences)),
      tokens(static_cast<int>(sizes.tokens)),
      chunk_count(gpu::chunk_count(packed, tokens, sequences, kChunk)),
      packed(packed),
      least_gain(least_gain) {
  // At worst, one packed sequence has every token.
  const int longest = gpu::ceil_div(tokens, kChunk);
  const int lanes = std::min(processors / blocks_per_segment, kMostSplitPoints);
  const auto most_split_points =
      static_cast<int>(std::min<int64_t>(lanes, gpu::ceil_div(sizes.batch * longest, kShortestSplit)));
  const bool listable = sequences >= 1 && sequences <= kMostListed;
  split_points = may_split && listable && split_length(sizes.batch * longest, longest, lanes, least_gain) < longest
                     ? most_split_points
                     : 0;
  listed = split_points > 0 || (packed && listable && sequences > std::max(lanes, 1));
}

Segments Schedule::allocate(WorkspaceAllocator& workspace, const TensorView& cu_seqlens, bool by_chunk) const {
  return {.cu_seqlens = gpu::Offsets(cu_seqlens),
          .tokens = tokens,
          .list = listed ? workspace.allocate<Segment>(segments()) : nullptr,
          .before_split_points = workspace.allocate<Segment>(split_points),
          .after_split_points = workspace.allocate<Segment>(split_points),
          .chunks = packed && by_chunk ? workspace.allocate<Chunk>(chunk_count) : nullptr};
}

void Schedule::launch(const Segments& segments, const PerTokenOutputs& outputs, const Call& call) const {
  if (!listed && !segments.cu_seqlens) return;
  const int blocks = segments.cu_seqlens ? std::clamp(tokens / 32, 1, 256) : 1;
  const int threads = std::max(listed ? gpu::ceil_div(sequences, 32) * 32 : 0, 256);
  gpu::launch(schedule_segments, {.blocks = dim3(blocks), .threads = threads, .starts_early = true}, call, segments,
              *this, outputs);
}

}  // namespace verglas::hopper
