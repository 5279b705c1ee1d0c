// The kernels that read and write states. One thread does both for its channels, so a pool is safely updated in place.
#pragma once

#include "device/decode_check.cuh"
#include "engines/cuda/conv/packing.cuh"
#include "ops/draft_tree.h"
#include "ops/slot_checkpoints.h"

namespace verglas::cuda_engine::convolution {

struct ForwardStates {
  Packing packing;
  Filter filter;
  Tensor<3> x, y, before, after;
  Tensor<1> cache_seqlens;

  __device__ conv::Columns columns(int64_t n, int64_t tokens, bool resumes) const {
    const Sizes& s = packing.sizes;
    if (cache_seqlens) return conv::Columns::ring(s, tokens, cache_seqlens.index_at(n), resumes);
    if (!packing.slots.speculative()) return conv::Columns::shifting(s, tokens);
    return conv::Columns::speculative(s, tokens, packing.slots.accepted(n, s.most_accepted()),
                                      packing.slots.has_drafts(n));
  }

  /// Whether sequence n has no output and leaves its state as it is, as the empty rows of a server's batch do.
  __device__ bool is_idle(int64_t n) const {
    const gpu::Sequence tokens = packing.sequence(n);
    const bool keeps_state = before.data == after.data && packing.slots.resumes(n) && !packing.slots.has_drafts(n);
    return packing.slots.slot(n) == gpu::Slots::kPadding || (tokens.begin == tokens.end && keeps_state);
  }
};

struct DraftWindows {
  DraftTree tree;
  Tensor<4> states;
};

struct BackwardStates {
  Packing packing;
  Tensor<3> initial, d_initial, d_final;
  /// The parts that these kernels write, after the main kernel's.
  int64_t first_part, parts;
  /// [parts, W-1, C].
  float* dz;
};

/// A decode kernel checks the indices even if there are no channels.
inline int64_t blocks_per_task(int64_t threads) { return std::max<int64_t>(ceil_div(threads, kThreads), 1); }

/// Before any kernel that updates the pool.
void store_checkpoints(const Call& call, const ForwardStates& a, const SlotCheckpoints& checkpoints);

enum class Walk : uint8_t {
  /// The whole op.
  all_tokens,
  /// After a forward main kernel: redoes the outputs that see a state, and stores the final states.
  ends,
};

/// With one thread for each sequence and channel.
void walk_any(const Call& call, const ForwardStates& a, const DraftWindows& drafts, Walk walk,
              const gpu::DecodeCheck& check);

/// Whether `walk_vectorised`, which does the same with a vector of channels for each thread, applies.
bool can_walk_vectorised(const CausalConv1d& op, const CausalConv1d::Inputs<Operand>& in,
                         const CausalConv1d::Outputs<Operand>& out);
void walk_vectorised(const Call& call, const ForwardStates& a, Walk walk, const gpu::DecodeCheck& check);

/// A block of `Walk::ends` takes up to a sequence for each lane, so that idle ones cost no block.
inline gpu::Grid grid_of_walk(const Packing& packing, Walk walk, int64_t blocks_each) {
  constexpr int64_t kEnoughBlocks = 1024;
  const int64_t states = packing.sizes.states;
  const int64_t ends = std::max(std::min(states, ceil_div(kEnoughBlocks, blocks_each)), ceil_div(states, 32));
  gpu::Grid grid = grid_of((walk == Walk::ends ? ends : packing.decode_tasks()) * blocks_each * kThreads);
  grid.starts_early = true;
  return grid;
}

/// For `Walk::ends`: calls `visit(n)` for each of the block's sequences that is not idle. The whole warp calls this.
template <class Visit>
__device__ __forceinline__ void each_busy_sequence(const ForwardStates& a, unsigned blocks_each, const Visit& visit) {
  const auto of_lane = [&](int lane) { return blockIdx.x / blocks_each + int64_t{lane} * (gridDim.x / blocks_each); };
  const int64_t own = of_lane(threadIdx.x % 32);
  unsigned busy = __ballot_sync(gpu::kAllLanes, own < a.packing.sizes.states && !a.is_idle(own));
#pragma unroll 1
  for (; busy != 0; busy &= busy - 1) visit(of_lane(__ffs(busy) - 1));
}

/// After a backward main kernel that left out the outputs which see a state: adds their gradients and the final
/// state's.
void carry_gradients(const Call& call, const BackwardArguments& main_kernel, const BackwardStates& a);

}  // namespace verglas::cuda_engine::convolution
