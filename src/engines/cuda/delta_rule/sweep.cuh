// The sweep kernel: a block takes some columns of one head's state along one piece of a sequence.
#pragma once

#include "device/launch.cuh"
#include "engines/cuda/delta_rule/carrier.cuh"

namespace verglas::cuda_engine::delta_rule {

__device__ inline void write_output(const Job& job, const Span& span, int64_t chunk, int head, int column,
                                    const Block (&o)[2], bool padding) {
  char* rows[4];
  Quad quads[4];
  const int64_t first = span.begin + chunk * kChunk;
  const auto count = static_cast<int>(min(span.end - first, int64_t{kChunk}));
  // This is on the serial path, so the usual case of one step to a token is spared the general arithmetic.
  if (job.steps.per_token() == 1) {
    char* row = job.rows[kO].row(span.batch, first + row_of(0), head);
    unrolled<4>([&](int r) { rows[r] = row_of(r) < count ? row + 8 * r * job.rows[kO].stride(1) : nullptr; });
  } else {
    unrolled<4>([&](int r) {
      rows[r] = row_of(r) < count ? job.row(kO, span.batch, job.steps.at(first + row_of(r), head), head) : nullptr;
    });
  }
  unrolled<4>([&](int r) { quads[r] = padding ? Quad{} : o[r / 2].rows[r % 2]; });
  job.rows[kO].store(rows, channel_of(column), quads);
}

template <int Planes, int KeyBlocks>
__global__ void __launch_bounds__(32 * kSweepWarps)
    sweep_sequence(const __grid_constant__ Job job, const Chunks chunks, const __grid_constant__ Sweeps sweeps,
                   uint32_t slices, SweepShape shape) {
  const Sweep& sweep = sweeps.each[blockIdx.y];
  const Ends& ends = sweep.ends;
  const auto heads = static_cast<uint32_t>(job.sizes.v_heads);
  const int64_t number = blockIdx.x / slices / heads;
  const Piece piece = shape.pieces.find(job, chunks, number);
  const int64_t sequence = piece.sequence;
  const bool ends_sequence = sweep.backward ? piece.is_first : piece.is_last;
  if (sequence < 0 || (sweep.summary.rows && ends_sequence)) return;
  const int head = blockIdx.x / slices % heads, column = blockIdx.x % slices * shape.carriers + warp();
  const bool active =
      warp() < shape.carriers && 16 * column < (sweep.transition ? job.sizes.key_size : job.sizes.value_size);
  const Span span = piece.span;
  const int64_t count = gpu::ceil_div(span.end - span.begin, kChunk), slot = ends.slots.slot(sequence);
  const int64_t first = chunks.item(piece.first_chunk, head);

  Feeder<Planes, KeyBlocks> feeder(chunks.records,
                                   !active || sweep.transition ? Items{}
                                   : sweep.backward            ? chunks.d_o
                                                               : chunks.z,
                                   column, sweep.backward ? first + count - 1 : first, sweep.backward ? -1 : 1, count,
                                   shape);
  Carrier<Planes, KeyBlocks> carrier(column, chunks.record);
  carrier.load(sweep.entering.rows ? sweep.entering : ends.initial,
               sweep.entering.rows            ? number
               : ends.slots.resumes(sequence) ? slot
                                              : -1,
               head);
  if (sweep.transition) carrier.set_identity();

  // Each round runs to a checkpoint, but the last, which runs to the end.
  const int64_t checkpoints = (span.end - span.begin) / ends.checkpoint_steps;
  const int64_t first_checkpoint = checkpoints > 0 ? ends.first_checkpoint(job, sequence) : 0;
  for (int64_t round = 0, i = 0; round <= checkpoints; ++round) {
    const bool last = round == checkpoints;
    for (const int64_t stop = last ? count : i + ends.checkpoint_steps / kChunk; i < stop; ++i) {
      const auto [record, values] = feeder.next(i);
      if (!active) continue;
      const auto kept = [&](const Items& items) { return sweep.keeps ? items[feeder.item(i)] : nullptr; };
      Block o[2] = {};
      if (sweep.backward) {
        carrier.retreat(record, values, kept(chunks.d_states), kept(chunks.d_z));
      } else if (sweep.writes_output) {
        carrier.advance(record, values, true, o, nullptr, nullptr);
        write_output(job, span, i, head, column, o, slot < 0);
      } else {
        carrier.advance(record, values, false, o, kept(chunks.states), kept(chunks.z));
      }
    }
    const States& target = !last ? ends.checkpoints : ends_sequence ? ends.final : sweep.summary;
    const int64_t index = !last ? first_checkpoint + round : ends_sequence ? slot : number;
    if (active && slot >= 0 && target.rows && (last || index < ends.checkpoint_count))
      carrier.store(target, index, head);
  }
}

template <int Planes>
void launch_sweeps(const Call& call, const Job& job, const Chunks& chunks, const Sweeps& sweeps, SweepShape shape) {
  const int blocks = chunks.record.key_blocks;
  const int64_t width = std::max(job.sizes.value_size, sweeps.each[1].transition ? job.sizes.key_size : 0);
  const auto slices = static_cast<uint32_t>(gpu::ceil_div(width, 16 * shape.carriers));
  gpu::launch(blocks == 4   ? sweep_sequence<Planes, 4>
              : blocks == 8 ? sweep_sequence<Planes, 8>
                            : sweep_sequence<Planes, 16>,
              {.blocks = dim3(shape.pieces.count * job.sizes.v_heads * slices, sweeps.count),
               .threads = 32 * kSweepWarps,
               .shared_bytes = shape.stages * stage_bytes(chunks.record)},
              call, job, chunks, sweeps, slices, shape);
}

extern template void launch_sweeps<2>(const Call&, const Job&, const Chunks&, const Sweeps&, SweepShape);

}  // namespace verglas::cuda_engine::delta_rule
