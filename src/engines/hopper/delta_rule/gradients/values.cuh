// What both gradient kernels do with the operands that are as wide as V.
#pragma once

#include "engines/hopper/delta_rule/fragments.cuh"
#include "engines/hopper/delta_rule/gradients/arguments.cuh"

namespace verglas::hopper::delta_rule {

/// One chunk and value head, in shared memory.
struct SweepResults {
  Panel d_o[kHeadPanels], d_z[kHeadPanels], u[kHeadPanels];
  ChunkState state, d_state;
  /// In float16 only.
  ChunkScales scales, d_scales;

  /// One thread calls this. It arrives at `done`.
  __device__ void start_loading(const GradientArguments& args, Chunk chunk, int head, int64_t place, Barrier& done) {
    done.arrive_expecting(offsetof(SweepResults, scales) + (args.scales != nullptr ? 2 * sizeof scales : 0));
    args.d_o.load(d_o, chunk, head, done);
    args.d_z.load(d_z, chunk, head, done);
    args.u.load(u, chunk, head, done);
    bulk_load(&state, args.states + place, sizeof state, done);
    bulk_load(&d_state, args.d_states + place, sizeof d_state, done);
    if (args.scales == nullptr) return;
    bulk_load(&scales, args.scales + place, sizeof scales, done);
    bulk_load(&d_scales, args.d_scales + place, sizeof d_scales, done);
  }

  /// Shared memory has room for one of these, so the next one waits in L2.
  __device__ static void prefetch(const GradientArguments& args, Chunk chunk, int head, int64_t place) {
    for (const ChunkMap* map : {&args.d_o, &args.d_z, &args.u}) map->prefetch(chunk, head, kHeadPanels);
    bulk_prefetch_to_l2(args.states + place, sizeof(ChunkState));
    bulk_prefetch_to_l2(args.d_states + place, sizeof(ChunkState));
  }

  /// Starts dO U' in warpgroup 0, and dZ U' in warpgroup 1.
  template <class T>
  __device__ void start_scores(Sums& scores, int group) const {
    wgmma_begin();
    multiply_by_transpose<T>(scores, group == 0 ? d_o : d_z, u);
    wgmma_commit();
  }

  /// Starts X Z' for one panel of the keys, where Z is a state; or its transpose.
  template <class T, bool Transposed = false>
  __device__ static void start_product(Sums& sums, const Panel* x, const ChunkState& z, int panel) {
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kHeadBlocks; ++step) {
      if constexpr (Transposed) {
        wgmma<T>(sums, across_rows(&z, step, panel), along_rows(x, step), step > 0);
      } else {
        wgmma<T>(sums, along_rows(x, step), across_rows(&z, step, panel), step > 0);
      }
    }
    wgmma_commit();
  }

  /// sum_over_V(S * D) for the lane's two keys of block `key_block`.
  template <class T>
  __device__ LaneRows state_products(int key_block) const {
    Block s, d;
    return row_sums<kHeadBlocks>([&](int j, int e) {
      if (e == 0) state.load_transposed(s, j, key_block), d_state.load_transposed(d, j, key_block);
      return element<T>(s, e) * element<T>(d, e);
    });
  }
};

/// A thread's share of a chunk that is as wide as V: 8 channels of each of 4 tokens.
template <class T>
class ValuePieces {
 public:
  static constexpr int kPerToken = kHead / 8, kRounds = kChunk * kPerToken / kGradientThreads;

  __device__ ValuePieces(const GradientArguments& args, Chunk chunk, int head)
      : values_(args.values), chunk_(chunk), head_(head) {}

  __device__ static int column() { return threadIdx.x % kPerToken; }
  __device__ static int token(int round) { return threadIdx.x / kPerToken + round * (kChunk / kRounds); }

  /// Past the end, a real token's values stand in, so that nothing waits for the load here.
  __device__ uint4 fetch(const gpu::Tensor<4>& x, int round) const { return __ldcs(piece(x, round)); }

  __device__ static void widen(Values& x, uint4 piece) {
    const Block block = {piece.x, piece.y, piece.z, piece.w};
    assign(x, [&](int e) { return element<T>(block, e); });
  }

  __device__ static void read(Values& x, const Panel* panels, int round) {
    widen(x, *reinterpret_cast<const uint4*>(panels[column() / 8].bytes + swizzled(token(round), column())));
  }

  template <class Value>
  __device__ void store(const gpu::Tensor<4>& x, int round, Value value) const {
    Block block;
    round_block<T>(block, value);
    if (token(round) < chunk_.size && 8 * column() < values_)
      *piece(x, round) = {block[0], block[1], block[2], block[3]};
  }

 private:
  __device__ uint4* piece(const gpu::Tensor<4>& x, int round) const {
    return reinterpret_cast<uint4*>(x.as<T>() +
                                    x.offset(chunk_.batch, chunk_.begin + min(token(round), chunk_.size - 1), head_)) +
           min(column(), values_ / 8 - 1);
  }

  int values_;
  Chunk chunk_;
  int head_;
};

/// One warp stores a gradient for tokens 2 lane and 2 lane + 1.
__device__ inline void store_pair(const gpu::Tensor<3>& x, Chunk chunk, int head, float2 values) {
  const int token = 2 * lane_index();
  if (token < chunk.size) x.store(x.offset(chunk.batch, chunk.begin + token, head), values.x);
  if (token + 1 < chunk.size) x.store(x.offset(chunk.batch, chunk.begin + token + 1, head), values.y);
}

/// The sum of several parts, for tokens 2 lane and 2 lane + 1.
template <int Count>
__device__ float2 total_pair(PerToken (&parts)[Count]) {
  float2 sum{};
#pragma unroll
  for (int i = 0; i < Count; ++i) sum = {sum.x + parts[i].lane_pair().x, sum.y + parts[i].lane_pair().y};
  return sum;
}

}  // namespace verglas::hopper::delta_rule
