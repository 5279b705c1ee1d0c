// The scans' results for 64 value channels of one chunk, and what both gradient kernels do with them.
#pragma once

#include "engines/hopper/delta_rule/gradients/arguments.cuh"
#include "engines/hopper/tile/fragments.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::delta_rule {

struct GradientTask {
  Chunk chunk;
  int chunk_index, head;

  __device__ int64_t place(const KeyInputs& in) const { return int64_t{chunk_index} * in.v_heads + head; }
};

/// Padding is copied from here, and so is a state that was not saved because it is zero.
static __device__ ColumnGroup zero_columns[kHead / ColumnGroup::kWidth];

/// Starts to copy `used` groups, or as many as fit, and zeros after them.
template <int Count>
__device__ void load_padded(ColumnGroup (&target)[Count], const ColumnGroup* source, int used, Barrier& done) {
  used = source != nullptr ? min(used, Count) : 0;
  if (used > 0) bulk_load(target, source, used * sizeof(ColumnGroup), done);
  if (used < Count) bulk_load(target + used, zero_columns, (Count - used) * sizeof(ColumnGroup), done);
}

/// One stage of the mainloop over V. dO and dZ have tokens as rows. U, S and D have value channels as rows.
template <int Keys>
struct Results {
  static constexpr int kKeyGroups = Keys / ColumnGroup::kWidth;

  SmemTile d_o, d_z;
  ColumnGroup u[kChunk / ColumnGroup::kWidth], state[kKeyGroups], d_state[kKeyGroups];

  /// Starts to add dO U' in warpgroup 0, and dZ U' in warpgroup 1. These are called `pairs`, since they have an element
  /// for each pair of tokens, and become dP and dA.
  template <class T>
  __device__ void start_pairs(Accumulators& pairs, int group) const {
#pragma unroll
    for (int step = 0; step < kFragments; ++step)
      wgmma<T>(pairs, along_rows(group == 0 ? &d_o : &d_z, step), across_rows(u, step));
  }

  /// sum_over_V(S * D) for the 16 keys from `first_key` on is the diagonal of `acc`.
  template <class T>
  __device__ void add_state_dots(FragmentAccumulators& acc, int first_key) const {
#pragma unroll
    for (int step = 0; step < kFragments; ++step) {
      Fragment s, d;
      load_transposed(s, state + first_key / ColumnGroup::kWidth, step);
      load_transposed(d, d_state + first_key / ColumnGroup::kWidth, step);
      acc.add<T>(s, d);
    }
  }
};

/// One thread starts the loads of all tiles of V of one value head, with the states' keys from `first_key` on. `step`
/// counts the stages that have been filled.
template <int Keys, int Stages>
__device__ void load_head(Results<Keys> (&stages)[Stages], Pipeline<Stages>& pipeline, unsigned& step,
                          const KeyInputs& in, const GradientArguments& args, const GradientTask& task, int first_key) {
  const Chunk chunk = task.chunk;
  const SequenceChunk at{in.segments.cu_seqlens ? task.chunk_index - chunk.begin / kChunk : chunk.batch, chunk};
  const Segment whole = in.segments.whole_sequence(at.sequence);
  const int first_group = first_key / ColumnGroup::kWidth;
  for (int tile = 0; tile < args.forward.value_tiles; ++tile, ++step) {
    Results<Keys>& stage = stages[step % Stages];
    Barrier& done = pipeline.full[step];
    const auto load_state = [&](auto& target, const SavedChunks& saved, bool is_first) {
      const ColumnGroup* source = saved.state(in.segments, at, is_first, task.head, tile);
      load_padded(target, source != nullptr ? source + first_group : nullptr, saved.key_groups - first_group, done);
    };
    pipeline.producer_acquire(step);
    done.arrive_expecting(sizeof stage);
    args.d_o.load(&stage.d_o, chunk, task.head, tile * kChunk, done);
    args.d_z.load(&stage.d_z, chunk, task.head, tile * kChunk, done);
    load_padded(stage.u, args.forward.updates + args.forward.update_index(in.segments, at, task.head, tile),
                gpu::ceil_div<unsigned>(chunk.size, ColumnGroup::kWidth), done);
    load_state(stage.state, args.forward, chunk.begin == whole.begin);
    load_state(stage.d_state, args.reverse, chunk.begin + chunk.size == whole.end);
  }
}

/// A computing thread's share of a tile of V: 8 channels of each of 2 tokens.
template <class T>
class ValueVectors {
 public:
  static constexpr int kPerToken = kChunk / 8, kPasses = kChunk * kPerToken / kGradientThreads;

  __device__ ValueVectors(const GradientArguments& args, const GradientTask& task, int tile)
      : task_(task), channel_(tile * kChunk + 8 * column()), values_(args.values) {}

  __device__ static int column() { return threadIdx.x % kPerToken; }
  __device__ static int token(int pass) { return threadIdx.x / kPerToken + pass * (kChunk / kPasses); }

  /// Zeros past the end of the chunk or of V.
  __device__ uint4 fetch(const gpu::Tensor<4>& x, int pass) const {
    return is_real(pass) ? __ldcs(vec(x, pass)) : uint4{};
  }

  __device__ static void widen(Values& x, uint4 vec) {
    const Fragment fragment = {vec.x, vec.y, vec.z, vec.w};
    assign(x, [&](int e) { return element<T>(fragment, e); });
  }

  __device__ static void read(Values& x, const SmemTile& tile, int pass) {
    widen(x, *reinterpret_cast<const uint4*>(tile.bytes + swizzled(token(pass), column())));
  }

  template <class Value>
  __device__ void store(const gpu::Tensor<4>& x, int pass, Value value) const {
    Fragment fragment;
    round_fragment<T>(fragment, value);
    if (is_real(pass)) __stcs(vec(x, pass), uint4{fragment[0], fragment[1], fragment[2], fragment[3]});
  }

 private:
  __device__ bool is_real(int pass) const { return token(pass) < task_.chunk.size && channel_ < values_; }
  __device__ uint4* vec(const gpu::Tensor<4>& x, int pass) const {
    return reinterpret_cast<uint4*>(
        x.as<T>() + x.offset(task_.chunk.batch, task_.chunk.begin + token(pass), task_.head) + channel_);
  }

  GradientTask task_;
  int channel_, values_;
};

}  // namespace verglas::hopper::delta_rule
