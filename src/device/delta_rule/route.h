// Which kernels take the sequences of a forward call on a GPU.
#pragma once

#include "verglas/engine.h"
#include "verglas/ops/delta_rule.h"

namespace verglas::gpu::delta_rule {

enum class Route : uint8_t {
  /// All go through an engine's chunked kernels.
  chunks,
  /// All go token by token, in float32.
  tokens,
  /// A mixed batch: the device chooses for each sequence.
  by_sequence,
};

Route route_of(const DeltaRule& op, const DeltaRule::Inputs<Operand>& in);

using Configure = std::function<Decision(const Problem&)>;

/// Configures the forward op, given an engine's chunked kernels. Those never see drafts. Of a mixed batch they see only
/// the prompts, as `lists_prompts` describes.
Decision configure_chunks_or_mixed(const Problem& problem, const Configure& configure_chunks);

/// The kernels that go token by token, alone or fused with their neighbours.
void add_decode_kernels(std::vector<Kernel>& kernels);

}  // namespace verglas::gpu::delta_rule
