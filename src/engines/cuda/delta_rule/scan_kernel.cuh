// The scan kernel: a block takes some columns of one head's state along one split of a sequence.
#pragma once

#include "device/launch.cuh"
#include "engines/cuda/delta_rule/consumer.cuh"

namespace verglas::cuda_engine::delta_rule {

__device__ inline void write_output(const Params& params, const Span& span, int64_t chunk, int head, int column,
                                    const Block (&o)[2], bool padding) {
  char* rows[4];
  Quad quads[4];
  const int64_t first = span.begin + chunk * kChunk;
  const auto count = static_cast<int>(min(span.end - first, int64_t{kChunk}));
  // This is on the serial path, so the usual case of one step to a token is spared the general arithmetic.
  if (params.steps.per_token() == 1) {
    char* row = params.rows[kO].row(span.batch, first + row_of(0), head);
    unrolled<4>([&](int r) { rows[r] = row_of(r) < count ? row + 8 * r * params.rows[kO].stride(1) : nullptr; });
  } else {
    unrolled<4>([&](int r) {
      rows[r] =
          row_of(r) < count ? params.row(kO, span.batch, params.steps.at(first + row_of(r), head), head) : nullptr;
    });
  }
  unrolled<4>([&](int r) { quads[r] = padding ? Quad{} : o[r / 2].rows[r % 2]; });
  params.rows[kO].store(rows, channel_of(column), quads);
}

template <int Planes, int KeyBlocks>
__global__ void __launch_bounds__(32 * kScanWarps)
    scan_sequence(const __grid_constant__ Params params, const Chunks chunks, const __grid_constant__ Scans scans,
                  uint32_t slices, ScanShape shape) {
  const Scan& scan = scans.each[blockIdx.y];
  const Ends& ends = scan.ends;
  const auto heads = static_cast<uint32_t>(params.sizes.v_heads);
  const int64_t number = blockIdx.x / slices / heads;
  const Split split = shape.splits.find(params, chunks, number);
  const int64_t sequence = split.sequence;
  const bool ends_sequence = scan.backward ? split.is_first : split.is_last;
  if (sequence < 0 || (scan.summary.rows && ends_sequence)) return;
  const int head = blockIdx.x / slices % heads, column = blockIdx.x % slices * shape.consumers + warp();
  const bool active =
      warp() < shape.consumers && 16 * column < (scan.transition ? params.sizes.key_size : params.sizes.value_size);
  const Span span = split.span;
  const int64_t count = gpu::ceil_div(span.end - span.begin, kChunk), slot = ends.slots.slot(sequence);
  const int64_t first = chunks.item(split.first_chunk, head);

  Producer<Planes, KeyBlocks> producer(chunks.prepared_chunks,
                                       !active || scan.transition ? Items{}
                                       : scan.backward            ? chunks.d_o
                                                                  : chunks.z,
                                       column, scan.backward ? first + count - 1 : first, scan.backward ? -1 : 1, count,
                                       shape);
  Consumer<Planes, KeyBlocks> consumer(column, chunks.prepared);
  consumer.load(scan.entering.rows ? scan.entering : ends.initial,
                scan.entering.rows             ? number
                : ends.slots.resumes(sequence) ? slot
                                               : -1,
                head);
  if (scan.transition) consumer.set_identity();

  // Each pass runs to a checkpoint, but the last, which runs to the end.
  const Ends::Checkpoints checkpoints = ends.checkpoints_of(params, sequence, span);
  for (int64_t pass = 0, i = 0; pass <= checkpoints.count; ++pass) {
    const bool last = pass == checkpoints.count;
    for (const int64_t stop = last ? count : i + checkpoints.steps / kChunk; i < stop; ++i) {
      const auto [prepared, values] = producer.next(i);
      if (!active) continue;
      const auto kept = [&](const Items& items) { return scan.keeps ? items[producer.item(i)] : nullptr; };
      Block o[2] = {};
      if (scan.backward) {
        consumer.retreat(prepared, values, kept(chunks.d_states), kept(chunks.d_z));
      } else if (scan.writes_output) {
        consumer.advance(prepared, values, true, o, nullptr, nullptr);
        write_output(params, span, i, head, column, o, slot < 0);
      } else {
        consumer.advance(prepared, values, false, o, kept(chunks.states), kept(chunks.z));
      }
    }
    const States& target = !last ? ends.checkpoints : ends_sequence ? ends.final : scan.summary;
    const int64_t index = !last ? checkpoints.first + pass : ends_sequence ? slot : number;
    if (active && slot >= 0 && target.rows && (last || index < ends.checkpoint_count))
      consumer.store(target, index, head);
  }
}

template <int Planes>
void launch_scans(const Call& call, const Params& params, const Chunks& chunks, const Scans& scans, ScanShape shape) {
  const int blocks = chunks.prepared.key_blocks;
  const int64_t width = std::max(params.sizes.value_size, scans.each[1].transition ? params.sizes.key_size : 0);
  const auto slices = static_cast<uint32_t>(gpu::ceil_div(width, 16 * shape.consumers));
  gpu::launch(blocks == 4   ? scan_sequence<Planes, 4>
              : blocks == 8 ? scan_sequence<Planes, 8>
                            : scan_sequence<Planes, 16>,
              {.blocks = dim3(shape.splits.count * params.sizes.v_heads * slices, scans.count),
               .threads = 32 * kScanWarps,
               .shared_bytes = shape.stages * stage_bytes(chunks.prepared)},
              call, params, chunks, scans, slices, shape);
}

extern template void launch_scans<2>(const Call&, const Params&, const Chunks&, const Scans&, ScanShape);

}  // namespace verglas::cuda_engine::delta_rule
