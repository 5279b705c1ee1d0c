// Runs a short epilogue during the next tile's mainloop, for accumulators whose columns are tokens.
//
// Otherwise the tensor cores would wait for it. An SM stores only about 20 bytes in a cycle, so even a plain tile takes
// as long as three of its k-tiles to leave.
#pragma once

#include "engines/hopper/matmul/pipeline.cuh"

namespace verglas::hopper::gemm {

/// A unit is 16 tokens of a tile, rounded to 16 bits. This is a lane's share: four pairs of each slab.
using UnitPairs = uint32_t[2][4];

/// The first of a warp's 16 columns in its first slab.
__device__ inline int first_column(uint32_t thread) { return thread / 128 * 128 + thread / 32 % 4 * 16; }

/// Transposes a warp's part of a unit into rows of tokens.
__device__ __forceinline__ void stage_unit(const StagedRows<kColumns>& staged, uint32_t thread, const UnitPairs& unit) {
  const int offset = staged.offset(thread % 32 / 16 * 8 + thread % 8, first_column(thread) + thread / 8 % 2 * 8);
  unrolled<2>([&](int slab) { stmatrix<true>(shared_address(staged.memory) + offset + 128 * slab, unit[slab]); });
}

/// The shared memory through which units go.
template <int Tokens>
struct UnitStaging {
  /// Each holds a unit. In float32 one unit takes both.
  alignas(128) std::byte buffers[2][16 * kColumns * 2];
  RowFactors<Tokens> factors;
  /// In `PendingRows` the second warpgroup has its own.
  float second_prob[Tokens];

  __device__ StagedRows<kColumns> buffer_of(int unit) { return {buffers[unit & 1], DType::bfloat16}; }
  __device__ float* prob_of(int group) { return group == 0 ? factors.prob : second_prob; }
};

/// The units of a warpgroup that have yet to go through the epilogue. They go from the last to the first. The next one
/// is in shared memory, and those before it are in registers.
template <int Tokens>
class PendingRows {
 public:
  using Staging = UnitStaging<Tokens>;

  /// The code for any config would not fit the registers that the accumulators leave, so `step_from` has its own.
  __device__ static bool takes(const Arguments& args) {
    return args.x.dtype == DType::bfloat16 &&
           EpilogueConfigs<kPlain, kSwiglu, kSwigluForTraining>::include(args.epilogue.config);
  }

  /// Whether a warpgroup has 64 gates and their values as its slabs, instead of one half of the tile. It then never
  /// waits for the other.
  __device__ static bool pairs_slabs(const Arguments& args) { return takes(args) && activates(args.epilogue); }

  /// Nothing may be pending. The units for which there is no room go at once.
  __device__ __forceinline__ void take(const UnitPairs (&units)[Tokens / 16], Staging& staging, const Epilogue& e,
                                       const WorkTile& tile, RowProbs probs) {
    const uint32_t thread = gpu::opaque_thread_index(), group = thread / 128;
    begin_ = uniform(tile.begin), rows_ = uniform(tile.rows), left_ = gpu::ceil_div(rows_, 16);
    first_column_ = uniform((2 * tile.column_tile + group) * (activates(e) ? kSlab : 2 * kSlab));
    sync_warpgroup(thread);
    staging.prob_of(group)[thread % 128] = probs.first;
    if (thread % 128 < Tokens - 128) staging.prob_of(group)[128 + thread % 128] = probs.second;
    stage_next<0>(units, staging, thread);
#pragma unroll 1
    while (left_ > kHeld + 1) step_from<kHeld>(units, staging, e);
    unrolled<8 * kHeld>([&](int i) { held_[i / 8][i / 4 % 2][i % 4] = units[i / 8][i / 4 % 2][i % 4]; });
  }

  /// Finishes one unit, if one is left.
  __device__ __forceinline__ void step(Staging& staging, const Epilogue& e) {
    if (left_ > 0) step_from<0>(held_, staging, e);
  }

  __device__ __forceinline__ void drain(Staging& staging, const Epilogue& e) {
#pragma unroll 1
    while (left_ > 0) step_from<0>(held_, staging, e);
  }

 private:
  // As many as fit beside the accumulators.
  static constexpr int kHeld = 5;
  static constexpr int kSlab = 64;

  __device__ static bool activates(const Epilogue& e) { return e.glu == GluPass::forward; }
  __device__ static void sync_warpgroup(uint32_t thread) { named_barrier_sync(2 + thread / 128, kWarpgroupThreads); }

  // That unit is known to be `Least` or a later one, if there is any.
  template <int Least, int Units>
  __device__ __forceinline__ void stage_next(const UnitPairs (&units)[Units], Staging& staging, uint32_t thread) const {
    if (left_ == 0) return;
    const StagedRows<kColumns> buffer = staging.buffer_of(left_ - 1);
    with_constant<Least, Units - 1, 1>(left_ - 1, [&](auto unit) { stage_unit(buffer, thread, units[unit]); });
  }

  // A thread takes a run from each slab of one row.
  template <int Least, int Units>
  __device__ __forceinline__ void step_from(const UnitPairs (&units)[Units], Staging& staging, const Epilogue& e) {
    const uint32_t thread = gpu::opaque_thread_index(), group = thread / 128;
    const int unit = --left_, row = 16 * unit + thread % 128 / 8, within = thread % 8 * 8;
    sync_warpgroup(thread);
    uint4 runs[2];
    unrolled<2>(
        [&](int i) { runs[i] = staging.buffer_of(unit).load(thread % 128 / 8, (2 * group + i) * kSlab + within); });
    const float prob = staging.prob_of(group)[row];
    stage_next<Least>(units, staging, thread);
    const int column = first_column_ + within, width = static_cast<int>(e.width);
    const auto store = [&](const Matrix& m, int distance, const uint4& bits) {
      const bool exists = row < rows_ && column < width && column + distance < static_cast<int>(m.columns);
      gpu::store_if(exists, m.data + (begin_ + row) * m.row_stride + 2 * int64_t{column + distance}, bits);
    };
    if (e.copy) unrolled<2>([&](int i) { store(e.copy, i * (activates(e) ? width : kSlab), runs[i]); });
    if (activates(e)) store(e.activated, 0, swiglu(e, runs, prob));
  }

  __device__ __forceinline__ static uint4 swiglu(const Epilogue& e, const uint4 (&runs)[2], float prob) {
    const auto values_of = [&](int k) { return unpack_run<8>(DType::bfloat16, [&](int /*vec*/) { return runs[k]; }); };
    Run<8> y;
    activate_run<StaticConfig<kSwiglu>>(e.options, values_of(0), values_of(1),
                                        [&](int i, const Activated<float>& a) { y[i] = prob * a.y; });
    uint4 result;
    pack_run(DType::bfloat16, y, [&](int /*vec*/, uint4 bits) { result = bits; });
    return result;
  }

  UnitPairs held_[kHeld] = {};
  int left_ = 0;
  // The tile's rows, and the warpgroup's first column of the last result.
  int begin_ = 0, rows_ = 0, first_column_ = 0;
};

template <class Mainloop>
concept HasPendingRows = requires(Mainloop mainloop) { mainloop.pending; };

}  // namespace verglas::hopper::gemm
