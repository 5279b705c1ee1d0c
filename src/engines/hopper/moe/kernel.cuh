// One of the two passes of a mixture-of-experts layer for few tokens. The up pass is the first GEMM with its
// activation, and the down pass is the second with the weighted sum. Both sort the router's top-k choices themselves.
//
// A and B are swapped: a strip of 16 rows of the weights is the A of `mma.sync`, and up to eight tokens of one expert
// are its N. There is little to multiply, so all warps do the same work, and hardly wait for each other:
//
//   the block   takes an even share of all strips, and stages the rows of x that those need (tokens.cuh)
//   a group     of 1 to 16 warps takes one strip at a time, and divides its K (split-K)
//   a warp      streams its k-tiles through stages of its own (weights.cuh), and dequantises them in registers
//
// A block has half of an SM's registers and, unless K is long, half of its shared memory. So the down pass sorts, and
// loads its first weights, while the up pass still runs.
#pragma once

#include "device/launch.cuh"
#include "engines/hopper/moe/output.cuh"
#include "engines/hopper/moe/tokens.cuh"
#include "engines/hopper/moe/weighted_sum.cuh"
#include "engines/hopper/moe/weights.cuh"

namespace verglas::hopper::few_tokens {

/// One warp's mainloop.
template <Unpacking U, class T, bool Quantizes>
class Multiplier {
  using Weights = gemm::Dequantizer<U, T>;

 public:
  using Tokens = StagedTokens<T, Weights::kEights, Quantizes>;

  /// Starts the first loads.
  __device__ __forceinline__ Multiplier(const Params& a, Shared& shared, const Share& share, int warp)
      : a_(a),
        shared_(shared),
        group_(a.partition, warp),
        tile_(share.begin.after(a.partition, group_.index)),
        end_(share.end),
        stage_(warp * sizeof shared.stages[0][0]),
        loader_(a, shared.routing, tile_, end_, group_.member) {
    loader_.request(a, shared.routing, stage());
    if (tile_ < end_) start_scales(tile_), request_scales();
    loader_.request(a, shared.routing, stage() + kStageBytes);
  }

  /// Takes the group's work tiles in a batch: the row tiles whose rows of x are staged together.
  __device__ __forceinline__ void run(const Batch& batch) {
#pragma unroll 1
    while (tile_ < end_ && tile_.row_tile() < batch.end_tile) {
      const WorkTile own = tile_;
      tile_ = own.after(a_.partition, a_.partition.groups);
      const Routing::Tile rows = shared_.routing.tile(own.row_tile());
      if (a_.bias) prefetch_biases(rows.expert, own.strip());
      Run<4> acc = multiply(rows.begin - batch.begin, rows.rows);
      if (add_members(a_.partition, shared_, group_, acc))
        finish_strip<T>(a_, acc, rows, own.strip(), shared_.factors + rows.begin - batch.begin);
    }
  }

 private:
  static_assert(kStages == 2);
  static constexpr uint32_t kStageBytes = sizeof(Shared::stages) / kStages;

  __device__ uint32_t stage() const { return shared_address(shared_.stages) + stage_; }

  __device__ __forceinline__ void start_scales(WorkTile tile) {
    const StripRows rows(a_, tile.strip(), threadIdx.x % 32 / 4);
    scales_.start(a_.w, a_.scale_steps, shared_.routing.tile(tile.row_tile()).expert, rows.first, rows.distance,
                  group_.member);
  }
  __device__ __forceinline__ void request_scales() { scales_.request(a_.w, a_.scale_steps, a_.partition.group_size); }

  __device__ __forceinline__ void prefetch_biases(int expert, int strip) const {
    const StripRows rows(a_, strip, threadIdx.x % 8);
    const int64_t offset = a_.bias.offset(expert, rows.first + threadIdx.x / 8 % 2 * rows.distance);
    gpu::prefetch_to_l2(a_.bias.template as<std::byte>() + offset * (a_.bias.dtype == DType::float32 ? 4 : 2));
  }

  // The last k-tile requests the first scales of the group's next work tile. A row tile with fewer than eight tokens
  // repeats its last one. `quad` and `q` are mma.sync's groupID and threadID_in_group.
  __device__ __forceinline__ Run<4> multiply(int first_row, int rows) {
    const Partition& p = a_.partition;
    const int quad = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    const auto staged = [&](int token) { return shared_.staged_rows() + (first_row + min(token, rows - 1)) * p.pitch; };
    const int weight_rows[2] = {swizzled(quad, 2 * q), swizzled(quad + 8, 2 * q)};
    Run<4> acc;
#pragma unroll 1
    for (int k_tile = group_.member; k_tile < p.k_tiles; k_tile += p.group_size, stage_ ^= kStageBytes) {
      Weights weights(a_.w, a_.scale_steps, scales_);
      if (k_tile + p.group_size >= p.k_tiles && tile_ < end_) start_scales(tile_);
      request_scales();
      gpu::cp_async_wait<kStages - 1>();
      __syncwarp();
      unrolled<2>([&](int vec) { weights.load(vec, stage(), weight_rows); });
      __syncwarp();
      loader_.request(a_, shared_.routing, stage());
      const uint32_t x = shared_address(staged(quad)) + 16 * q + k_tile * Tokens::kStagedTileBytes;
      if constexpr (Quantizes) {
        const auto scale = [&](int token) {
          return reinterpret_cast<const float*>(staged(token) + Tokens::scales_offset(p))[k_tile];
        };
        add_fp8_block(acc, weights, x, {scale(2 * q), scale(2 * q + 1)});
      } else {
        // This bias is that of the codes' exponents, and not the layer's.
        weights.with_bias_apart([&](auto is_apart) VERGLAS_INLINED {
          add_k_tile<T>(acc, x,
                        [&](int row, int eight, int j) { return weights.template pair<is_apart>(row, eight, j); });
        });
      }
    }
    return acc;
  }

  // `pair(row, eight, j)` gives the weights that multiply pair j of the lane's vector number `eight` of x. A lane has
  // `kEights` vectors of eight values in each k-tile.
  template <class Operand, class Pair>
  __device__ __forceinline__ static void add_k_tile(Run<4>& acc, uint32_t x, Pair pair) {
    unrolled<Weights::kEights>([&](int eight) {
      const uint4 b = gemm::load_shared(x + 64 * eight);
      unrolled<2>([&](int half) {
        const int j = 2 * half;
        gpu::mma_16x8x16<Operand>(acc.v,
                                  {pair(0, eight, j), pair(1, eight, j), pair(0, eight, j + 1), pair(1, eight, j + 1)},
                                  half == 0 ? b.x : b.z, half == 0 ? b.y : b.w);
      });
    });
  }

  // A k-tile is one block of both operands, so the codes are multiplied as they are, and the accumulators are scaled.
  __device__ __forceinline__ static void add_fp8_block(Run<4>& acc, const Weights& weights, uint32_t x,
                                                       const float (&x_scales)[2]) {
    Run<4> block;
    add_k_tile<gpu::fp16>(
        block, x, [&](int row, int eight, int j) { return widen_e4m3(weights.word(row, 2 * eight + j / 2), j % 2); });
    unrolled<4>([&](int i) { acc[i] += x_scales[i % 2] * float_of(weights.factor(i / 2)) * block[i]; });
  }

  const Params& a_;
  Shared& shared_;
  SplitKGroup group_;
  WorkTile tile_, end_;
  // The offset of the stage that is read next.
  uint32_t stage_;
  WeightLoader loader_;
  gemm::ScaleStream<U, T> scales_;
};

/// Brings the parameters into the constant cache while the previous kernel still runs.
__device__ __forceinline__ void prefetch_params(const Params& a, Shared& shared, int warp) {
  constexpr int kLineWords = 16, kLines = sizeof(Params) / 4 / kLineWords;
  uint32_t words = 0;
  unrolled<gpu::ceil_div(kLines, kWarps)>(
      [&](int i) { words |= reinterpret_cast<const uint32_t*>(&a)[min(warp + i * kWarps, kLines - 1) * kLineWords]; });
  // Storing them keeps the compiler from dropping the loads.
  if (threadIdx.x % 32 == 0) shared.factors[warp].choice = words;
}

template <Unpacking U, class T, bool Quantizes = false>
__global__ void __launch_bounds__(kThreads, 2) multiply_strips(const __grid_constant__ Params a) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_index();
  shared.sort.clear();
  prefetch_params(a, shared, warp);
  __syncthreads();
  // The down pass cannot start before the up pass has passed this wait, so the choices and the weights are final by
  // then. Its own wait for the up pass comes later, before it loads its tokens.
  if (a.is_up) gpu::await_previous_kernel();
  const Share share = Share::of(a.partition, shared.routing.sort(a.layer, a.partition.token_shift, shared.sort));
  Multiplier<U, T, Quantizes> multiplier(a, shared, share, warp);
  if (a.is_up) {
    clear_arrivals(a.layer);
  } else {
    gpu::await_previous_kernel();
  }
#pragma unroll 1
  for (int row_tile = share.begin.row_tile(); share.count > 0 && WorkTile(row_tile, 0) < share.end;) {
    const Batch batch(a.partition, shared.routing, row_tile, share.end);
    find_factors(a, shared, batch);
    decltype(multiplier)::Tokens::stage(a, shared, batch);
    __syncthreads();
    multiplier.run(batch);
    __syncthreads();
    row_tile = batch.end_tile;
  }
  if (a.is_up) return;
  sum_complete_tokens<T>(a, shared.routing, share);
  clear_tokens_without_experts(a.layer, shared.routing);
}

template <class T>
KernelFunction kernel_for(const Params& params) {
  using enum Unpacking;
  constexpr std::array<KernelFunction, 6> kKernels{multiply_strips<none, T>, multiply_strips<nvfp4, T>,
                                                   multiply_strips<e2m1, T>, multiply_strips<int4, T>,
                                                   multiply_strips<e4m3, T>, multiply_strips<e5m2, T>};
  return params.quantizes_x ? multiply_strips<e4m3, T, true>
                            : kKernels.at(static_cast<size_t>(gemm::unpacking_of(params.w)));
}

}  // namespace verglas::hopper::few_tokens
