// Chooses the shape of the sweeps, and carries states across the cuts of a sequence.
#include <cuda/std/utility>

#include "engines/cuda/delta_rule/sweep.cuh"
#include "host/carved_tensor.h"

namespace verglas::cuda_engine::delta_rule {
namespace {

// Cutting sweeps every step three times, in two rounds, so it pays only with this many pieces of this many chunks.
constexpr int64_t kFewestPieces = 4, kShortestPiece = 16;
constexpr int kFoldColumns = 4, kFoldThreads = DeltaRule::kMaxHeadSize;

Pieces choose_pieces(const DeviceInfo& device, const delta::Sizes& sizes, int64_t steps, bool packed, bool may_cut) {
  // Two blocks share a multiprocessor.
  const int64_t summary_blocks =
      sizes.v_heads * 2 * gpu::ceil_div(std::max(sizes.value_size, sizes.key_size), 16 * kSweepWarps);
  const int64_t chunks = sizes.batch * gpu::ceil_div(steps, kChunk);
  const int64_t wanted =
      std::min(2 * device.processors / std::max<int64_t>(summary_blocks, 1), chunks / kShortestPiece);
  Pieces pieces;
  pieces.count = sizes.sequences;
  if (!may_cut || sizes.sequences == 0 || wanted < kFewestPieces * sizes.sequences) return pieces;
  const int64_t length = gpu::ceil_div(chunks, wanted) * kChunk;
  return {Runs(sizes, steps, packed, length), length};
}

// A block carries a few columns of one head's state along a sequence's pieces, and a thread has one key.
__global__ void __launch_bounds__(kFoldThreads)
    fold(const __grid_constant__ Job job, const __grid_constant__ Sweep sweep, Pieces pieces, float* states,
         const float* __restrict__ transitions) {
  __shared__ float4 entering[kFoldThreads];
  const auto keys = static_cast<int>(job.sizes.key_size), values = static_cast<int>(job.sizes.value_size);
  const int key = min(static_cast<int>(threadIdx.x), keys - 1), head = blockIdx.y, column = blockIdx.x * kFoldColumns;
  const int64_t sequence = blockIdx.z;
  const Span span = job.span(sequence);
  const int64_t count = max(gpu::ceil_div(span.end - span.begin, pieces.length), int64_t{1});
  const int64_t slot = sweep.ends.slots.resumes(sequence) ? sweep.ends.slots.slot(sequence) : -1;

  Quad state{};
  unrolled<kFoldColumns>([&](int c) {
    const States& from = sweep.ends.initial;
    const int line = from.v_first ? column + c : key, channel = from.v_first ? key : column + c;
    const char* row = slot >= 0 && column + c < values ? from.rows.row(slot, head, line) : nullptr;
    const Quad quad = from.rows.convert(from.rows.fetch(row, channel / 4 * 4));
    unrolled<4>([&](int i) { state[c] = i == channel % 4 ? quad[i] : state[c]; });
  });
  for (int64_t i = 0; i < count; ++i) {
    const int64_t item =
        (pieces.first(job, sequence, span, pieces.length) + (sweep.backward ? count - 1 - i : i)) * job.sizes.v_heads +
        head;
    entering[threadIdx.x] = as_float4(state);
    unrolled<kFoldColumns>([&](int c) {
      if (threadIdx.x < keys && column + c < values)
        cuda::std::swap(state[c], states[(item * values + column + c) * keys + key]);
    });
    if (i + 1 == count) break;
    __syncthreads();
#pragma unroll 32
    for (int m = 0; m < keys; ++m) {
      const float factor = transitions[(item * keys + m) * keys + key];
      unrolled<kFoldColumns>([&](int c) { state[c] += factor * as_quad(entering[m])[c]; });
    }
    __syncthreads();
  }
}

}  // namespace

Summaries::Summaries(Carver& workspace, const delta::Sizes& sizes, const Pieces& pieces) {
  const auto take = [&](int64_t columns) {
    return carve_tensor(workspace, DType::float32,
                        {pieces.length > 0 ? pieces.count : 0, sizes.v_heads, columns, sizes.key_size});
  };
  states = take(sizes.value_size);
  transitions = take(sizes.key_size);
}

SweepShape shape_sweeps(const DeviceInfo& device, const delta::Sizes& sizes, int64_t steps, bool packed,
                        const Record& record, int sweeps, bool may_cut) {
  const Pieces pieces = choose_pieces(device, sizes, steps, packed, may_cut);
  // Narrow blocks shorten the serial path but fetch more in all, so they pay only on idle multiprocessors.
  const int64_t narrow_blocks = sweeps * pieces.count * sizes.v_heads * gpu::ceil_div(sizes.value_size, 32);
  const int64_t fitting = device.shared_memory_per_block / stage_bytes(record);
  return {.carriers = narrow_blocks <= device.processors || sizes.value_size <= 32 ? kSweepWarps / 2 : kSweepWarps,
          .stages = is_staged(record) ? static_cast<int>(std::clamp<int64_t>(fitting, 1, kMostStages)) : 0,
          .pieces = pieces};
}

void sweep(const Call& call, const Job& job, const Chunks& chunks, Sweeps sweeps, const SweepShape& shape,
           std::span<const Summaries> summaries) {
  const auto launch = chunks.record.planes == 1 ? launch_sweeps<1> : launch_sweeps<2>;
  for (int i = 0; shape.pieces.length > 0 && i < sweeps.count; ++i) {
    Sweep& whole = sweeps.each[i];
    const auto& [states, transitions] = summaries[i];
    const Sweep from_zero{.backward = whole.backward, .summary = States(states, true)};
    const Sweep from_identity{.backward = whole.backward, .transition = true, .summary = States(transitions, true)};
    launch(call, job, chunks, {.each = {from_zero, from_identity}, .count = 2}, shape);
    const delta::Sizes& sizes = job.sizes;
    gpu::launch(fold,
                {.blocks = dim3(gpu::ceil_div(sizes.value_size, kFoldColumns), sizes.v_heads, sizes.sequences),
                 .threads = static_cast<int>(gpu::ceil_div(sizes.key_size, 32) * 32)},
                call, job, whole, shape.pieces, states.as<float>(), transitions.as<float>());
    whole.entering = from_zero.summary;
  }
  launch(call, job, chunks, sweeps, shape);
}

}  // namespace verglas::cuda_engine::delta_rule
