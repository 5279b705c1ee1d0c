#include <bit>
#include <numeric>

#include "engines/cuda/norm/row_loop.cuh"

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
  const int64_t rows = row_grid.count(), vectors = x.shape[-1] * size_of(x.dtype) / gpu::kVectorBytes;
  if (vectors > kMostThreads * kVectors) return refuse("a row is longer than 16 KiB");

  const auto members = static_cast<unsigned>(ceil_div(vectors, kVectors));
  const auto row_threads = static_cast<int>(members <= 32 ? std::bit_ceil(members) : ceil_div(members, 32) * 32);
  const int block_rows = std::max(kBlockThreads / row_threads, 1);
  const auto streams = static_cast<int>(std::ranges::count_if(inputs, [](const TensorSpec& t) { return bool(t); }));
  const int bytes =
      pace.stages * gpu::Prefetcher<Vector<float>, 1>::shared_bytes(block_rows * row_threads, streams * kVectors);
  if (bytes + kOtherSharedBytes > device.shared_memory_per_block) return refuse("a row does not fit in shared memory");
  const int64_t per_sm = ceil_div(pace.threads_per_sm.value_or(kMostThreads), block_rows * row_threads);
  const int64_t share = ceil_div(rows, per_sm * device.processors * block_rows);
  const int64_t iterations = pace.threads_per_sm ? share : std::min<int64_t>(share, pace.stages - 1);
  const int64_t unit = pace.weight_groups / std::gcd(pace.weight_groups, block_rows);
  const int64_t blocks = ceil_div(rows, iterations * block_rows * unit) * unit;

  return Schedule{.rows = row_grid,
                  .step = row_grid.place_of(blocks * block_rows),
                  .iterations = static_cast<int>(iterations),
                  .vectors = static_cast<int>(vectors),
                  .row_threads = row_threads,
                  .grid = {.blocks = dim3(blocks), .threads = block_rows * row_threads, .shared_bytes = bytes}};
}

}  // namespace verglas::cuda_engine::norms
