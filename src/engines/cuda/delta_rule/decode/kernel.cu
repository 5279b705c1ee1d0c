// Decode with a tile of one state in each block's registers, read once and written once. With S not yet decayed:
//
//   u = w * v - S' (decay * b * k)      o = S' (decay * q) + (k . q) u      S <- diag(decay) S + k u'
//
// So one pass gives both products. The norms of q and k scale their results, which spares a barrier.
#include "device/launch.cuh"
#include "engines/cuda/delta_rule/decode/patch.cuh"
#include "engines/cuda/delta_rule/decode/sources.cuh"

namespace verglas::cuda_engine::delta_rule::decode {
namespace {

__device__ void put(const Floats& x, const Place& at, const Task& task, int token, float value) {
  if (at.has_value() && x) x.store(x.at(task.batch, token, at.head, at.column()), value);
}

__device__ void clear(const Arguments& a, const Place& at, const Task& task) {
#pragma unroll 1
  for (int token = task.begin; token < task.end; ++token)
    put(a.o, at, task, token, 0), put(a.norm.y, at, task, token, 0);
}

__device__ float total(const float* four) {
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
    const float sum = gpu::lane_sum(o * o);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  }

  __device__ float inverse_rms(const Arguments& a) const {
    float sum = 0;
    unrolled<DeltaRule::kMaxHeadSize / 32>([&](int warp) { sum += 32 * warp < a.values ? of_warp[warp] : 0; });
    return rsqrtf(fmaf(sum, a.norm.inverse_width, a.norm.eps));
  }
};

// Where the state goes after a token: a draft's slot, the sequence's own at the end, or nowhere.
__device__ int slot_after(const Arguments& a, const Place& at, const Task& task, int token) {
  if (!a.accepted) return token + 1 >= task.end ? task.slot : -1;
  const int draft = token - task.begin;
  return draft < min(a.drafts, task.end - task.begin) ? a.slot(a.state_indices.fetch<Via::l1>(at.sequence, draft, 0))
                                                      : -1;
}

// One thread's part of the recurrence, over all tokens of a sequence.
template <class Patch, class Source>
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
      step(a, token);
      if (token + 1 == task_.end) return source_.close(a, at_, task_, true);
      // The loop mostly runs once, so no address is worth a register throughout it.
      gpu::make_opaque(at_.thread, at_.head), state_.make_place_opaque();
      aim(a, token + 1);
      fetch_token(a);
      __syncthreads();
    }
  }

  /// For an empty sequence.
  __device__ void pass_on(const Arguments& a) {
    state_.unpack();
    state_.store(a.final, slot_after(a, at_, task_, task_.begin), at_);
    source_.unpack(a);
    source_.close(a, at_, task_, false);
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

  __device__ void step(const Arguments& a, int token) {
    __shared__ Vectors vectors;
    __shared__ Squares squares;
    extern __shared__ float4 dynamic[];
    auto* sums = reinterpret_cast<float*>(dynamic);
    const bool is_first = token == task_.begin, solves = at_.warp_has_values(), normalises = solves && a.norm.y;

    const Qkv x = source_.arrive(a, at_, is_first);
    if (at_.warp_has_keys()) gates_.share_keys(a, x.q, x.k, vectors);
    const Column column = solves ? gates_.column(a, x.v) : Column{};
    if (is_first) state_.unpack();
    __syncthreads();
    state_.read(vectors, sums, at_.columns);
    __syncthreads();
    float o = solves ? solve<Patch>(a, at_, column.z, sums, vectors) : 0;
    // The norm sees o as it would have been stored.
    if (normalises) squares.add(o = a.norm.y.rounded(o));
    __syncthreads();
    state_.update(vectors);
    state_.store(a.final, slot_after(a, at_, task_, token), at_);
    put(a.o, at_, task_, token, o);
    if (normalises) put(a.norm.y, at_, task_, token, o * squares.inverse_rms(a) * column.factor);
  }

  Place at_;
  Task task_;
  Patch state_;
  Source source_;
  Gates gates_;
};

// With programmatic dependent launch, a block computes its addresses while the previous kernel still runs, from the
// indices as they are then. That kernel may yet change them, so the block reads them again after issuing its loads,
// which any indices keep within bounds. Blocks after the first wave start too late to gain from that, and read them
// once.
template <class Patch, class Source>
__global__ void __launch_bounds__(Source::kThreads)
    decode_tiles(const gpu::Screen screen, const __grid_constant__ Arguments a,
                 const __grid_constant__ gpu::SequenceCheck check) {
  const Place at(a);
  const bool is_guessing = blockIdx.x < a.tiling.first_wave || !a.has_indices;
  if (!is_guessing) gpu::await_previous_kernel();
  Task task = is_guessing ? find_task<Via::l2>(a, at.sequence) : find_task<Via::l1>(a, at.sequence);
  bool found = false;
#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    Recurrence<Patch, Source> recurrence(a, at, task);
    if (a.tiling.prefetches && task.has_work()) recurrence.prefetch(a);
    if (is_first) gpu::await_previous_kernel();
    // The last warp has the least to do before the first barrier, and until the loads it has registers to spare.
    if (is_first && threadIdx.x + 32 >= blockDim.x)
      found = gpu::finds_fault(screen, check, at.sequence, threadIdx.x % 32, 32);
    recurrence.fetch(a);
    if (is_first && is_guessing && a.has_indices) {
      const Task guess = task;
      task = find_task<Via::l1>(a, at.sequence);
      if (task != guess) continue;
    }
    task.slot < 0 ? clear(a, at, task) : task.has_work() ? recurrence.run(a) : recurrence.pass_on(a);
    break;
  }
  gpu::finish_check(screen, check, found);
}

template <class Patch>
void launch_with(const Call& call, const Arguments& a, const gpu::DecodeCheck& check) {
  const gpu::Grid grid{.blocks = dim3((a.sequences + (a.cu_seqlens ? 2 : 0)) * a.heads * a.tiling.slices),
                       .threads = a.tiling.threads,
                       .shared_bytes = Patch::parts(a) * 2 * a.tiling.columns * int{sizeof(float)},
                       .cluster = a.tiling.convolves ? a.k_group : 1,
                       .starts_early = true};
  gpu::launch(a.tiling.convolves ? decode_tiles<Patch, Convolved> : decode_tiles<Patch, Given>, grid, call,
              check.screen, a, check.sequences);
}

}  // namespace

void launch(const Call& call, const Arguments& a, const gpu::DecodeCheck& check) {
  const auto launch_for = [&]<class T>(T) {
    a.v_first ? launch_with<Patch<T, true>>(call, a, check) : launch_with<Patch<T, false>>(call, a, check);
  };
  a.state_dtype == DType::float32 ? launch_for(float{}) : launch_for(gpu::bf16{});
}

}  // namespace verglas::cuda_engine::delta_rule::decode
