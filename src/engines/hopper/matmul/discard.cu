#include "device/flat_grid.cuh"
#include "device/unroll.cuh"
#include "engines/hopper/matmul/discard.h"

namespace verglas::hopper {
namespace {

constexpr int kLineBytes = 128, kLinesEach = 4;

__global__ void __launch_bounds__(gpu::kFlatThreads) discard_lines(std::byte* first, int64_t lines) {
  gpu::await_previous_kernel();
  gpu::unrolled<kLinesEach>([&](int i) {
    const int64_t line = gpu::thread_index() + i * gridDim.x * gpu::kFlatThreads;
    if (line < lines) asm volatile("discard.global.L2 [%0], 128;" ::"l"(first + line * kLineBytes) : "memory");
  });
}

}  // namespace

void launch_discard(std::byte* data, int64_t bytes, const Call& call) {
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kLineBytes);
  const int64_t lines = (bytes - skipped) / kLineBytes;
  gpu::launch(discard_lines, gpu::flat_grid((lines + kLinesEach - 1) / kLinesEach, /*starts_early=*/true), call,
              data + skipped, lines);
}

}  // namespace verglas::hopper
