#include "engines/hopper/mamba2/splits.cuh"

namespace verglas::hopper::mamba2 {
namespace {

using gpu::ceil_div;

// In units of the time that the main pass takes for one span.
constexpr float kBlockStart = 1, kFirstPassStart = 1.5F, kFirstPassSpan = 0.4F, kMerge = 0.35F;
// More waves than this gain little from a fuller last one.
constexpr int kMostWaves = 4;

float time_of(const Splits& splits, const Extents& sizes, int pairs, int processors) {
  const auto waves = [&](int each) { return static_cast<float>(ceil_div(int64_t{each} * pairs, processors)); };
  const float main = waves(splits.count) * (static_cast<float>(splits.length) + kBlockStart);
  if (splits.subsplits_each == 0) return main;
  const int merged = std::min(splits.subsplits(), ceil_div(sizes.spans_per_row, splits.subsplit_length()));
  const auto subsplit = static_cast<float>(std::min(splits.subsplit_length(), sizes.spans_per_row));
  return main + kFirstPassStart + waves(splits.subsplits()) * kFirstPassSpan * subsplit +
         kMerge * static_cast<float>(merged);
}

}  // namespace

Splits choose_splits(const Extents& sizes, bool packed, bool may_split_sequences, int processors) {
  const int pairs = sizes.groups * pairs_per_group(sizes);
  const auto of_length = [&](int length, int subsplits_each) {
    const int count = ceil_div(sizes.spans, length);
    return Splits{count, length, count > 1 ? subsplits_each : 0};
  };
  // The lengths are unknown, so most sequences get a block of their own, and the GPU's scheduler balances them.
  if (packed && !may_split_sequences) return of_length(std::max(sizes.spans / sizes.sequences / 2, 1), 0);

  Splits best = of_length(sizes.spans, 0);
  const auto consider = [&](const Splits& other) {
    if (time_of(other, sizes, pairs, processors) < time_of(best, sizes, pairs, processors)) best = other;
  };
  for (int count = 2; count <= std::min(sizes.spans, ceil_div(kMostWaves * processors, pairs)); ++count) {
    if (!packed) consider(of_length(ceil_div(sizes.sequences, count) * sizes.spans_per_row, 0));
    if (!may_split_sequences) continue;
    const int length = ceil_div(sizes.spans, count);
    for (const int subsplits : {1, std::clamp(processors / pairs / (count - 1), 1, length)})
      consider(of_length(ceil_div(length, subsplits) * subsplits, subsplits));
  }
  return best;
}

}  // namespace verglas::hopper::mamba2
