// The `cuda` engine's two kernels for device/mamba2/passes.cuh.
#pragma once

#include "device/mamba2/passes.cuh"

namespace verglas::cuda_engine::mamba2 {

using namespace gpu::mamba2;

void run_scan(const Call& call, const Prepared& prepared, const Scan& scan, std::byte* scratch);

/// Each column part is one tile.
void differentiate(const Call& call, const Prepared& prepared, const std::array<SideOperands, 2>& sides,
                   const AllStepTerms& terms);

}  // namespace verglas::cuda_engine::mamba2
