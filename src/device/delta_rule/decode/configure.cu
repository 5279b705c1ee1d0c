// Chooses how the tiled decode kernel divides its work.
#include <bit>

#include "device/delta_rule/decode/problem.cuh"
#include "device/tensor.cuh"

namespace verglas::gpu::delta_rule {
namespace decode {
namespace {

constexpr int kMostClusterBlocks = 8;

// A GPU runs this build's code for its own generation, or else the PTX of the oldest architecture.
bool has_clusters(const DeviceInfo& device) {
  constexpr std::array kBuiltFor{__CUDA_ARCH_LIST__};
  const auto is_native = [&](int built) {
    return built >= 900 && built / 100 == device.compute_capability / 10 && built <= 10 * device.compute_capability;
  };
  return std::ranges::min(kBuiltFor) >= 900 || std::ranges::any_of(kBuiltFor, is_native);
}

// Narrow tiles keep more blocks in flight, but make the rows of a K-first tile short. A small batch gains more from an
// SM for each block, and many drafts from four loaders in each. The norm and the convolution need whole heads.
int columns_of(const Chain& chain, const delta::Sizes& s, bool v_first, bool is_small, bool has_drafts) {
  const int preferred = is_small ? 64 : has_drafts ? 128 : v_first ? 32 : 64;
  const int most = chain.has_norm || chain.has_convolution ? DeltaRule::kMaxValueSize : preferred;
  return std::min(static_cast<int>(s.value_size), most);
}

Tiling tile(const Chain& chain, const delta::Sizes& s, bool v_first, bool has_drafts, const DeviceInfo& device) {
  const bool is_small = s.sequences * s.v_heads <= device.processors;
  const int columns = columns_of(chain, s, v_first, is_small, has_drafts),
            slices = ceil_div(static_cast<int>(s.value_size), columns);
  const int line_threads = v_first ? 32 : ceil_div(columns, 4);
  const int holders = line_threads * ceil_div(v_first ? columns : static_cast<int>(s.key_size), kLines);
  const int loader_bits = std::bit_width(static_cast<unsigned>(std::max(kMostKeys, columns) - 1));
  const int readers = chain.has_convolution ? 2 * kMostKeys + columns : 1 << loader_bits;
  const int threads = 32 * ceil_div(std::max(holders, readers), 32);
  return {.slices = slices,
          .columns = columns,
          .line_threads = line_threads,
          .threads = threads,
          .loader_bits = loader_bits,
          .loaders = threads >> loader_bits,
          .convolves = chain.has_convolution,
          .prefetches = is_small,
          .first_wave = static_cast<uint32_t>(device.processors * (kMostThreads / threads))};
}

Decision configure(const Problem& problem) {
  const Chain chain(problem);
  if (const auto refusal = refuse_unless_decode(problem, chain.delta)) return *refusal;
  if (const auto refusal = find_refusal(problem)) return *refusal;
  const DeltaRule& op = problem.op<DeltaRule>(chain.delta);
  const auto in = problem.inputs<DeltaRule>(chain.delta);
  const delta::Sizes s = delta::sizes_of(in);
  if (in.checkpoints && s.tokens >= kCheckpointMultiple) return refuse("it stores no checkpoints");
  const bool has_drafts = serving_of(op, in).has_drafts() && s.sequences > 0;
  const Tiling tiling = tile(chain, s, op.state_v_first, has_drafts, problem.device);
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
  const PlannedDecodeCheck check(problem.nodes, s.sequences);
  const auto run = [=, described = describe(problem, tiling)](const Call& call) {
    Arguments a = described;
    bind(a, chain, call);
    if (!has_drafts) return launch_decodes(call, a, check.bind(call));
    launch_drafts(call, a, drafts_of(serving_of(op, call.inputs<DeltaRule>())), {}, check.bind(call));
  };
  return Launch{.run = run,
                .detail = concat("in float32, ", tiling.columns, " of V in each block"),
                .checks_indices = check.is_complete()};
}

LaunchListed for_list(const Problem& problem) {
  if (find_refusal(problem)) return {};
  const Chain chain(problem);
  const DeltaRule& op = problem.op<DeltaRule>();
  const auto in = problem.inputs<DeltaRule>();
  const Tiling tiling =
      tile(chain, delta::sizes_of(in), op.state_v_first, serving_of(op, in).has_drafts(), problem.device);
  return [=, described = describe(problem, tiling)](const Call& call, const DecodeList& list) {
    Arguments a = described;
    bind(a, chain, call);
    launch_drafts(call, a, drafts_of(serving_of(op, call.inputs<DeltaRule>())), list, {});
  };
}

}  // namespace
}  // namespace decode

Decision configure_tiles(const Problem& problem) { return decode::configure(problem); }
LaunchListed tiles_for_list(const Problem& problem) { return decode::for_list(problem); }

}  // namespace verglas::gpu::delta_rule
