// The `blackwell` engine: grouped matmuls on the block-scaled tensor cores of the sm_100 family, by CUTLASS's kernels.
// They have never run on that hardware, so the engine runs only when it is named, and checks itself first.
#pragma once

#include "engines/blackwell/grouped_kernel.h"
#include "verglas/ops/quantize.h"

namespace verglas::blackwell {

/// `trusted` is what it checks itself against, and what it runs if it fails.
Engine engine(const Engine& trusted);

inline std::string format_name(Format format) { return std::get<std::string>(detail::value_of(format)); }

/// A kernel, and the format of both of its operands.
struct FormatKernel {
  Format format;
  GroupedKernel kernel;
};

/// Those that this build holds.
std::vector<FormatKernel> built_kernels();

/// `grouped_matmul` on these, with no self-check. Tests pass kernels that other GPUs can run.
Kernel grouped_matmul(std::vector<FormatKernel> kernels);

/// Before its first run on a GPU in each format, the kernel runs two small cases. If one differs from the result of
/// `trusted`, it warns, and `trusted` runs in its place from then on. So it does in a capture that comes first.
Kernel with_self_check(Kernel kernel, const Engine& trusted);

}  // namespace verglas::blackwell
