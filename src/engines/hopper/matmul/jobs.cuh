// Which tiles a block takes, and how its warps learn of them.
#pragma once

#include "engines/hopper/matmul/arguments.cuh"
#include "engines/hopper/ptx/cluster.cuh"

namespace verglas::hopper::gemm {

/// One block's share of a tile.
struct Job : Tile {
  /// wgmma's N. It is the same in all blocks of a cluster.
  int tokens;
  int steps;
};

/// The share of block `rank` of a cluster, without its steps.
__device__ __forceinline__ Job share_of(const Tile& tile, int cluster, int rank, int unit) {
  Job job{tile};
  job.tokens = uniform(gpu::ceil_div((job.rows + cluster - 1) >> (cluster - 1), unit) * unit);
  job.begin += rank * job.tokens;
  job.rows = min(max(job.rows - rank * job.tokens, 0), job.tokens);
  return job;
}

/// Finding a job takes divisions and loads. One warp does that, ahead of the others.
class JobQueue {
 public:
  /// `followers` counts threads. Each arrives for itself, so that racecheck can follow the order of its reads.
  __device__ void init(int followers) {
    unrolled<kLength>([&](int i) {
      full_[i].init(1);
      empty_[i].init(followers);
    });
    sent_.init(1);
    received_.init(1);
    for (uint8_t& turn : turns_) turn = 0;
  }

  /// Finds this block's jobs, passes them on, and calls `run(job)` for each.
  template <class Operands, class Body>
  __device__ __forceinline__ void lead(const Arguments& args, Body run) {
    const int shift = args.cluster - 1, rank = blockIdx.x & shift;
    const uint32_t row_tiles = args.schedule.row_tiles();
    int turn = 0;
#pragma unroll 1
    for (uint32_t index = blockIdx.x >> shift; index < row_tiles * args.schedule.column_tiles();
         index = next_index(args, turn++)) {
      Job job = share_of(args.schedule.at(index, row_tiles), args.cluster, rank, Operands::kUnit);
      job.steps = uniform(job.has_sums ? gpu::ceil_div<uint32_t>(job.k_end - job.k_begin, Operands::kDepth) : 0);
      pass_on(job, turn);
      run(job);
    }
    pass_on({{}, 0, kEnd}, turn);
  }

  /// Waits for this warp's next job. Null after the last.
  __device__ __forceinline__ const Job* peek() const {
    const uint32_t turn = uniform(turns_[own_warp()]);
    full_[turn % kLength].wait(turn / kLength);
    return uniform(jobs_[turn % kLength].steps) == kEnd ? nullptr : &jobs_[turn % kLength];
  }

  /// Takes that job off the queue.
  __device__ __forceinline__ Job pop() {
    const uint32_t turn = uniform(turns_[own_warp()]);
    const Job job = jobs_[turn % kLength];
    empty_[turn % kLength].arrive();
    __syncwarp();
    if (threadIdx.x % 32 == 0) turns_[own_warp()] = turn + 1;
    __syncwarp();
    return job;
  }

 private:
  static constexpr int kLength = 4, kEnd = -1;

  // Found anew each time, or its turn's address would be spilled as the turn was.
  __device__ static uint32_t own_warp() { return gpu::forgotten_thread() / 32; }

  __device__ __forceinline__ void pass_on(const Job& job, uint32_t turn) {
    empty_[turn % kLength].wait(turn / kLength - 1);
    if (elect_one()) {
      jobs_[turn % kLength] = job;
      full_[turn % kLength].arrive();
    }
    __syncwarp();
  }

  // Tiles differ in their work, so a cluster claims its next when it is ready for it. Its first block tells the other.
  __device__ __forceinline__ uint32_t next_index(const Arguments& args, int turn) {
    const uint32_t clusters = gridDim.x >> (args.cluster - 1);
    const bool is_first_lane = threadIdx.x % 32 == 0;
    if ((blockIdx.x & (args.cluster - 1)) != 0) {
      if (is_first_lane) sent_.arrive_expecting(sizeof(message_));
      sent_.wait(turn);
      const uint32_t told = uniform(message_);
      arrive_at(address_in_block(&received_, 0), is_first_lane);
      return told;
    }
    const uint32_t claimed = clusters + uniform(is_first_lane ? args.schedule.claim() : 0);
    if (args.cluster == 1) return claimed;
    received_.wait(turn - 1);
    // No lane may still be waiting when the next phase ends.
    __syncwarp();
    if (is_first_lane) send_to_block(message_, claimed, sent_, 1);
    return claimed;
  }

  Job jobs_[kLength];
  Barrier full_[kLength], empty_[kLength], sent_, received_;
  uint32_t message_;
  // By warp. In registers an epilogue would spill them, and their reload would wait behind all its stores.
  uint8_t turns_[kThreads / 32];
  static_assert(256 % (2 * kLength) == 0, "a turn must wrap at an even lap");
};

}  // namespace verglas::hopper::gemm
