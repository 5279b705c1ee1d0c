#include <bit>

#include "engines/cuda/norm/walker.cuh"

namespace verglas::cuda_engine::norms {
namespace {

using gpu::ceil_div;

// The one stride that steps through x's axes from `begin` to `end`, if there is one.
std::optional<int64_t> merged_stride(const TensorSpec& x, int begin, int end) {
  int64_t stride = 0, count = 1;
  for (int axis = end - 1; x && axis >= begin; --axis) {
    if (x.shape[axis] == 1) continue;
    if (count == 1) stride = x.strides[axis];
    if (x.strides[axis] != stride * count) return {};
    count *= x.shape[axis];
  }
  return stride;
}

}  // namespace

Rows Schedule::rows_of(const TensorView& x) const {
  const int64_t bytes = size_of(x.dtype);
  return {x.as<std::byte>(), *merged_stride(x, 0, split) * bytes, *merged_stride(x, split, x.rank() - 1) * bytes};
}

std::variant<Schedule, Refusal> schedule_rows(std::initializer_list<TensorSpec> inputs,
                                              std::initializer_list<TensorSpec> outputs, const DeviceInfo& device,
                                              const Pace& pace) {
  constexpr int kBlockThreads = 256, kOtherSharedBytes = 2048;
  const auto all = [&](const auto& test) {
    return std::ranges::all_of(inputs, test) && std::ranges::all_of(outputs, test);
  };
  const TensorSpec& x = *inputs.begin();
  const int64_t rows = rms::row_count(x), packs = x.shape[-1] * size_of(x.dtype) / gpu::kPackBytes;
  if (!all(gpu::is_in_packs)) return refuse("rows are not whole, aligned 16-byte packs");
  if (packs > kMostThreads * kPacks) return refuse("a row is longer than 16 KiB");
  if (rows == 0 || rows > INT32_MAX) return refuse("there are ", rows, " rows");

  int split = 0;
  int64_t outer = 1;
  while (
      !all([&](const TensorSpec& t) { return merged_stride(t, 0, split) && merged_stride(t, split, x.rank() - 1); })) {
    if (split == x.rank() - 2) return refuse("the rows need more than two strides");
    outer *= x.shape[split++];
  }
  const int64_t inner = rows / outer;

  const auto members = static_cast<unsigned>(ceil_div(packs, kPacks));
  const auto team = static_cast<int>(members <= 32 ? std::bit_ceil(members) : ceil_div(members, 32) * 32);
  const int teams = std::max(kBlockThreads / team, 1);
  const auto streams = static_cast<int>(std::ranges::count_if(inputs, [](const TensorSpec& t) { return bool(t); }));
  const int bytes = pace.stages * gpu::Prefetcher<float, 1>::shared_bytes(teams * team, streams * kPacks);
  if (bytes + kOtherSharedBytes > device.shared_memory_per_block) return refuse("a row does not fit in shared memory");
  const int64_t per_sm = ceil_div(pace.threads_per_sm.value_or(kMostThreads), teams * team);
  const int64_t share = ceil_div(rows, per_sm * device.processors * teams);
  const int64_t rounds = pace.threads_per_sm ? share : std::min<int64_t>(share, pace.stages - 1);
  const int64_t blocks = ceil_div(rows, rounds * teams);

  const auto place = [](int64_t a, int64_t b) { return Place{static_cast<unsigned>(a), static_cast<unsigned>(b)}; };
  return Schedule{.split = split,
                  .size = place(outer, inner),
                  .step = place(blocks * teams / inner, blocks * teams % inner),
                  .rounds = static_cast<int>(rounds),
                  .packs = static_cast<int>(packs),
                  .team = team,
                  .grid = {.blocks = dim3(blocks), .threads = teams * team, .shared_bytes = bytes}};
}

}  // namespace verglas::cuda_engine::norms
