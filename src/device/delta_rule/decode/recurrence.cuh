// Decode with a tile of one state in each block's registers, read once and written once. With S not yet decayed:
//
//   u = w * v - S' (decay * b * k)      o = S' (decay * q) + (k . q) u      S <- diag(decay) S + k u'
//
// So one pass gives both products. The norms of q and k scale their results, which spares a barrier.
#pragma once

#include "device/delta_rule/decode/patch.cuh"
#include "device/delta_rule/decode/sources.cuh"
#include "device/launch.cuh"

namespace verglas::gpu::delta_rule::decode {

__device__ inline void put(const Floats& x, const Place& at, const Task& task, int token, float value) {
  if (at.has_value() && x) x.store(x.at(task.batch, token, at.head, at.column()), value);
}

__device__ inline float total(const float* four) {
  const Quad x = quad_at(four);
  return (x[0] + x[1]) + (x[2] + x[3]);
}

// Finds u and o for this thread's value, from the partial sums. Leaves the update in `vectors`, and returns o.
template <class Patch>
__device__ float solve(const Arguments& a, const Place& at, float z, const float* sums, Vectors& vectors) {
  float erased = 0, output = 0;
  const float* own = sums + min(at.thread, at.columns - 1);
  unrolled<Patch::kMostParts>([&](int part) {
    if (part < Patch::parts(a)) erased += own[2 * part * at.columns], output += own[(2 * part + 1) * at.columns];
  });
  const float k_scale = a.inverse_norm(total(vectors.products[1])), update = k_scale * (z - k_scale * erased);
  vectors.update[at.thread] = update;
  const float o =
      a.scale * a.inverse_norm(total(vectors.products[0])) * fmaf(total(vectors.products[2]), update, output);
  return at.has_value() ? o : 0;
}

// The RMS norm of a head that is all in one block. A barrier comes between the two calls.
struct Squares {
  alignas(16) float of_warp[DeltaRule::kMaxHeadSize / 32];

  __device__ void add(float o) {
    const float sum = lane_sum(o * o);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  }

  __device__ float inverse_rms(const Arguments& a) const {
    float sum = 0;
    unrolled<DeltaRule::kMaxHeadSize / 32>([&](int warp) { sum += 32 * warp < a.values ? of_warp[warp] : 0; });
    return rsqrtf(fmaf(sum, a.norm.inverse_width, a.norm.eps));
  }
};

/// A token's results for this thread's value: the delta rule's, and the norm's.
struct Results {
  float o, y;

  __device__ void store(const Arguments& a, const Place& at, const Task& task, int token) const {
    put(a.o, at, task, token, o), put(a.norm.y, at, task, token, y);
  }
};

__device__ inline void clear(const Arguments& a, const Place& at, const Task& task) {
#pragma unroll 1
  for (int token = task.begin; token < task.end; ++token) Results{}.store(a, at, task, token);
}

/// Takes a token whose `vectors` are in shared memory, and calls `store` when the state is new. `sums` is scratch.
template <class Patch, class Store>
__device__ __forceinline__ Results take_token(const Arguments& a, const Place& at, const Column& column,
                                              Vectors& vectors, float* sums, Patch& state, const Store& store) {
  __shared__ Squares squares;
  const bool solves = at.warp_has_values(), normalises = solves && a.norm.y;
  // Every thread multiplies its patch by two of the vectors, which gives partial sums for each value.
  state.read(vectors, sums, at.columns);
  __syncthreads();
  // A thread for each value adds those up, and computes u and o.
  float o = solves ? solve<Patch>(a, at, column.z, sums, vectors) : 0;
  // The norm sees o as it would have been stored.
  if (normalises) squares.add(o = a.norm.y.rounded(o));
  __syncthreads();
  // Every thread updates its patch.
  state.update(vectors);
  store();
  return {o, normalises ? o * squares.inverse_rms(a) * column.factor : 0};
}

/// Calls `use` with the type of the patches that a call's states take.
template <class Use>
void with_patch(const Shape& s, const Use& use) {
  const auto of = [&]<bool Wide>() {
    s.v_first ? use(std::type_identity<Patch<Wide, true>>{}) : use(std::type_identity<Patch<Wide, false>>{});
  };
  s.state_dtype == DType::float32 ? of.template operator()<true>() : of.template operator()<false>();
}

/// One for each tile of each task.
inline uint32_t all_blocks(const Arguments& a) {
  return (a.sequences + (a.cu_seqlens ? 2 : 0)) * a.heads * a.tiling.slices;
}

template <class Patch>
Grid grid_of(const Shape& s, uint32_t blocks) {
  return {.blocks = dim3(blocks),
          .threads = s.tiling.threads,
          .shared_bytes = Patch::parts(s) * 2 * s.tiling.columns * int{sizeof(float)},
          .starts_early = true};
}

}  // namespace verglas::gpu::delta_rule::decode
