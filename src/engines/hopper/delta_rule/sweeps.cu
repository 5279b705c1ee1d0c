#include "engines/hopper/delta_rule/scalar/record_feed.cuh"
#include "engines/hopper/delta_rule/sweeps.cuh"
#include "engines/hopper/delta_rule/vector/feed.cuh"

namespace verglas::hopper::delta_rule {
namespace {

template <class T, FeedKind Kind>
void run_with(const Setup& setup, const KeyInputs& in, const SweepArguments& forward, const SweepArguments* reverse,
              const Call& call) {
  const auto sweep = [&](const SweepLaunch& launch) {
    if (reverse == nullptr) return launch_forward_sweep<T, Kind>(in, forward, launch.grid, launch.shape, call);
    launch_backward_sweeps<T, Kind>(in, forward, *reverse, launch.grid, launch.shape, call);
  };
  const Schedule& schedule = setup.schedule;
  if constexpr (Kind == FeedKind::vector_records) {
    launch_vector_records<T>(in, forward.records, setup.key_panels, schedule.slots, call);
  } else if constexpr (Kind == FeedKind::scalar_records) {
    launch_scalar_records<T>(in, forward.records, reverse != nullptr ? reverse->records : nullptr, schedule.slots,
                             call);
  }
  if (schedule.cuts > 0) {
    sweep(setup.summary());
    const Fold back = reverse != nullptr ? Fold{reverse->summaries, reverse->ends} : Fold{};
    launch_folds(in.segments, schedule.cuts, {forward.summaries, forward.ends}, reverse != nullptr ? &back : nullptr,
                 call);
  }
  for (const SweepLaunch& launch : setup.launches()) sweep(launch);
}

template <class T>
auto runner_for(FeedKind feed) {
  using enum FeedKind;
  return feed == preparing        ? run_with<T, preparing>
         : feed == scalar_records ? run_with<T, scalar_records>
                                  : run_with<T, vector_records>;
}

}  // namespace

void run_sweeps(const Setup& setup, DType dtype, const KeyInputs& in, const SweepArguments& forward,
                const SweepArguments* reverse, const Call& call) {
  const auto run = dtype == DType::bfloat16 ? runner_for<gpu::bf16>(setup.feed) : runner_for<gpu::fp16>(setup.feed);
  run(setup, in, forward, reverse, call);
}

}  // namespace verglas::hopper::delta_rule
