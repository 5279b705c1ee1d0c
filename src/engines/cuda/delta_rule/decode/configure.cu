// Chooses how the tiled decode kernel divides its work.
#include "device/tensor.cuh"
#include "engines/cuda/delta_rule/decode/problem.cuh"
#include "engines/cuda/delta_rule/recurrent.cuh"
#include "engines/cuda/engine.h"

namespace verglas::cuda_engine {
namespace delta_rule::decode {
namespace {

using gpu::ceil_div;

constexpr int kMostClusterBlocks = 8;

// A GPU runs this build's code for its own generation, or else the PTX of the oldest architecture.
bool has_clusters(const DeviceInfo& device) {
  constexpr std::array kBuiltFor{__CUDA_ARCH_LIST__};
  const auto is_native = [&](int built) {
    return built >= 900 && built / 100 == device.compute_capability / 10 && built <= 10 * device.compute_capability;
  };
  return std::ranges::min(kBuiltFor) >= 900 || std::ranges::any_of(kBuiltFor, is_native);
}

// Narrow tiles keep more blocks in flight, but make the rows of a K-first tile short, and a small batch gains more from
// an SM for each block. The norm needs whole heads.
int columns_of(const Chain& chain, const delta::Sizes& s, bool v_first, bool is_small) {
  const int most = chain.has_norm ? DeltaRule::kMaxHeadSize : v_first && !is_small ? 32 : 64;
  return std::min(static_cast<int>(s.value_size), most);
}

Tiling tile(const Chain& chain, const delta::Sizes& s, bool v_first, const DeviceInfo& device) {
  const bool is_small = s.sequences * s.v_heads <= device.processors;
  const int columns = columns_of(chain, s, v_first, is_small),
            slices = ceil_div(static_cast<int>(s.value_size), columns);
  const int line_threads = v_first ? 32 : ceil_div(columns, 4);
  const int holders = line_threads * ceil_div(v_first ? columns : static_cast<int>(s.key_size), kLines);
  const int readers = chain.has_convolution ? 2 * kMostKeys + columns : std::max(kMostKeys, columns);
  const int threads = 32 * ceil_div(std::max(holders, readers), 32);
  return {.slices = slices,
          .columns = columns,
          .line_threads = line_threads,
          .threads = threads,
          .convolves = chain.has_convolution,
          .prefetches = is_small,
          .first_wave = static_cast<uint32_t>(device.processors * (kMostThreads / threads))};
}

Decision configure(const Problem& problem) {
  if (const auto refusal = find_refusal(problem)) return *refusal;
  const Chain chain(problem);
  const delta::Sizes s = delta::sizes_of(problem.inputs<DeltaRule>(chain.delta));
  const Tiling tiling = tile(chain, s, problem.op<DeltaRule>(chain.delta).state_v_first, problem.device);
  if (chain.has_convolution) {
    const int64_t group = s.v_heads / s.k_heads;
    if (tiling.threads > kMostConvolvingThreads)
      return refuse("a head does not fit ", kMostConvolvingThreads, " threads");
    if (group > kMostClusterBlocks) return refuse("more than ", kMostClusterBlocks, " value heads share a head of k");
    if (group > 1 && !has_clusters(problem.device))
      return refuse("with grouped heads it needs clusters, from a build for sm_90 or later");
    if (s.sequences * s.v_heads > 2 * problem.device.processors)
      return refuse("with this many states a launch of its own is faster for the convolution");
  }
  const gpu::PlannedDecodeCheck check(problem.nodes, s.sequences);
  const auto run = [chain, check, described = describe(problem, tiling)](const Call& call) {
    Arguments a = described;
    bind(a, chain, call);
    launch(call, a, check.bind(call));
  };
  return Launch{.run = run,
                .detail = concat("in float32, ", tiling.columns, " of V in each block"),
                .checks_indices = check.is_complete()};
}

}  // namespace
}  // namespace delta_rule::decode

void add_delta_decode(std::vector<Kernel>& kernels) {
  using delta_rule::decode::configure;
  kernels.push_back({"decode_step", {CausalConv1d::kName, DeltaRule::kName, RmsNorm::kName}, configure, true});
  kernels.push_back({"delta_rule_decode_norm", {DeltaRule::kName, RmsNorm::kName}, configure, true});
  kernels.push_back({"delta_rule_decode", {DeltaRule::kName}, configure});
  kernels.push_back({"delta_rule_steps", {DeltaRule::kName}, delta_rule::configure_recurrent});
}

}  // namespace verglas::cuda_engine
