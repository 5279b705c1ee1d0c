// What both gradient kernels do with the operands that are as wide as V.
#pragma once

#include "engines/hopper/delta_rule/gradients/arguments.cuh"
#include "engines/hopper/tile/fragments.cuh"

namespace verglas::hopper::delta_rule {

/// One chunk and value head, in shared memory.
struct ScanResults {
  SmemTile d_o[kHeadTiles], d_z[kHeadTiles], u[kHeadTiles];
  ChunkState state, d_state;
  /// In float16 only.
  ChunkScales scales, d_scales;

  /// One thread calls this. It arrives at `done`.
  __device__ void start_loading(const GradientArguments& args, Chunk chunk, int head, int64_t place, Barrier& done) {
    done.arrive_expecting(offsetof(ScanResults, scales) + (args.scales != nullptr ? 2 * sizeof scales : 0));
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
    for (const ChunkMap* map : {&args.d_o, &args.d_z, &args.u}) map->prefetch(chunk, head, kHeadTiles);
    bulk_prefetch_to_l2(args.states + place, sizeof(ChunkState));
    bulk_prefetch_to_l2(args.d_states + place, sizeof(ChunkState));
  }

  /// Starts dO U' in warpgroup 0, and dZ U' in warpgroup 1.
  template <class T>
  __device__ void start_scores(Accumulators& scores, int group) const {
    wgmma_fence();
    multiply_by_transpose<T>(scores, group == 0 ? d_o : d_z, u);
    wgmma_commit();
  }

  /// Starts X Z' for one tile of the keys, where Z is a state; or its transpose.
  template <class T, bool Transposed = false>
  __device__ static void start_mma(Accumulators& acc, const SmemTile* x, const ChunkState& z, int tile) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kHeadFragments; ++step) {
      if constexpr (Transposed) {
        wgmma<T>(acc, across_rows(&z, step, tile), along_rows(x, step), step > 0);
      } else {
        wgmma<T>(acc, along_rows(x, step), across_rows(&z, step, tile), step > 0);
      }
    }
    wgmma_commit();
  }

  /// sum_over_V(S * D) for the lane's two keys of block `key_fragment`.
  template <class T>
  __device__ LaneRows state_products(int key_fragment) const {
    Fragment s, d;
    return row_sums<kHeadFragments>([&](int j, int e) {
      if (e == 0) state.load_transposed(s, j, key_fragment), d_state.load_transposed(d, j, key_fragment);
      return element<T>(s, e) * element<T>(d, e);
    });
  }
};

/// A thread's share of a chunk that is as wide as V: 8 channels of each of 4 tokens.
template <class T>
class ValueVectors {
 public:
  static constexpr int kPerToken = kHead / 8, kPasses = kChunk * kPerToken / kGradientThreads;

  __device__ ValueVectors(const GradientArguments& args, Chunk chunk, int head)
      : values_(args.values), chunk_(chunk), head_(head) {}

  __device__ static int column() { return threadIdx.x % kPerToken; }
  __device__ static int token(int pass) { return threadIdx.x / kPerToken + pass * (kChunk / kPasses); }

  /// Past the end, a real token's values stand in, so that nothing waits for the load here.
  __device__ uint4 fetch(const gpu::Tensor<4>& x, int pass) const { return __ldcs(vec(x, pass)); }

  __device__ static void widen(Values& x, uint4 vec) {
    const Fragment fragment = {vec.x, vec.y, vec.z, vec.w};
    assign(x, [&](int e) { return element<T>(fragment, e); });
  }

  __device__ static void read(Values& x, const SmemTile* tiles, int pass) {
    widen(x, *reinterpret_cast<const uint4*>(tiles[column() / 8].bytes + swizzled(token(pass), column())));
  }

  template <class Value>
  __device__ void store(const gpu::Tensor<4>& x, int pass, Value value) const {
    Fragment fragment;
    round_fragment<T>(fragment, value);
    if (token(pass) < chunk_.size && 8 * column() < values_)
      *vec(x, pass) = {fragment[0], fragment[1], fragment[2], fragment[3]};
  }

 private:
  __device__ uint4* vec(const gpu::Tensor<4>& x, int pass) const {
    return reinterpret_cast<uint4*>(x.as<T>() +
                                    x.offset(chunk_.batch, chunk_.begin + min(token(pass), chunk_.size - 1), head_)) +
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
