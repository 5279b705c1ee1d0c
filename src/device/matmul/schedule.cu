#include "device/block_scan.cuh"
#include "device/index_check.cuh"
#include "device/launch.cuh"
#include "device/matmul/schedule.cuh"
#include "device/matmul/tile_check.h"

namespace verglas::matmul {
namespace {

// A block has a thread for each expert. Every warp runs the scans, so more would only take longer.
constexpr int kLeastThreads = 128, kMostThreads = kMaxExperts;

// The longest chain writes the GEMM, the GLU's and the Hadamard transform's results, data and scales.
using Check = gpu::IndexCheck<5>;
struct NoCheck {};

__device__ __noinline__ bool has_bad_address(const rules::Rules& rules, int expert) {
  const auto breaks = [&](const rules::Addresses& x) {
    return expert < x.count() && static_cast<bool>(x.check(expert));
  };
  return breaks(rules.data) || breaks(rules.scales);
}

// With no tiles the GEMM neither writes over the NaN nor follows a bad address.
__device__ void fail(const TileTable& table, const Check& check) {
  if (const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; index < table.capacity)
    table.tiles[index] = {};
  if (blockIdx.x != 0) return;
  if (threadIdx.x == 0) *table.counts = {};
  gpu::fail_call(check);
}

template <class AnyCheck>
__global__ void __launch_bounds__(kMostThreads)
    find_tiles(TileTable table, ExpertRows rows, bool with_rest, bool has_addresses, gpu::Tensor<1> padded_offsets,
               const __grid_constant__ AnyCheck check) {
  // Entry e is where expert e starts, in rows and in tiles.
  __shared__ int64_t row_starts[kMostThreads + 1], tile_starts[kMostThreads + 1], totals[2][32];
  const int e = threadIdx.x, experts = rows.experts;
  gpu::await_previous_kernel();
  if (e == 0) row_starts[0] = tile_starts[0] = 0;
  const int64_t offset = e >= experts ? 0 : rows.offsets ? rows.offsets.index_at(e) : rows.rows;
  // The running maximum keeps experts apart even if the offsets fall.
  const int64_t highest =
      gpu::block_scan(gpu::clamp(offset, 0, rows.rows), totals[0], [](int64_t a, int64_t b) { return max(a, b); });
  row_starts[e + 1] = highest;
  if constexpr (std::is_same_v<AnyCheck, Check>) {
    const bool is_bad =
        e < experts && (rules::Offsets{.end = rows.rows}.judge(highest, offset) != rules::Broken::nothing ||
                        (has_addresses && has_bad_address(check.rules, e)));
    if (__builtin_expect(__syncthreads_or(is_bad), 0) != 0) return fail(table, check);
  } else {
    __syncthreads();
  }
  tile_starts[e + 1] = gpu::block_scan(table.tiling.count(row_starts[e + 1] - row_starts[e]), totals[1],
                                       [](int64_t a, int64_t b) { return a + b; });
  __syncthreads();

  const int64_t count = tile_starts[experts] + (with_rest ? table.tiling.count(rows.rows - row_starts[experts]) : 0);
  if (blockIdx.x == 0 && e == 0)
    *table.counts = {static_cast<uint32_t>(count), static_cast<uint32_t>(tile_starts[experts])};
  if (blockIdx.x == 0 && padded_offsets && e < experts) {
    const int64_t end = tile_starts[e + 1] * table.tiling.most, at = padded_offsets.offset(e);
    if (padded_offsets.dtype == DType::int32) {
      padded_offsets.as<int32_t>()[at] = end;
    } else {
      padded_offsets.as<int64_t>()[at] = end;
    }
  }

  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= table.capacity) return;
  int owner = 0;
  for (int step = blockDim.x; step > 0; step /= 2) {
    if (owner + step <= experts && tile_starts[owner + step] <= index) owner += step;
  }
  const bool is_rest = owner == experts;
  if (index >= count) {
    table.tiles[index] = {};
    return;
  }
  const int64_t begin = row_starts[owner], end = is_rest ? rows.rows : row_starts[owner + 1],
                first = tile_starts[owner];
  table.tiles[index] = table.tiling.tile(is_rest ? RowTile::kNoExpert : owner, begin, end, index - first);
  table.bands[index] = table.tiling.band(first, table.tiling.count(end - begin), index - first);
}

__global__ void clear_counts(TileTable table) {
  gpu::await_previous_kernel();
  *table.counts = {};
}

}  // namespace

void launch_tile_table(const TileTable& table, const Work& work, int64_t rows, const Call& call) {
  const int threads = std::max<int>(kLeastThreads, std::bit_ceil<unsigned>(work.experts()));
  const dim3 blocks(std::max<int64_t>(1, blocks_of(table.capacity, threads)));
  const auto launch_with = [&]<class AnyCheck>(const AnyCheck& check) {
    gpu::launch(find_tiles<AnyCheck>, {.blocks = blocks, .threads = threads, .starts_early = true}, call, table,
                ExpertRows(work.offsets, rows), work.axis == Axis::features, work.gemm && work.gemm->b.has_pointers,
                gpu::Tensor<1>(work.padded_offsets), check);
  };
  if (!work.gemm || !work.offsets) return launch_with(NoCheck{});
  const gpu::PlannedCheck planned(call.nodes());
  if (!planned) return launch_with(NoCheck{});
  Check check;
  planned.bind(call, check);
  // Otherwise a later kernel reports and poisons, and this one only keeps the GEMM from running.
  if (!is_checked_by_tile_table(work)) check.record = nullptr, check.written_count = 0;
  launch_with(check);
}

void launch_empty_tile_table(const TileTable& table, const Call& call) {
  gpu::launch(clear_counts, {.blocks = 1, .threads = 1, .starts_early = true}, call, table);
}

}  // namespace verglas::matmul
