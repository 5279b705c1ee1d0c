// Carries a state along a sequence, chunk by chunk.
//
// A warp keeps 16 columns of S, transposed, in float32 accumulators for the whole sequence. Rounded, they are already
// the left factor of the next product, so the warps of a block share nothing but the chunk's factors.
#pragma once

#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "engines/cuda/delta_rule/blocks.cuh"
#include "engines/cuda/delta_rule/sweeps.cuh"

namespace verglas::cuda_engine::delta_rule {

constexpr int kSweepWarps = 4, kMostStages = 3;

/// A chunk's record, and each warp's two blocks of Z or dO.
constexpr int stage_bytes(const Record& record) { return record.bytes() + 2 * kSweepWarps * record.block_bytes(); }

/// The largest record does not fit the 99 KiB that every GPU has, and is read where it lies.
constexpr bool is_staged(const Record& record) { return stage_bytes({record.planes, record.key_blocks}) <= 99 * 1024; }

template <int Planes, int KeyBlocks>
class Carrier {
 public:
  using F = Factor<Planes>;

  __device__ static constexpr Record layout() { return {Planes, KeyBlocks}; }

  /// `column` counts blocks along V.
  __device__ Carrier(int column, const Record& record) : column_(column), k_(record.k()) {}

  __device__ void set_identity() {
    unrolled<KeyBlocks>([&](int j) {
      state_[j] =
          Block::of([&](int half, int i) { return row_channel_of(column_, half) == channel_of(j) + i ? 1.0F : 0.0F; });
    });
  }

  /// Zero for a negative slot.
  __device__ void load(const States& from, int64_t slot, int head) {
    Quad quads[KeyBlocks][2];
    window(from, slot, head).load(quads);
    unrolled<KeyBlocks>([&](int j) { state_[j] = {quads[j][0], quads[j][1]}; });
    if (!from.v_first) transpose();
  }

  __device__ void store(const States& to, int64_t slot, int head) {
    if (!to.v_first) transpose();
    Quad quads[KeyBlocks][2];
    unrolled<2 * KeyBlocks>([&](int n) { quads[n / 2][n % 2] = state_[n / 2].rows[n % 2]; });
    window(to, slot, head).store(quads);
    if (!to.v_first) transpose();
  }

  /// One chunk forward. `z` may be null, for zero. Keeps S and U where it is given places for them.
  __device__ void advance(const char* record, const char* z, bool with_output, Block (&o)[2], char* kept_state,
                          char* kept_u) {
    Block r[2] = {};
    unrolled<KeyBlocks>([&](int j) {
      const F s = rounded_state(j, kept_state);
      unrolled<2>([&](int a) {
        multiply_add(r[a], s, read<false>(record + layout().e(), 2 * j + a));
        if (with_output) multiply_add(o[a], read<false>(record + layout().q(), 2 * j + a), s);
      });
    });
    unrolled<2>([&](int a) {
      const Block erased = r[a].times_columns(factors(record, kErase, a));
      const F written = z != nullptr ? read<true>(z, a) : F{};
      r[a] = Block::of([&](int half, int i) { return written(half, i) + erased(half, i); });
    });
    // T - I, so that the largest term is never rounded.
    const F rounded[2] = {F(r[0]), F(r[1])};
    for_each_lower([&](int a, int b) {
      multiply_add(r[a], rounded[b], read<false>(record + layout().t(), 2 / Planes * (a + b)));
    });
    const F carried[2] = {scaled(r[0], record, kCarry, 0), scaled(r[1], record, kCarry, 1)};
    unrolled<KeyBlocks>([&](int j) {
      decay(record, j);
      unrolled<2>([&](int a) { multiply_add(state_[j], carried[a], read<true>(record + k_, 2 * j + a)); });
    });
    const F u[2] = {F(r[0]), F(r[1])};
    if (with_output) {
      unrolled<2>([&](int a) { o[a] = o[a].times_rows(factors(record, kRead, a)); });
      for_each_lower([&](int a, int b) { multiply_add(o[a], read<false>(record + layout().p(), a + b), u[b]); });
    }
    keep(u, kept_u);
  }

  /// One chunk backward, with the state as D. `d_o_blocks` may be null, for zero.
  __device__ void retreat(const char* record, const char* d_o_blocks, char* kept_state, char* kept_dz) {
    F d_o[2] = {};
    if (d_o_blocks != nullptr) unrolled<2>([&](int a) { d_o[a] = read<true>(d_o_blocks, a); });
    Block r[2] = {};
    unrolled<KeyBlocks>([&](int j) {
      const F d = rounded_state(j, kept_state);
      unrolled<2>([&](int a) { multiply_add(r[a], d, read<false>(record + k_, 2 * j + a)); });
    });
    unrolled<2>([&](int a) { r[a] = r[a].times_columns(factors(record, kCarry, a)); });
    for_each_lower([&](int a, int b) { multiply_add(r[b], d_o[a], read<true>(record + layout().p(), a + b)); });
    // With similar keys T takes differences of large sums, and dg adds up the errors, so this one has two planes.
    const Factor<2> sums[2] = {Factor<2>(r[0]), Factor<2>(r[1])};
    for_each_lower([&](int a, int b) { multiply_add(r[b], sums[a], read<true, 2>(record + layout().t(), a + b)); });
    F reads[2], erases[2];
    unrolled<2>([&](int a) {
      reads[a] = scaled(Block::of(d_o[a]), record, kRead, a);
      erases[a] = scaled(r[a], record, kErase, a);
    });
    unrolled<KeyBlocks>([&](int j) {
      decay(record, j);
      unrolled<2>([&](int a) {
        multiply_add(state_[j], reads[a], read<true>(record + layout().q(), 2 * j + a));
        multiply_add(state_[j], erases[a], read<true>(record + layout().e(), 2 * j + a));
      });
    });
    keep({F(r[0]), F(r[1])}, kept_dz);
  }

 private:
  template <bool Transposed, int Count = Planes>
  __device__ static Factor<Count> read(const char* array, int index) {
    if constexpr (is_staged(layout())) {
      return Factor<Count>::template load_shared<Transposed>(array, index);
    } else {
      return Transposed ? Factor<Count>::load(array, index).transposed() : Factor<Count>::load(array, index);
    }
  }

  __device__ static const float* factors(const char* record, PerStep which, int a) {
    return reinterpret_cast<const float*>(record + layout().steps(which)) + 16 * a;
  }
  __device__ static F scaled(const Block& by_step, const char* record, PerStep which, int a) {
    return F(by_step.times_columns(factors(record, which, a)));
  }

  __device__ Window<KeyBlocks, 16, 2, 2> window(const States& x, int64_t slot, int head) const {
    return {x, slot, head, row_channel_of(x.v_first ? column_ : 0, 0), channel_of(x.v_first ? 0 : column_)};
  }

  __device__ void transpose() {
    unrolled<KeyBlocks>([&](int j) { state_[j] = transposed(state_[j]); });
  }

  __device__ F rounded_state(int j, char* kept) const {
    const F s(state_[j]);
    if (kept != nullptr) s.store(kept, column_ * KeyBlocks + j);
    return s;
  }

  __device__ void keep(const F (&x)[2], char* kept) const {
    if (kept != nullptr) unrolled<2>([&](int a) { x[a].transposed().store(kept, 2 * column_ + a); });
  }

  __device__ void decay(const char* record, int j) {
    const float4 factors = reinterpret_cast<const float4*>(record + layout().decay())[channel_of(j) / 4];
    const Quad d{factors.x, factors.y, factors.z, factors.w};
    state_[j] = Block::of([&](int half, int i) { return d[i] * state_[j](half, i); });
  }

  int column_, k_;
  Block state_[KeyBlocks];
};

/// Brings the chunks of a sweep through a ring of stages in shared memory, or hands them over where they lie.
template <int Planes, int KeyBlocks>
class Feeder {
 public:
  struct Chunk {
    const char *record, *values;
  };

  /// Chunk i of `count` is item `first + i stride`. `values` is absent for a warp that reads none.
  __device__ Feeder(const Items& records, const Items& values, int column, int64_t first, int stride, int64_t count,
                    SweepShape shape)
      : records_(records),
        values_(values),
        column_(column),
        first_(first),
        count_(count),
        stride_(stride),
        stages_(shape.stages),
        carriers_(shape.carriers) {
    for (int i = 0; kStaged && i < stages_ - 1; ++i) request(i, i);
  }

  __device__ int64_t item(int64_t i) const { return first_ + i * stride_; }

  /// All threads of the block call this for each i in turn.
  __device__ Chunk next(int64_t i) {
    if constexpr (!kStaged) return {records_[item(i)], values_ ? values_of(i) : nullptr};
    if (stages_ == 1) {
      __syncthreads();
      request(i, 0);
    }
    stages_ == kMostStages ? gpu::wait_for_copies<kMostStages - 2>() : gpu::wait_for_copies<0>();
    __syncthreads();
    // Every warp is now done with the chunk before, whose stage is filled again.
    if (stages_ > 1) request(i + stages_ - 1, (current_ == 0 ? stages_ : current_) - 1);
    const char* record = stage(current_);
    current_ = current_ + 1 == stages_ ? 0 : current_ + 1;
    return {record, values_ ? record + record_bytes() + warp() * kValueBytes : nullptr};
  }

 private:
  static constexpr bool kStaged = is_staged({Planes, KeyBlocks});
  static constexpr int kLeastBytes = Record{Planes, KeyBlocks, true}.bytes(),
                       kMostBytes = Record{Planes, KeyBlocks}.bytes();
  static constexpr int kValueBytes = 2 * Factor<Planes>::kBytes;

  __device__ int record_bytes() const { return static_cast<int>(records_.item_bytes); }
  __device__ char* stage(int index) const {
    extern __shared__ uint4 ring[];
    return reinterpret_cast<char*>(ring) + index * (record_bytes() + kSweepWarps * kValueBytes);
  }

  __device__ const char* values_of(int64_t i) const { return values_[item(i)] + column_ * kValueBytes; }

  __device__ void request(int64_t i, int index) const {
    if (i < count_) {
      // A record is copied in four shares, by all the warps or by the two that carry nothing.
      constexpr int kRoundBytes = 16 * 32 * kSweepWarps;
#pragma unroll 1
      for (int share = carriers_ == kSweepWarps || warp() >= carriers_ ? warp() : -1; share >= 0; share -= carriers_) {
        const int first = 512 * share + 16 * lane();
        char* target = stage(index) + first;
        const char* source = records_[item(i)] + first;
        unrolled<gpu::ceil_div(kMostBytes, kRoundBytes)>([&](int n) {
          const int at = n * kRoundBytes;
          if (at + kRoundBytes <= kLeastBytes || at + first < record_bytes()) gpu::copy_async(target + at, source + at);
        });
      }
      char* target = stage(index) + record_bytes() + warp() * kValueBytes + 16 * lane();
      if (values_)
        unrolled<2 * Planes>([&](int n) { gpu::copy_async(target + 512 * n, values_of(i) + 16 * lane() + 512 * n); });
    }
    gpu::commit_copies();
  }

  Items records_, values_;
  int column_;
  int64_t first_, count_;
  int stride_, stages_, carriers_, current_ = 0;
};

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
