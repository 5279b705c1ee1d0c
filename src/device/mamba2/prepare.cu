// Lists the spans and computes their gates, so that the kernels with MMAs know nothing of offsets, slots or dt.
#include "device/mamba2/head_block.cuh"
#include "device/mamba2/kernels.cuh"
#include "ops/slot_checkpoints.h"

namespace verglas::gpu::mamba2 {
namespace {

struct Result {
  Tensor<4> tensor;
  int heads, channels;
};

struct Params {
  Prepared prepared;
  Steps steps;
  Slots slots;
  /// The first is 0 without `checkpoints`. The second counts the states of `checkpoints_of`.
  int checkpoint_every, checkpoint_count;
  int result_count;
  Result results[5];
  SlotCheckpoints in_slots;
};

// All the blocks of a span index share this.
__device__ __noinline__ void clear_tokens(const Params& a, int batch, int begin, int end) {
  const HeadBlock block(a.prepared.sizes);
  for (int i = 0; i < a.result_count; ++i) {
    const auto& [tensor, heads, channels] = a.results[i];
    for (int at = block.first_head / HeadBlock::kHeads * blockDim.x + threadIdx.x; at < heads * channels;
         at += block.blocks_per_span * blockDim.x) {
      const int64_t column = tensor.offset(batch, 0, at / channels, at % channels);
      for (int token = begin; token < end; ++token) tensor.store(column + token * tensor.strides[1], 0);
    }
  }
}

__device__ void clear_unused_tokens(const Params& a, int index) {
  const Prepared& p = a.prepared;
  const auto offset = [&](int n) { return static_cast<int>(clamp(p.cu_seqlens.index_at(n), 0, p.sizes.tokens)); };
  const int begin = static_cast<int>(min(int64_t{index} * kSpan, int64_t{p.sizes.tokens}));
  const int end = min(begin + kSpan, p.sizes.tokens), first = offset(0), last = offset(p.sizes.sequences);
  if (begin < first) clear_tokens(a, 0, begin, min(end, first));
  if (last < end) clear_tokens(a, 0, max(begin, last), end);
}

__device__ int sequence_of(const Prepared& p, int index) {
  if (!p.cu_seqlens) return index / p.sizes.spans_per_row;
  // A search in which each lane of a warp tries one sequence.
  int n = 0;
  for (int step = 1 << (31 - __clz(p.sizes.sequences)) / 5 * 5; step > 0; step /= 32) {
    const int64_t tried = n + int64_t{HeadBlock::lane()} * step;
    const bool is_before = tried < p.sizes.sequences && p.sequence(static_cast<int>(tried)).first <= index;
    n += (31 - __clz(__ballot_sync(kAllLanes, is_before) | 1)) * step;
  }
  return n;
}

// A whole warp calls this.
__device__ int checkpoints_before(const Params& a, int n) {
  unsigned count = 0;
  for (int earlier = HeadBlock::lane(); earlier < n; earlier += 32) {
    const Sequence tokens = a.prepared.sequence(earlier);
    count += static_cast<int>(tokens.end - tokens.begin) / a.checkpoint_every;
  }
  return static_cast<int>(__reduce_add_sync(kAllLanes, count));
}

// Of span number `number` of its sequence. A whole warp calls this.
__device__ void find_checkpoints(const Params& a, Span& span, int number) {
  const int earlier = a.checkpoint_every > 0 ? checkpoints_before(a, span.sequence) : 0;
  for (int chunk = 1; chunk >= 0; --chunk) {
    const int done = number * kSpan + (chunk + 1) * kTile;
    int index = -1;
    if (a.in_slots && done == a.in_slots.offset(span.sequence))
      index = static_cast<int>(a.in_slots.slot(span.sequence));
    if (!a.in_slots && done % a.checkpoint_every == 0) index = earlier + done / a.checkpoint_every - 1;
    if (span.chunk_size(chunk) < kTile || index < 0 || index >= a.checkpoint_count) continue;
    span.checkpoint = index, span.checkpointed = static_cast<uint8_t>(span.checkpointed | 1 << chunk);
  }
}

__device__ Span find_span(const Params& a, int index) {
  const int n = sequence_of(a.prepared, index);
  const Prepared::Placed sequence = a.prepared.sequence(n);
  const auto length = static_cast<int>(sequence.end - sequence.begin);
  const int number = index - sequence.first;
  if (number < 0 || number >= sequence.spans) return {.sequence = -1};
  Span span{.sequence = n,
            .batch = static_cast<int>(sequence.batch),
            .begin = static_cast<int>(sequence.begin) + number * kSpan,
            .size = static_cast<int16_t>(min(length - number * kSpan, kSpan)),
            .first = sequence.first,
            .last = sequence.first + sequence.spans - 1,
            .slot = static_cast<int>(a.slots.slot(n))};
  if (span.slot < 0) {
    clear_tokens(a, span.batch, span.begin, span.begin + span.size);
    return {.sequence = -1};
  }
  if (a.checkpoint_count > 0 && threadIdx.x < 32) find_checkpoints(a, span, number);
  return span;
}

// Returns whether the span has any. The whole block calls this.
__device__ bool find_resets(const Params& a, const HeadBlock& block, const Span& span) {
  const int token = span.begin + threadIdx.x;
  const bool resets =
      threadIdx.x <= span.size && token < a.prepared.sizes.tokens && a.steps.starts_anew(span.batch, token);
  const uint32_t word = __ballot_sync(kAllLanes, resets);
  if (block.first_head == 0 && HeadBlock::lane() == 0 && threadIdx.x / 32 < Resets::kWords)
    a.prepared.resets[block.span].words[threadIdx.x / 32] = word;
  return __syncthreads_or(resets) != 0;
}

// Over each half of the warp.
__device__ float4 prefix_sums(float4 x) {
  x.y += x.x, x.z += x.y, x.w += x.z;
  const float before = sum_of_other_lanes<16>(x.w);
  return {before + x.x, before + x.y, before + x.z, before + x.w};
}

__device__ void store_gates(const Params& a, const HeadBlock& block, const Span& span) {
  __shared__ HeadBlock::Table logs, sizes;
  const Prepared& p = a.prepared;
  Step steps[HeadBlock::kTokensEach];
  block.load_steps(steps, a.steps, span, p.sizes.heads);
#pragma unroll
  for (int i = 0; i < HeadBlock::kTokensEach; ++i) {
    HeadBlock::element(logs, i) = steps[i].log2_decay;
    HeadBlock::element(sizes, i) = steps[i].size;
  }
  __syncthreads();
  unrolled<HeadBlock::kHeadsPerWarp>([&](int j) {
    if (block.warp_head(j) >= p.sizes.heads) return;
    Gates& gates = p.gates_of(block.span, block.warp_head(j))[HeadBlock::lane() / 16];
    const int quad = HeadBlock::lane() % 16;
    const float4 own = HeadBlock::quad(logs, j);
    reinterpret_cast<float4*>(gates.log2_decays)[quad] = span.has_resets ? own : prefix_sums(own);
    reinterpret_cast<float4*>(gates.steps)[quad] = HeadBlock::quad(sizes, j);
  });
}

__global__ void __launch_bounds__(HeadBlock::kThreads, 5) mamba2_prepare(const __grid_constant__ Params a) {
  const Prepared& p = a.prepared;
  HeadBlock block(p.sizes);
  await_previous_kernel();
  if (p.cu_seqlens) clear_unused_tokens(a, block.span);
#pragma unroll 1
  for (const int count = p.span_count(); block.span < count; block.span += gridDim.x / block.blocks_per_span) {
    Span span = find_span(a, block.span);
    if (span.sequence >= 0 && a.steps.seq_idx) span.has_resets = find_resets(a, block, span);
    if (block.first_head == 0 && threadIdx.x == 0) p.spans[block.span] = span;
    if (span.sequence >= 0) store_gates(a, block, span);
    __syncthreads();
  }
}

// A warp has one head of one sequence.
__global__ void mamba2_log_decays(const __grid_constant__ Prepared p, Tensor<2> log_decay) {
  const int n = blockIdx.x / p.sizes.heads, head = blockIdx.x % p.sizes.heads;
  await_previous_kernel();
  const Prepared::Placed sequence = p.sequence(n);
  float sum = 0;
  for (int chunk = threadIdx.x; chunk < 2 * sequence.spans; chunk += 32)
    sum += p.gates_of(sequence.first + chunk / 2, head)[chunk % 2].total();
  sum = lane_sum(sum);
  if (threadIdx.x == 0) log_decay.store(log_decay.offset(n, head), sum / kLog2E);
}

}  // namespace

void prepare(const Call& call, const Prepared& prepared, const Mamba2& op, const Inputs& in,
             std::initializer_list<TensorView> results) {
  Params a{.prepared = prepared,
           .steps = {op, in},
           .slots = Slots(serving_of(op, in)),
           .checkpoint_every = static_cast<int>(op.checkpoint_every_n_tokens.value_or(0)),
           .checkpoint_count = static_cast<int>(checkpoints_of(in).shape[0]),
           .in_slots = SlotCheckpoints(serving_of(op, in))};
  for (const TensorView& x : results) {
    if (x)
      a.results[a.result_count++] = {Tensor<4>(x), static_cast<int>(x.shape[2]),
                                     x.rank() > 3 ? static_cast<int>(x.shape[3]) : 1};
  }
  // Without sequences there may still be tokens to clear.
  const int spans = std::max(prepared.likely_spans(), in.cu_seqlens ? prepared.sizes.full_spans() : 0);
  launch(mamba2_prepare, HeadBlock::grid(prepared.sizes, spans), call, a);
}

void sum_log_decays(const Call& call, const Prepared& prepared, const TensorView& log_decay) {
  launch(mamba2_log_decays, {.blocks = dim3(log_decay.elements()), .threads = 32, .starts_early = true}, call, prepared,
         Tensor<2>(log_decay));
}

}  // namespace verglas::gpu::mamba2
