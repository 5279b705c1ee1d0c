#include "engines/cuda/norm/row_grid.cuh"

namespace verglas::cuda_engine::norms {
namespace {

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

Rows RowGrid::rows_of(const TensorView& x) const {
  const int64_t bytes = size_of(x.dtype);
  return {x.as<std::byte>(), *merged_stride(x, 0, split) * bytes, *merged_stride(x, split, x.rank() - 1) * bytes};
}

std::variant<RowGrid, Refusal> find_row_grid(std::initializer_list<TensorSpec> inputs,
                                             std::initializer_list<TensorSpec> outputs) {
  const auto all = [&](const auto& test) {
    return std::ranges::all_of(inputs, test) && std::ranges::all_of(outputs, test);
  };
  const TensorSpec& x = *inputs.begin();
  const int64_t rows = rms::row_count(x);
  if (!all(gpu::is_in_vectors)) return refuse("rows are not whole, aligned 16-byte vectors");
  if (rows == 0 || rows > INT32_MAX) return refuse("there are ", rows, " rows");

  int split = 0;
  int64_t outer = 1;
  while (
      !all([&](const TensorSpec& t) { return merged_stride(t, 0, split) && merged_stride(t, split, x.rank() - 1); })) {
    if (split == x.rank() - 2) return refuse("the rows need more than two strides");
    outer *= x.shape[split++];
  }
  return RowGrid{split, {static_cast<unsigned>(outer), static_cast<unsigned>(rows / outer)}};
}

}  // namespace verglas::cuda_engine::norms
