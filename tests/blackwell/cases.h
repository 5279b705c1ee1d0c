// Grouped matmuls for the `blackwell` engine, and targets that run them on chosen kernels.
#pragma once

#include <gmock/gmock.h>

#include "blackwell/kernels.h"
#include "device/launch.cuh"
#include "device/runtime.h"
#include "matmul/support.h"

namespace verglas::test {

using Inputs = InputArrays<GroupedMatmul>;

inline const Target& cuda_target() {
  static const Target target = targets_of({"cuda"})[0];
  return target;
}

/// On three multiprocessors, so that each block moves on from one expert to another.
inline Target target_with(std::vector<blackwell::FormatKernel> kernels) {
  Kernel kernel = blackwell::grouped_matmul(std::move(kernels));
  kernel.configure = [configure = kernel.configure](const Problem& problem) {
    DeviceInfo small = problem.device;
    small.processors = 3;
    return configure({small, problem.nodes});
  };
  const Engine engine{.name = "blackwell", .device_type = DeviceType::cuda, .kernels = {kernel}};
  return {"blackwell", {engine}, cuda_target().device, cuda_target().unavailable};
}

/// Row-major scales in the swizzled layout, with NaN for padding.
inline Array swizzled(const Array& scales) {
  const int64_t rows = scales.shape[-2], blocks = scales.shape[-1], batch = scales.elements() / (rows * blocks);
  const int64_t down = matmul::blocks_of(rows, 128), across = matmul::blocks_of(blocks, 4);
  const Array result = Array::empty(scales.dtype, {batch, down, across, 512});
  const std::vector<double> codes = scales.values();
  for (int64_t i = 0; i < scales.elements(); ++i) {
    const int64_t r = i / blocks % rows, c = i % blocks;
    result.put(codes[i], i / blocks / rows, r / 128, c / 4, r % 32 * 16 + r % 128 / 32 * 4 + c % 4);
  }
  return scales.rank() == 3 ? result : result.viewed({down, across, 512}, {across * 512, 512, 1});
}

/// Five more rows, of NaN, belong to no expert. Magnitudes vary from block to block, so a misplaced scale shows.
inline Inputs inputs_for(Format format, const std::vector<double>& counts, int64_t columns, int64_t depth) {
  Random random(1);
  const auto values = [&](const Dims& shape) {
    const Array x = random.normal(kBf16, shape);
    const std::vector<double> plain = x.values();
    return Array::generate(kBf16, shape, [&](int64_t i) { return plain[i] * (1 << i / 32 * 7 % 5); });
  };
  const auto rows = static_cast<int64_t>(std::reduce(counts.begin(), counts.end())), experts = std::ssize(counts);
  const auto x = encoded(spoil_rows(values({rows + 5, depth}), rows), format);
  const auto w = encoded(values({experts, columns, depth}), format);
  return {.x = x.data,
          .w = w.data,
          .offsets = offsets_of(counts),
          .x_scales = x.scales,
          .x_norm = x.norm,
          .w_scales = w.scales,
          .w_norm = w.norm,
          .alpha = random.uniform(kF32, {experts}, 0.5, 2)};
}

inline Array exact(Format format, const Inputs& in) {
  return run(reference(), GroupedMatmul{format, format, kF32}, in).y;
}

/// Copies of dense arrays on the GPU, outside the test harness.
class Uploads {
 public:
  TensorView add(const Array& x) {
    void* memory = nullptr;
    const int64_t bytes = x.elements() * size_of(x.dtype);
    gpu::check(cudaMalloc(&memory, bytes), "allocating");
    memory_.emplace_back(memory, cudaFree);
    gpu::write(memory, x.data, bytes, cuda_target().device, nullptr);
    return {memory, TensorSpec::contiguous(x.dtype, x.shape, cuda_target().device)};
  }

 private:
  std::vector<std::shared_ptr<void>> memory_;
};

}  // namespace verglas::test
