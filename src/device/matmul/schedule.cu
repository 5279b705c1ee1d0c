#include "device/block_scan.cuh"
#include "device/launch.cuh"
#include "device/matmul/schedule.cuh"

namespace verglas::matmul {
namespace {

constexpr int kThreads = kMaxExperts;

__global__ void __launch_bounds__(kThreads)
    find_tiles(TileTable table, ExpertRows rows, bool with_rest, gpu::Tensor<1> padded_offsets) {
  // Entry e is where expert e starts, in rows and in tiles.
  __shared__ int64_t row_starts[kThreads + 1], tile_starts[kThreads + 1], totals[2][32];
  const int e = threadIdx.x, experts = rows.experts;
  gpu::await_previous_kernel();
  if (e == 0) row_starts[0] = tile_starts[0] = 0;
  // The running maximum keeps experts apart even if the offsets fall.
  row_starts[e + 1] =
      gpu::block_scan(e < experts ? rows.end(e) : 0, totals[0], [](int64_t a, int64_t b) { return max(a, b); });
  __syncthreads();
  tile_starts[e + 1] = gpu::block_scan(table.tiling.count(row_starts[e + 1] - row_starts[e]), totals[1],
                                       [](int64_t a, int64_t b) { return a + b; });
  __syncthreads();

  const int64_t count = tile_starts[experts] + (with_rest ? table.tiling.count(rows.rows - row_starts[experts]) : 0);
  if (blockIdx.x == 0 && e == 0) table.count[0] = count, table.count[1] = 0;
  if (blockIdx.x == 0 && padded_offsets && e < experts) {
    const int64_t end = tile_starts[e + 1] * table.tiling.most, at = padded_offsets.offset(e);
    if (padded_offsets.dtype == DType::int32) {
      padded_offsets.as<int32_t>()[at] = end;
    } else {
      padded_offsets.as<int64_t>()[at] = end;
    }
  }

  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= table.capacity) return;
  int owner = 0;
  for (int step = kThreads; step > 0; step /= 2) {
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
  table.count[0] = table.count[1] = 0;
}

}  // namespace

void launch_tile_table(const TileTable& table, const Work& work, int64_t rows, const Call& call) {
  const dim3 blocks(std::max<int64_t>(1, blocks_of(table.capacity, kThreads)));
  gpu::launch(find_tiles, {.blocks = blocks, .threads = kThreads, .starts_early = true}, call, table,
              ExpertRows(work.offsets, rows), work.axis == Axis::features, gpu::Tensor<1>(work.padded_offsets));
}

void launch_empty_tile_table(const TileTable& table, const Call& call) {
  gpu::launch(clear_counts, {.blocks = 1, .threads = 1, .starts_early = true}, call, table);
}

}  // namespace verglas::matmul
