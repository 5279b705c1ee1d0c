// A call whose sequences may be any mix of prompts, decodes, drafts and empty rows. Only the device knows which.
//
// One block sorts the sequences into two lists. The engine's chunked kernels then run as if the call had the prompts
// alone, and a decode kernel takes the others. The scan of a few prompts leaves most SMs idle and needs little
// bandwidth, so the tiled decode kernel runs beside a scan that lets the next kernel start early.
#pragma once

#include "device/delta_rule/route.h"

namespace verglas::gpu::delta_rule {

Decision configure_mixed_batch(const Problem& problem, const Configure& configure_chunks);

}  // namespace verglas::gpu::delta_rule
