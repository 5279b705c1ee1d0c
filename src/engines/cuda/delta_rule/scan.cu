// Chooses the shape of the scans, and carries states across the split points of a sequence.
#include <cuda/std/utility>

#include "engines/cuda/delta_rule/scan_kernel.cuh"
#include "host/workspace_tensor.h"

namespace verglas::cuda_engine::delta_rule {
namespace {

// With splitting each step is scanned three times, in two launches. So it pays only with this many splits of this many
// chunks.
constexpr int64_t kFewestSplits = 4, kShortestSplit = 16;
constexpr int kMergeColumns = 4, kMergeThreads = DeltaRule::kMaxHeadSize;

Splits choose_splits(const DeviceInfo& device, const delta::Sizes& sizes, int64_t steps, bool packed, bool may_split) {
  // Two blocks share a multiprocessor.
  const int64_t summary_blocks =
      sizes.v_heads * 2 * gpu::ceil_div(std::max(sizes.value_size, sizes.key_size), 16 * kScanWarps);
  const int64_t chunks = sizes.batch * gpu::ceil_div(steps, kChunk);
  const int64_t wanted =
      std::min(2 * device.processors / std::max<int64_t>(summary_blocks, 1), chunks / kShortestSplit);
  Splits splits;
  splits.count = sizes.sequences;
  if (!may_split || sizes.sequences == 0 || wanted < kFewestSplits * sizes.sequences) return splits;
  const int64_t length = gpu::ceil_div(chunks, wanted) * kChunk;
  return {ChunkNumbering(sizes, steps, packed, length), length};
}

// A block carries a few columns of one head's state along a sequence's splits, and a thread has one key.
__global__ void __launch_bounds__(kMergeThreads)
    merge(const __grid_constant__ Params params, const __grid_constant__ Scan scan, Splits splits, float* states,
          const float* __restrict__ transitions) {
  __shared__ float4 entering[kMergeThreads];
  const auto keys = static_cast<int>(params.sizes.key_size), values = static_cast<int>(params.sizes.value_size);
  const int key = min(static_cast<int>(threadIdx.x), keys - 1), head = blockIdx.y, column = blockIdx.x * kMergeColumns;
  const int64_t sequence = blockIdx.z;
  const Span span = params.span(sequence);
  const int64_t count = max(gpu::ceil_div(span.end - span.begin, splits.length), int64_t{1});
  const int64_t slot = scan.ends.slots.resumes(sequence) ? scan.ends.slots.slot(sequence) : -1;

  Quad state{};
  unrolled<kMergeColumns>([&](int c) {
    const States& from = scan.ends.initial;
    const int line = from.v_first ? column + c : key, channel = from.v_first ? key : column + c;
    const char* row = slot >= 0 && column + c < values ? from.rows.row(slot, head, line) : nullptr;
    const Quad quad = from.rows.convert(from.rows.fetch(row, channel / 4 * 4));
    unrolled<4>([&](int i) { state[c] = i == channel % 4 ? quad[i] : state[c]; });
  });
  for (int64_t i = 0; i < count; ++i) {
    const int64_t item = (splits.first(params, sequence, span, splits.length) + (scan.backward ? count - 1 - i : i)) *
                             params.sizes.v_heads +
                         head;
    entering[threadIdx.x] = as_float4(state);
    unrolled<kMergeColumns>([&](int c) {
      if (threadIdx.x < keys && column + c < values)
        cuda::std::swap(state[c], states[(item * values + column + c) * keys + key]);
    });
    if (i + 1 == count) break;
    __syncthreads();
#pragma unroll 32
    for (int m = 0; m < keys; ++m) {
      const float factor = transitions[(item * keys + m) * keys + key];
      unrolled<kMergeColumns>([&](int c) { state[c] += factor * as_quad(entering[m])[c]; });
    }
    __syncthreads();
  }
}

}  // namespace

Summaries::Summaries(WorkspaceAllocator& workspace, const delta::Sizes& sizes, const Splits& splits) {
  const auto take = [&](int64_t columns) {
    return allocate_tensor(workspace, DType::float32,
                           {splits.length > 0 ? splits.count : 0, sizes.v_heads, columns, sizes.key_size});
  };
  states = take(sizes.value_size);
  transitions = take(sizes.key_size);
}

ScanShape shape_scans(const DeviceInfo& device, const delta::Sizes& sizes, int64_t steps, bool packed,
                      const PreparedChunk& prepared, int scans, bool may_split) {
  const Splits splits = choose_splits(device, sizes, steps, packed, may_split);
  // Narrow blocks shorten the serial path but fetch more in all, so they pay only on idle multiprocessors.
  const int64_t narrow_blocks = scans * splits.count * sizes.v_heads * gpu::ceil_div(sizes.value_size, 32);
  const int64_t fitting = device.shared_memory_per_block / stage_bytes(prepared);
  return {.consumers = narrow_blocks <= device.processors || sizes.value_size <= 32 ? kScanWarps / 2 : kScanWarps,
          .stages = is_staged(prepared) ? static_cast<int>(std::clamp<int64_t>(fitting, 1, kMostStages)) : 0,
          .splits = splits};
}

void scan(const Call& call, const Params& params, const Chunks& chunks, Scans scans, const ScanShape& shape,
          std::span<const Summaries> summaries) {
  const auto launch = chunks.prepared.planes == 1 ? launch_scans<1> : launch_scans<2>;
  for (int i = 0; shape.splits.length > 0 && i < scans.count; ++i) {
    Scan& whole = scans.each[i];
    const auto& [states, transitions] = summaries[i];
    const Scan from_zero{.backward = whole.backward, .summary = States(states, true)};
    const Scan from_identity{.backward = whole.backward, .transition = true, .summary = States(transitions, true)};
    launch(call, params, chunks, {.each = {from_zero, from_identity}, .count = 2}, shape);
    const delta::Sizes& sizes = params.sizes;
    gpu::launch(merge,
                {.blocks = dim3(gpu::ceil_div(sizes.value_size, kMergeColumns), sizes.v_heads, sizes.sequences),
                 .threads = static_cast<int>(gpu::ceil_div(sizes.key_size, 32) * 32)},
                call, params, whole, shape.splits, states.as<float>(), transitions.as<float>());
    whole.entering = from_zero.summary;
  }
  launch(call, params, chunks, scans, shape);
}

}  // namespace verglas::cuda_engine::delta_rule
