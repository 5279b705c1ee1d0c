#include "device/decode_check.cuh"

namespace verglas::gpu {
namespace {

// The most pairs of slots that each block compares. Beyond that, one more kernel costs less.
constexpr int64_t kMostPairs = 128;

bool fits_kernel(const PlannedCheck& check, const Node& first, int64_t sequences) {
  const int64_t columns = check.rules().slots.indices.columns;
  // A checkpoint's place depends on the sequences before it.
  const auto is_checkpoints = [](const Operand& x) { return x && x.name == "checkpoints"; };
  return check.rules().sequence_checks() == 0 && sequences > 0 && sequences <= kMostPairs / columns / columns &&
         Screen::covers(check.rules()) && std::ranges::none_of(first.inputs, is_checkpoints);
}

}  // namespace

PlannedDecodeCheck::PlannedDecodeCheck(std::span<const Node> nodes, int64_t sequences)
    : check_(nodes),
      is_complete_(!check_ || fits_kernel(check_, nodes[0], sequences)),
      is_active_(check_ && is_complete_) {}

DecodeCheck PlannedDecodeCheck::bind(const Call& call) const {
  DecodeCheck bound;
  if (!is_active_) return bound;
  check_.bind(call, bound.sequences);
  bound.screen = Screen(bound.sequences.rules);
  return bound;
}

}  // namespace verglas::gpu
