#pragma once

#include "ops/serving.h"

namespace verglas::gpu {

/// Whether all the packed sequences of a recurrence's forward call go token by token, whatever their lengths.
template <class O, class Inputs>
bool takes_all_as_decodes(const O& op, const Inputs& in, SequenceSizes sizes) {
  const bool may_checkpoint = (in.checkpoints || in.checkpoint_offsets) && sizes.tokens >= kCheckpointMultiple;
  return !op.batch_invariant && !may_checkpoint &&
         has_only_decodes(sizes.tokens, sizes.sequences, serving_of(op, in).drafts_each());
}

}  // namespace verglas::gpu
