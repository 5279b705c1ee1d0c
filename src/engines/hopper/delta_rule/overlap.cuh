// How a prepare kernel shares out the chunks, and how it can run beside the scan.
//
// A scan of few heads leaves most SMs idle. The prepare kernel then takes only those, and the scan starts at once, by
// programmatic dependent launch. It waits for a flag for each chunk, instead of for the whole kernel. The prepare
// kernel waits for nothing of the scan's, and all its blocks are running before the scan starts. So the pair cannot
// deadlock, and it is also right when a profiler or a debugger runs one kernel after the other.
//
// If the idle SMs could not keep up with the scan, an earlier launch on all SMs gives them a head start.
#pragma once

#include "device/launch.cuh"
#include "engines/hopper/delta_rule/inputs.cuh"

namespace verglas::hopper::delta_rule {

/// One flag for each place in the array of prepared chunks. Without flags the kernels do not overlap.
struct ReadyFlags {
  uint32_t* flags = nullptr;

  __host__ __device__ explicit operator bool() const { return flags != nullptr; }

  /// One thread calls this, after a barrier with all that wrote the chunk.
  __device__ void set(int place) const {
    asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flags + place) : "memory");
  }
  __device__ bool is_set(int place) const {
    uint32_t flag;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(flag) : "l"(flags + place) : "memory");
    return flag != 0;
  }
  /// It comes between a flag and the bulk copies that write or read its chunk.
  __device__ static void fence() { cuda::ptx::fence_proxy_async(cuda::ptx::space_global); }
};

/// One chunk of one value head. The chunk is empty if its index is unused.
struct Turn {
  Chunk chunk;
  /// `place` is the index in the array of prepared chunks.
  int head, place;
};

/// One warpgroup of a prepare kernel. Without overlap it is a whole block, and takes one turn. With overlap each block
/// holds an SM to the end, and its warpgroups take turns in the order in which the scans need the chunks.
template <bool Overlaps>
struct Worker {
  int group = Overlaps ? warp_index() / kFragments : 0, warp = warp_index() % kFragments;

  __device__ int barrier() const { return 1 + group; }
  __device__ void sync() const { named_barrier_sync(barrier(), kWarpgroupThreads); }
  __device__ bool is_elected(int of_warp) const { return warp == of_warp && elect_one(); }

  /// Neighbouring turns go to different SMs, so that the first chunks are ready soonest.
  __device__ unsigned first_turn() const { return group * gridDim.x + blockIdx.x; }
  __device__ static unsigned count() { return gridDim.x * (blockDim.x / kWarpgroupThreads); }
};

struct PrepareWork {
  int chunk_count;
  /// The rest is for overlap.
  ReadyFlags ready{};
  /// The SMs to take, and the most warpgroups on each. With more, each chunk takes longer.
  int processors = 0, groups = 1;
  /// The chunk indices are those of this many sequences of one length.
  int sequences = 1;
  bool reverse = false;
  /// The chunks of the head start. With flags a launch takes the rest, and without them only these, if there are any.
  int head_start = 0;

  /// `bytes` is the shared memory of one warpgroup.
  gpu::Grid grid(int heads, int most_groups, int bytes) const {
    if (!ready) return {.blocks = dim3(end() * heads), .shared_bytes = bytes, .starts_early = true};
    constexpr int kMostBytes = 227 * 1024;
    const int used = std::min({groups, most_groups, kMostBytes / bytes});
    // With over half of the shared memory, no two blocks land on one SM.
    return {.blocks = dim3(processors),
            .threads = used * kWarpgroupThreads,
            .shared_bytes = std::max(used * bytes, kMostBytes / 2 + 1024),
            .starts_early = true};
  }

  __device__ unsigned turns(const KeyInputs& in) const { return end() * in.v_heads; }
  template <bool Overlaps>
  __device__ unsigned first_turn(const KeyInputs& in, Worker<Overlaps> worker) const {
    return worker.first_turn() + (Overlaps ? head_start * in.v_heads : 0);
  }

  template <bool Overlaps>
  __device__ Turn at(const KeyInputs& in, unsigned turn) const {
    const int index = Overlaps || head_start > 0 ? chunk_index(turn / in.v_heads) : turn / in.v_heads,
              head = turn % in.v_heads;
    return {in.segments.chunk_at(index), head, index * in.v_heads + head};
  }

  /// In place of `await_previous_kernel`. The flags are reset before the scan may start.
  template <bool Overlaps>
  __device__ void start(const KeyInputs& in, Worker<Overlaps> worker) const {
    cudaGridDependencySynchronize();
    if constexpr (Overlaps) {
      for (unsigned turn = worker.first_turn() + threadIdx.x % kWarpgroupThreads * worker.count(); turn < turns(in);
           turn += kWarpgroupThreads * worker.count())
        ready.flags[chunk_index(turn / in.v_heads) * in.v_heads + turn % in.v_heads] =
            turn / in.v_heads < head_start ? 1 : 0;
      __threadfence();
      __syncthreads();
    }
    gpu::let_next_kernel_start();
  }

 private:
  __host__ __device__ int end() const { return !ready && head_start > 0 ? head_start : chunk_count; }
  __device__ int chunk_index(unsigned number) const {
    const unsigned index = number % sequences * (chunk_count / sequences) + number / sequences;
    return reverse ? chunk_count - 1 - index : index;
  }
};

}  // namespace verglas::hopper::delta_rule
