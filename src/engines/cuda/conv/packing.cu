#include "engines/cuda/conv/packing.cuh"

namespace verglas::cuda_engine::convolution {
namespace {

// The first t of `begin`, `begin + direction` and so on for which `found(t)` holds, or the first outside the row.
// The whole warp searches together.
template <class Found>
__device__ int64_t find(int64_t begin, int direction, int64_t tokens, const Found& found) {
  for (;; begin += 32 * direction) {
    const int64_t t = begin + direction * static_cast<int>(threadIdx.x % 32);
    const unsigned hits = __ballot_sync(gpu::kAllLanes, t < 0 || t >= tokens || found(t));
    if (hits != 0) return begin + direction * (__ffs(hits) - 1);
  }
}

// One warp for each row. A state involves at most L tokens of either sequence, so the searches stop past that.
__global__ void find_ends(Packing p) {
  const int64_t row = blockIdx.x, tokens = p.sizes.tokens;
  const auto id = [&](int64_t t) { return p.seq_idx.index_at(row, t); };
  const auto is_used = [&](int64_t t) { return id(t) >= 0; };
  const auto leave_run = [&](int64_t from, int direction) {
    return find(from, direction, tokens,
                [&](int64_t t) { return id(t) != id(from) || (t - from) * direction > p.sizes.state_length; });
  };
  Ends ends{{row, 0, 0}, {row, 0, 0}};
  if (const int64_t first = find(0, 1, tokens, is_used); first < tokens) {
    const int64_t last = find(tokens - 1, -1, tokens, is_used);
    ends = {{row, first, leave_run(first, 1)}, {row, leave_run(last, -1) + 1, last + 1}};
  }
  if (threadIdx.x == 0) p.tables.ends[row] = ends;
}

// The last sequence that starts at or before t, if the offsets rise. The whole warp calls this with consecutive tokens,
// and first narrows the range for all of them, with a lane for each of 32 places.
__device__ int64_t sequence_of(const Packing& p, int64_t t) {
  const int lane = threadIdx.x % 32;
  int64_t low = 0, high = p.sizes.states;
  for (int64_t step = ceil_div(high, 32); high - low > 1; step = ceil_div(step, 32)) {
    const int64_t tried = low + lane * step, begin = tried < high ? p.cu_seqlens.index_at(tried) : INT64_MAX;
    const auto count_up_to = [&](int64_t token) {
      return max(__popc(__ballot_sync(gpu::kAllLanes, begin <= token)), 1);
    };
    const int first = count_up_to(t - lane), last = count_up_to(t - lane + 31);
    high = min(high, low + last * step), low += (first - 1) * step;
    if (first != last) break;
  }
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (p.cu_seqlens.index_at(middle) <= t ? low : high) = middle;
  }
  return low;
}

__device__ int reach_of(const Packing& p, int64_t n, int64_t row, int64_t t, bool skip_heads) {
  if (p.sizes.states == 0) return Reach::kNone;
  const gpu::Sequence sequence = p.sequence(n);
  if (t < sequence.begin || t >= sequence.end || p.slots.slot(n) == gpu::Slots::kPadding) return Reach::kNone;
  const int64_t most = p.sizes.width - 1;
  int64_t reach = min(t - sequence.begin, most);
  if (p.seq_idx) {
    const int64_t id = p.seq_idx.index_at(row, t);
    if (id < 0) return Reach::kNone;
    for (reach = 0; reach < min(t, most) && p.seq_idx.index_at(row, t - reach - 1) == id;) ++reach;
  }
  return skip_heads && reach < most && t - reach == p.ends(n).head.begin ? Reach::kNone : static_cast<int>(reach);
}

__global__ void fill_reach(Packing p, bool skip_heads) {
  const int64_t i = thread_number();
  gpu::await_previous_kernel();
  const int64_t row = i / p.sizes.tokens, n = p.cu_seqlens ? sequence_of(p, i) : row;
  if (row < p.sizes.batch)
    p.tables.reach[i] = static_cast<int16_t>(reach_of(p, n, row, i % p.sizes.tokens, skip_heads));
}

}  // namespace

Reach prepare_reach(const Call& call, const Packing& packing, bool skip_heads) {
  const Sizes& s = packing.sizes;
  const auto most = static_cast<int>(s.width - 1);
  const auto [table, ends] = packing.tables;
  if (ends != nullptr) gpu::launch(find_ends, {.blocks = dim3(s.batch), .threads = 32}, call, packing);
  gpu::Grid grid = grid_of(s.batch * s.tokens);
  grid.starts_early = true;
  if (table != nullptr) gpu::launch(fill_reach, grid, call, packing, skip_heads);
  return {.table = table, .tokens = s.tokens, .first = skip_heads && table == nullptr ? most : 0, .most = most};
}

}  // namespace verglas::cuda_engine::convolution
