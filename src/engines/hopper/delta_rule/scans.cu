#include "engines/hopper/delta_rule/scalar/loading_producer.cuh"
#include "engines/hopper/delta_rule/scans.cuh"
#include "engines/hopper/delta_rule/vector/loading_producer.cuh"

namespace verglas::hopper::delta_rule {
namespace {

template <class T, ProducerKind Kind>
void run_with(const Setup& setup, const KeyInputs& in, const ScanArguments& forward, const ScanArguments* reverse,
              const Call& call) {
  const auto scan = [&](const ScanLaunch& launch) {
    if (reverse == nullptr) return launch_forward_scan<T, Kind>(in, forward, launch.grid, launch.shape, call);
    launch_backward_scans<T, Kind>(in, forward, *reverse, launch.grid, launch.shape, call);
  };
  const Schedule& schedule = setup.schedule;
  if constexpr (Kind == ProducerKind::vector_loading) {
    launch_vector_prepare<T>(in, forward.prepared_chunks, setup.key_tiles, schedule.chunk_count, call);
  } else if constexpr (Kind == ProducerKind::scalar_loading) {
    launch_scalar_prepare<T>(in, forward.prepared_chunks, reverse != nullptr ? reverse->prepared_chunks : nullptr,
                             schedule.chunk_count, call);
  }
  if (schedule.split_points > 0) {
    scan(setup.summary());
    const Merge back = reverse != nullptr ? Merge{reverse->summaries, reverse->ends} : Merge{};
    launch_merges(in.segments, schedule.split_points, {forward.summaries, forward.ends},
                  reverse != nullptr ? &back : nullptr, call);
  }
  for (const ScanLaunch& launch : setup.launches()) scan(launch);
}

template <class T>
auto runner_for(ProducerKind producer) {
  using enum ProducerKind;
  return producer == preparing        ? run_with<T, preparing>
         : producer == scalar_loading ? run_with<T, scalar_loading>
                                      : run_with<T, vector_loading>;
}

}  // namespace

void run_scans(const Setup& setup, DType dtype, const KeyInputs& in, const ScanArguments& forward,
               const ScanArguments* reverse, const Call& call) {
  const auto run =
      dtype == DType::bfloat16 ? runner_for<gpu::bf16>(setup.producer) : runner_for<gpu::fp16>(setup.producer);
  run(setup, in, forward, reverse, call);
}

}  // namespace verglas::hopper::delta_rule
