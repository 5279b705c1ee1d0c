// The warp-specialised kernel that computes the inputs' gradients, by the equations in arguments.cuh. Its `Roles` come
// from scalar.cu or vector.cu, by the kind of gate. It is persistent: a block takes one task after another, and a task
// is one chunk of one head. Two consumer warpgroups compute, and each warp of a third has a role of its own:
//
//   load_results   loads the scans' `Results` (S, U, D and dZ) and dO, with 64 value channels in each stage
//   copy_keys      loads q, k and any vector gates, and stores the gradients that overwrite them
//   post_heads     reads a head's scalar gates and fp16 scales ahead, and queues them with its task for the consumers
//   finish_gates   adds up the consumers' terms of the scalar gates' gradients, and stores them
//
// The roles are joined to the consumers by pipelines. A `turn` is the number of a step in one of those.
#pragma once

#include "device/launch.cuh"
#include "engines/hopper/delta_rule/gradients/scales.cuh"

namespace verglas::hopper::delta_rule {

/// A barrier among the computing warps.
__device__ inline void sync_computing_warps() { named_barrier_sync(1, kGradientThreads); }

/// Visits this block's tasks in order. `heads` is the number of tasks in a chunk.
template <class Visit>
__device__ void for_each_task(const KeyInputs& in, const GradientArguments& args, unsigned heads, Visit visit) {
  for (unsigned number = blockIdx.x; number < args.chunk_count * heads; number += gridDim.x) {
    const int chunk_index = number / heads;
    const GradientTask task{in.segments.chunk_at(chunk_index), chunk_index, static_cast<int>(number % heads)};
    if (task.chunk.size > 0) visit(task);
  }
}

/// What the computing warps need to know of one value head of a task. A chunk of size 0 ends the kernel.
struct Head {
  GradientTask task;
  MatrixScales scales;
  PerToken beta, log_decay;
};

class HeadQueue {
 public:
  __device__ void init() { pipeline_.init(32, kGradientThreads); }

  /// One warp posts the heads. `beta` and `log_decay` are those of tokens 2 lane and 2 lane + 1.
  template <class T>
  __device__ void post(unsigned turn, const GradientArguments& args, const GradientTask& task, float2 beta,
                       float2 log_decay) {
    const MatrixScales scales = common_scales<T>(args, task);
    // Another engine ran the forward pass, and saved nothing. Plausible numbers would hide that mistake.
    if (*args.forward.mark != SavedChunks::kMark) beta = {NAN, NAN};
    pipeline_.producer_acquire(turn);
    Head& head = heads_[turn % kStages];
    head.beta.lane_pair() = beta;
    head.log_decay.lane_pair() = log_decay;
    if (lane_index() == 0) head.task = task, head.scales = scales;
    pipeline_.producer_commit(turn);
  }
  __device__ void post_end(unsigned turn) {
    pipeline_.producer_acquire(turn);
    if (lane_index() == 0) heads_[turn % kStages].task.chunk.size = 0;
    pipeline_.producer_commit(turn);
  }

  __device__ Head& acquire(unsigned turn) {
    pipeline_.consumer_wait(turn);
    return heads_[turn % kStages];
  }
  __device__ bool is_end(unsigned turn) { return uniform(acquire(turn).task.chunk.size) == 0; }
  __device__ void release(unsigned turn) { pipeline_.consumer_release(turn); }

 private:
  static constexpr int kStages = 2;

  Head heads_[kStages];
  Pipeline<kStages> pipeline_;
};

/// The mainloop of `copy_keys`, for one thread. Shared memory has room for the keys of `buffers` tasks, which is 1
/// or 2. `keys` has the functions `prefetch(task)`, `load(task, buffer, barrier)` and `store(task, buffer)`.
template <class Keys>
__device__ void copy_keys_of_tasks(const KeyInputs& in, const GradientArguments& args, int heads, unsigned buffers,
                                   Pipeline<2>& pipeline, const Keys& keys) {
  unsigned loaded = 0, stored = 0;
  GradientTask oldest{}, newest{};
  const auto store_oldest = [&] {
    pipeline.wait_until_released(stored);
    keys.store(oldest, stored & (buffers - 1));
    tma_commit();
    tma_wait_read<0>();
    oldest = newest;
  };
  for_each_task(in, args, heads, [&](const GradientTask& task) {
    if (loaded >= buffers) {
      if (buffers == 1) keys.prefetch(task);
      store_oldest();
      ++stored;
    }
    keys.load(task, loaded & (buffers - 1), pipeline.full[loaded]);
    if (loaded == stored) oldest = task;
    newest = task, ++loaded;
  });
#pragma unroll 1
  for (; stored < loaded; ++stored) store_oldest();
}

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

template <class Roles>
__global__ void __launch_bounds__(kGradientThreads + kWarpgroupThreads, 1)
    gradients(const __grid_constant__ KeyInputs in, const __grid_constant__ GradientArguments args) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Roles::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.init_barriers();
    fence_barrier_init();
  }
  __syncthreads();
  gpu::await_previous_kernel();

  const Roles roles{in, args, shared};
  if (const int warp = warp_index() - kGradientWarps; warp < 0) {
    setmaxnreg_inc<232>();
    roles.compute();
  } else {
    setmaxnreg_dec<40>();
    if (warp == 0 && elect_one()) roles.load_results();
    if (warp == 1 && elect_one()) roles.copy_keys();
    if (warp == 2) roles.post_heads();
    if (warp == 3) roles.finish_gates();
  }
}

template <class Roles>
void launch_gradients(const KeyInputs& in, const GradientArguments& args, int heads, const Call& call) {
  static_assert(sizeof(typename Roles::Shared) <= 227 * 1024);
  const gpu::Grid grid{.blocks = dim3(std::min(args.chunk_count * heads, in.processors)),
                       .threads = kGradientThreads + kWarpgroupThreads,
                       .shared_bytes = sizeof(typename Roles::Shared),
                       .starts_early = true};
  gpu::launch(gradients<Roles>, grid, call, in, args);
}

}  // namespace verglas::hopper::delta_rule
