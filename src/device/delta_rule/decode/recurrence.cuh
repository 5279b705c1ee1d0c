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

__device__ inline void clear(const Arguments& a, const Place& at, const Task& task) {
#pragma unroll 1
  for (int token = task.begin; token < task.end; ++token)
    put(a.o, at, task, token, 0), put(a.norm.y, at, task, token, 0);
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

// One thread's part of the recurrence, over all tokens of a sequence.
template <class Patch, class Source, class HeldTask = Task>
class Recurrence {
 public:
  /// Finds the addresses of the states and of the first token, and loads nothing.
  __device__ Recurrence(const Arguments& a, const Place& at, const Task& task) : at_(at), task_(task), state_(a, at) {
    state_.aim(a.initial, task.resumes ? task.slot : -1, at);
    if (a.tiling.prefetches || blockIdx.x >= a.tiling.first_wave) state_.prefetch(a.initial);
    source_.aim_sequence(a, at, task);
    aim(a, task.begin);
  }

  __device__ void prefetch(const Arguments& a) const {
    source_.prefetch(a, at_);
    gates_.prefetch(a, at_);
  }

  __device__ void fetch(const Arguments& a) {
    source_.fetch_sequence(a);
    if (task_.has_work()) fetch_token(a);
    state_.fetch(a.initial);
  }

  __device__ void run(const Arguments& a) {
    source_.unpack(a);
#pragma unroll 1
    for (int token = task_.begin;; ++token) {
      step(a, token, [&](const Patch& state, const Place&) {
        state.store(a, a.final, token + 1 == task_.end ? task_.slot : -1, at_);
      });
      if (token + 1 == task_.end) return source_.close(a, at_, task_, true);
      fetch_next(a, token + 1);
      __syncthreads();
    }
  }

  /// For an empty sequence: its final states are its initial ones.
  __device__ void pass_on(const Arguments& a) {
    state_.unpack(a);
    state_.store(a, a.final, task_.slot, at_);
    source_.unpack(a);
    source_.close(a, at_, task_, false);
  }

  /// Takes a token, and hands the new state to `keep`. A barrier must come before the next step.
  template <class Keep>
  __device__ void step(const Arguments& a, int token, const Keep& keep) {
    __shared__ Vectors vectors;
    __shared__ Squares squares;
    extern __shared__ float4 dynamic[];
    auto* sums = reinterpret_cast<float*>(dynamic);
    const bool is_first = token == task_.begin, solves = at_.warp_has_values(), normalises = solves && a.norm.y;

    // A thread for each key writes the token's vectors to shared memory.
    const Qkv x = source_.arrive(a, at_, is_first);
    if (at_.warp_has_keys()) gates_.share_keys(a, x.q, x.k, vectors);
    const Column column = solves ? gates_.column(a, x.v) : Column{};
    if (is_first) state_.unpack(a);
    __syncthreads();
    // Every thread multiplies its patch by two of them, which gives partial sums for each value.
    state_.read(vectors, sums, at_.columns);
    __syncthreads();
    // A thread for each value adds those up, and computes u and o.
    float o = solves ? solve<Patch>(a, at_, column.z, sums, vectors) : 0;
    // The norm sees o as it would have been stored.
    if (normalises) squares.add(o = a.norm.y.rounded(o));
    __syncthreads();
    // Every thread updates its patch.
    state_.update(vectors);
    keep(state_, at_);
    put(a.o, at_, task_, token, o);
    if (normalises) put(a.norm.y, at_, task_, token, o * squares.inverse_rms(a) * column.factor);
  }

  __device__ void fetch_next(const Arguments& a, int token) {
    // Most sequences have one token, so no address is worth a register throughout a loop.
    make_opaque(at_.thread, at_.head), state_.make_place_opaque();
    aim(a, token);
    fetch_token(a);
  }

  /// Goes on from another state, which is zero for a negative slot.
  __device__ void restart(const Arguments& a, const Lines& from, int slot) {
    state_.aim(from, slot, at_);
    state_.fetch(from);
    state_.unpack(a);
  }

 private:
  __device__ void aim(const Arguments& a, int token) {
    source_.aim_token(a, at_, task_.batch, token);
    gates_ = {};
    gates_.aim(a, at_, task_.batch, token);
  }

  __device__ void fetch_token(const Arguments& a) {
    source_.fetch_token(a, at_);
    gates_.fetch(a, at_);
  }

  Place at_;
  HeldTask task_;
  Patch state_;
  Source source_;
  Gates gates_;
};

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
