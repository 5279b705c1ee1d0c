// The scan of Mamba-2, forward or in reverse. A block takes one slice of one sequence, with the state in its
// accumulators.
#include "device/launch.cuh"
#include "engines/cuda/mamba2/kernels.cuh"
#include "engines/cuda/mamba2/tile.cuh"

namespace verglas::cuda_engine::mamba2 {
namespace {

constexpr int kMostColumnTiles = Mamba2::kMaxStateSize / kTile, kSharedTiles = 5;

struct Params {
  Prepared prepared;
  gpu::Slots slots;
  /// The states have their axes in the order [slot,P,H,N], which makes P the rows of a window.
  Matrices values, keys, queries, result, gate, initial, final, checkpoints;
  gpu::Tensor<2> skip;
  gpu::Tensor<1> saved;
  bool reverse, activates_gate, has_two_planes;
};

class Slice {
 public:
  __device__ Slice(const Params& params, int index)
      : a_(params),
        sizes_(params.prepared.sizes),
        index_(index),
        head_(index / sizes_.row_tiles),
        channel_(index % sizes_.row_tiles * kTile) {}

  __device__ void load_state(int slot) {
    each_tile([&](int tile) {
      const Window at = state_window(slot, tile);
      each_element([&](int i) {
        const int row = Accumulators::row(i), column = at.column + Accumulators::column(i);
        if (row < at.rows && column < sizes_.state_size)
          state_[tile][i] = a_.initial.at(slot, at.token + row, head_, column);
      });
    });
  }

  __device__ void store_state(const Matrices& states, int slot) {
    each_tile([&](int tile) { store(states, state_window(slot, tile), state_[tile]); });
  }

  __device__ void save(int span) {
    each_tile([&](int tile) {
      const int64_t first = a_.prepared.saved_tile(span, index_, tile);
      each_element([&](int i) {
        const int row = Accumulators::row(i), column = Accumulators::column(i);
        a_.saved.store(first + (row / 8 * 8 + column / 8) * 64 + row % 8 * 8 + column % 8, state_[tile][i]);
      });
    });
  }

  __device__ void clear_state() {
    each_tile([&](int tile) { state_[tile] = {}; });
  }

  /// `run` lies within the chunk.
  __device__ __forceinline__ void advance(const Span& span, int index, int chunk, Run run) {
    __shared__ Gates gates;
    const Window own{span.batch, span.begin + run.begin, run.size(), head_, channel_};
    const Incoming values(a_.values, own);
    __syncthreads();
    copy_gates(gates, a_.prepared.gates_of(index, head_), span, chunk, run);
    __syncthreads();
    values_.fill(values);
    scaled_.fill(values, [&](int token) { return factor(gates, token, !a_.reverse); });

    Accumulators y, w;
    each_tile([&](int tile) {
      const Window shared{own.batch, own.token, own.rows, head_ / sizes_.heads_per_group, tile * kTile};
      const Incoming keys(a_.keys, shared), queries(a_.queries, shared);
      if (tile > 0) __syncthreads();
      keys_.fill(keys);
      if (a_.result) queries_.fill(queries), scratch_.fill(state_[tile]);
      __syncthreads();
      if (a_.result) Tile::multiply(w, queries_, keys_), Tile::multiply(y, queries_, scratch_);
      const float decay = gpu::fast_exp2(gates.total());
      each_element([&](int i) { state_[tile][i] *= decay; });
      Tile::multiply<true, true>(state_[tile], scaled_, keys_);
    });
    if (a_.result) finish_result(y, w, gates, own);
  }

 private:
  template <class Body>
  __device__ __forceinline__ void each_tile(Body body) {
    unrolled<kMostColumnTiles>([&](int tile) VERGLAS_INLINED {
      if (tile < sizes_.column_tiles) body(tile);
    });
  }

  __device__ Window state_window(int slot, int tile) const {
    return {slot, channel_, sizes_.head_size - channel_, head_, tile * kTile};
  }

  /// f d, or e.
  __device__ static float factor(const Gates& gates, int token, bool to_end) {
    const float log = gates.log2_decays[token];
    return to_end ? gpu::fast_exp2(gates.total() - log) * gates.steps[token] : gpu::fast_exp2(log);
  }

  __device__ void finish_result(Accumulators& y, Accumulators& w, const Gates& gates, const Window& own) {
    each_element([&](int i) {
      const int row = Accumulators::row(i), column = Accumulators::column(i);
      const int later = a_.reverse ? column : row, earlier = a_.reverse ? row : column;
      const float decay = gpu::fast_exp2(gates.log2_decays[later] - gates.log2_decays[earlier]);
      w[i] = later >= earlier ? w[i] * decay * gates.steps[earlier] : 0;
      const float skip = a_.skip && channel_ + column < sizes_.head_size ? a_.skip.at(head_, channel_ + column) : 0;
      y[i] = y[i] * factor(gates, row, a_.reverse) + skip * values_.at(i);
    });
    __syncthreads();
    scratch_.fill(w);
    __syncthreads();
    Tile::multiply<false, true>(y, scratch_, values_);
    if (a_.gate) apply_gate(y, own);
    store(a_.result, own, y);
  }

  __device__ void apply_gate(Accumulators& y, const Window& own) const {
    gpu::with_float_type(a_.gate.dtype, [&]<class T>(T) {
      each_element([&](int i) {
        const int token = own.token + min(Accumulators::row(i), own.rows - 1);
        const int channel = min(channel_ + Accumulators::column(i), sizes_.head_size - 1);
        const auto gate = static_cast<float>(a_.gate.as<T>()[a_.gate.offset(own.batch, token, head_, channel)]);
        y[i] *= a_.activates_gate ? gpu::silu(gate) : gate;
      });
    });
  }

  const Params& a_;
  const Extents& sizes_;
  int index_, head_, channel_;
  Tile values_{0, a_.has_two_planes}, scaled_{1, a_.has_two_planes}, keys_{2, a_.has_two_planes},
      queries_{3, a_.has_two_planes};
  /// A tile of the state, and then the scores.
  Tile scratch_{4, a_.has_two_planes};
  Accumulators state_[kMostColumnTiles];
};

__global__ void __launch_bounds__(kThreads) mamba2_scan(const __grid_constant__ Params a) {
  const int slices = a.prepared.sizes.heads * a.prepared.sizes.row_tiles, n = blockIdx.x / slices;
  gpu::await_previous_kernel();
  const Prepared::Placed sequence = a.prepared.sequence(n);
  if (sequence.spans == 0) return;
  const Span first = a.prepared.spans[sequence.first];
  if (first.sequence != n) return;
  Slice slice(a, blockIdx.x % slices);
  if (a.initial && a.slots.resumes(n)) slice.load_state(first.slot);
  const int chunks = min(gpu::ceil_div(static_cast<int>(sequence.end - sequence.begin), kTile), 2 * sequence.spans);
#pragma unroll 1
  for (int i = 0; i < chunks; ++i) {
    const int number = a.reverse ? chunks - 1 - i : i, index = sequence.first + number / 2, chunk = number % 2;
    const Span span = a.prepared.spans[index];
    if (span.sequence != n) return;  // The offsets are bad.
    if (a.saved && (i == 0 || chunk == (a.reverse ? 1 : 0))) slice.save(index);
    const Runs runs = a.prepared.runs_of(index, span.has_resets);
    runs.each(span.tokens().in_chunk(chunk), a.reverse, [&](Run run) VERGLAS_INLINED {
      if (runs.resets_at(run.entry(a.reverse))) slice.clear_state();
      slice.advance(span, index, chunk, run);
    });
    if (const int checkpoint = span.checkpoint_after(chunk); checkpoint >= 0)
      slice.store_state(a.checkpoints, checkpoint);
  }
  if (a.final) slice.store_state(a.final, first.slot);
}

Matrices with_channels_as_rows(TensorView states) {
  if (states) std::swap(states.shape[1], states.shape[2]), std::swap(states.strides[1], states.strides[2]);
  return Matrices(states);
}

}  // namespace

void run_scan(const Call& call, const Prepared& prepared, const Scan& scan, std::byte* /*scratch*/) {
  const Extents& sizes = prepared.sizes;
  gpu::Tensor<1> saved;
  saved.data = scan.saved.data, saved.dtype = scan.saved.dtype;
  const Params params{.prepared = prepared,
                      .slots = scan.slots,
                      .values = Matrices(scan.values),
                      .keys = Matrices(scan.keys),
                      .queries = Matrices(scan.queries),
                      .result = Matrices(scan.result),
                      .gate = Matrices(scan.gate),
                      .initial = with_channels_as_rows(scan.initial),
                      .final = with_channels_as_rows(scan.final),
                      .checkpoints = with_channels_as_rows(scan.checkpoints),
                      .skip = gpu::Tensor<2>(scan.skip),
                      .saved = saved,
                      .reverse = scan.reverse,
                      .activates_gate = scan.activates_gate,
                      .has_two_planes = scan.values.dtype != DType::bfloat16};
  gpu::launch(mamba2_scan,
              {.blocks = dim3(sizes.sequences * sizes.heads * sizes.row_tiles),
               .threads = kThreads,
               .shared_bytes = kSharedTiles * Tile::bytes(params.has_two_planes),
               .starts_early = true},
              call, params);
}

}  // namespace verglas::cuda_engine::mamba2
