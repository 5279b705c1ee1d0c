#include <bit>

#include "engines/cuda/norm/walker.cuh"

namespace verglas::cuda_engine::norms {

using gpu::ceil_div;

std::variant<Schedule, Refusal> schedule_rows(std::initializer_list<TensorSpec> inputs,
                                              std::initializer_list<TensorSpec> outputs, const DeviceInfo& device,
                                              const Pace& pace) {
  constexpr int kBlockThreads = 256, kOtherSharedBytes = 2048;
  const auto found = find_row_grid(inputs, outputs);
  if (const auto* refusal = std::get_if<Refusal>(&found)) return *refusal;
  const RowGrid row_grid = std::get<RowGrid>(found);
  const TensorSpec& x = *inputs.begin();
  const int64_t rows = row_grid.count(), packs = x.shape[-1] * size_of(x.dtype) / gpu::kPackBytes;
  if (packs > kMostThreads * kPacks) return refuse("a row is longer than 16 KiB");

  const auto members = static_cast<unsigned>(ceil_div(packs, kPacks));
  const auto team = static_cast<int>(members <= 32 ? std::bit_ceil(members) : ceil_div(members, 32) * 32);
  const int teams = std::max(kBlockThreads / team, 1);
  const auto streams = static_cast<int>(std::ranges::count_if(inputs, [](const TensorSpec& t) { return bool(t); }));
  const int bytes = pace.stages * gpu::Prefetcher<Pack<float>, 1>::shared_bytes(teams * team, streams * kPacks);
  if (bytes + kOtherSharedBytes > device.shared_memory_per_block) return refuse("a row does not fit in shared memory");
  const int64_t per_sm = ceil_div(pace.threads_per_sm.value_or(kMostThreads), teams * team);
  const int64_t share = ceil_div(rows, per_sm * device.processors * teams);
  const int64_t rounds = pace.threads_per_sm ? share : std::min<int64_t>(share, pace.stages - 1);
  const int64_t blocks = ceil_div(rows, rounds * teams);

  return Schedule{.rows = row_grid,
                  .step = row_grid.place_of(blocks * teams),
                  .rounds = static_cast<int>(rounds),
                  .packs = static_cast<int>(packs),
                  .team = team,
                  .grid = {.blocks = dim3(blocks), .threads = teams * team, .shared_bytes = bytes}};
}

}  // namespace verglas::cuda_engine::norms
