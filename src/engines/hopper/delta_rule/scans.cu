#include "engines/hopper/delta_rule/scalar/loading_producer.cuh"
#include "engines/hopper/delta_rule/scalar/preparing_producer.cuh"
#include "engines/hopper/delta_rule/scan/look_back.cuh"
#include "engines/hopper/delta_rule/scans.cuh"
#include "engines/hopper/delta_rule/vector/decaying_producer.cuh"
#include "engines/hopper/delta_rule/vector/loading_producer.cuh"
#include "engines/hopper/delta_rule/vector/preparing_producer.cuh"

namespace verglas::hopper::delta_rule {
namespace {

void* allocate_prepared_chunks(WorkspaceAllocator& memory, const Setup& setup) {
  if (setup.has_vector_gate()) return memory.allocate<PreparedVectorChunk>(setup.places());
  return memory.allocate<PreparedScalarChunk>(setup.places());
}

template <class Producer>
ScanLauncher* launcher_for(DType dtype, bool reverse) {
  if (dtype == DType::float16)
    return reverse ? launch_scan<Producer, gpu::fp16, true> : launch_scan<Producer, gpu::fp16, false>;
  return reverse ? launch_scan<Producer, gpu::bf16, true> : launch_scan<Producer, gpu::bf16, false>;
}

ScanLauncher* launcher_for(const Setup& setup, ProducerKind producer, bool reverse) {
  const bool prepares = producer == ProducerKind::preparing;
  if (producer == ProducerKind::decaying) return launcher_for<DecayingProducer>(setup.dtype, reverse);
  if (setup.has_vector_gate()) {
    return prepares ? launch_scan<VectorPreparingProducer, gpu::bf16, false>
                    : launch_scan<VectorLoadingProducer, gpu::bf16, false>;
  }
  return prepares ? launcher_for<PreparingProducer>(setup.dtype, reverse)
                  : launcher_for<ScalarLoadingProducer>(setup.dtype, reverse);
}

SavedStates::Extent extent_in(const TensorView& saved_states, const Setup& setup, bool has_initial_state) {
  using enum SavedStates::Extent;
  delta::Sizes sizes = setup.sizes;
  sizes.tokens /= setup.op.num_householder;
  // Decodes go token by token, which saves nothing.
  if (!saved_states || delta::is_mostly_decodes(sizes) || sizes.q_heads != sizes.k_heads) return nothing;
  WorkspaceAllocator first, rest;
  [[maybe_unused]] const SavedChunks measured(first, rest, setup.sizes, setup.schedule, setup.dtype, false,
                                              has_initial_state);
  if (setup.has_vector_gate()) allocate_prepared_chunks(rest, setup);
  const int64_t room = saved_states.elements();
  return first.bytes() + rest.bytes() <= room ? all : first.bytes() <= room && !has_initial_state ? updates : nothing;
}

}  // namespace

SavedStates::SavedStates(const TensorView& saved_states, WorkspaceAllocator* workspace, const Setup& setup,
                         bool has_initial_state)
    : extent(extent_in(saved_states, setup, has_initial_state)) {
  if (extent == Extent::nothing && workspace == nullptr) return;
  WorkspaceAllocator operand(saved_states.as<std::byte>()), nowhere;
  WorkspaceAllocator& other = workspace != nullptr ? *workspace : nowhere;
  chunks = SavedChunks(extent == Extent::nothing ? other : operand, extent == Extent::all ? operand : other,
                       setup.sizes, setup.schedule, setup.dtype, false, has_initial_state);
  if (setup.has_vector_gate() && extent == Extent::all) prepared_chunks = allocate_prepared_chunks(operand, setup);
}

std::string SavedStates::detail(std::string_view verb) const {
  return extent == Extent::nothing ? "" : concat(", ", verb, extent == Extent::all ? " states" : " updates");
}

Scans::Scans(const Setup& setup, WorkspaceAllocator& workspace, const TensorView& cu_seqlens, bool by_chunk,
             std::optional<void*> prepared_chunks)
    : setup_(setup),
      segments_(setup.schedule.allocate(workspace, cu_seqlens, by_chunk || setup.prepares_ahead())),
      summaries_(setup.allocate_summaries(workspace)),
      prepared_chunks_(prepared_chunks          ? *prepared_chunks
                       : setup.prepares_ahead() ? allocate_prepared_chunks(workspace, setup)
                                                : nullptr),
      shares_chunks_(prepared_chunks.has_value()) {
  allocate_for_producer(workspace);
}

Scans::Scans(const Setup& setup, WorkspaceAllocator& workspace, const Scans& later)
    : setup_(setup),
      segments_(later.segments_),
      summaries_(later.summaries_),
      prepared_chunks_(setup.has_vector_gate()  ? later.prepared_chunks_
                       : setup.prepares_ahead() ? allocate_prepared_chunks(workspace, setup)
                                                : nullptr),
      shares_chunks_(true) {
  allocate_for_producer(workspace);
}

void Scans::allocate_for_producer(WorkspaceAllocator& workspace) {
  if (setup_.has_vector_gate() && setup_.producer == ProducerKind::loading)
    decayed_chunks_ = workspace.allocate<DecayedChunk>(setup_.places());
  if (setup_.overlap) ready_.flags = workspace.allocate<uint32_t>(setup_.places());
}

PrepareWork Scans::work(bool reverse) const {
  const Schedule& schedule = setup_.schedule;
  if (!setup_.overlap) return {schedule.chunk_count};
  const auto [processors, groups, head_start] = *setup_.overlap;
  return {
      schedule.chunk_count, ready_, processors, groups, schedule.packed ? 1 : schedule.sequences, reverse, head_start};
}

void Scans::prepare(const KeyInputs& in, bool reverse, const Call& call) const {
  if (setup_.producer == ProducerKind::preparing) return;
  const PrepareWork all = work(reverse);
  const auto launch = [&](const PrepareWork& part) {
    setup_.has_vector_gate() ? prepare_vector(in, part, call)
                             : prepare_scalar(in, part, {segments_, 0, reverse, {}}, call);
  };
  if (all.head_start > 0) {
    PrepareWork first = all;
    first.ready = {};
    launch(first);
  }
  launch(all);
}

void Scans::prepare_scalar(const KeyInputs& in, const PrepareWork& work, const Splits& splits, const Call& call) const {
  const auto launch =
      setup_.dtype == DType::float16 ? launch_scalar_prepare<gpu::fp16> : launch_scalar_prepare<gpu::bf16>;
  launch(in, work, prepared_chunks_, splits, call);
}

void Scans::prepare_vector(const KeyInputs& in, const PrepareWork& work, const Call& call) const {
  const auto launch =
      setup_.dtype == DType::float16 ? launch_vector_prepare<gpu::fp16> : launch_vector_prepare<gpu::bf16>;
  launch(in, work,
         {.prepared = static_cast<PreparedVectorChunk*>(prepared_chunks_),
          .decayed = static_cast<DecayedChunk*>(decayed_chunks_),
          .keeps_gates = shares_chunks_ || setup_.producer == ProducerKind::decaying,
          .looks_back = setup_.schedule.split_points > 0},
         call);
}

void Scans::run(const KeyInputs& in, ScanArguments args, bool reverse, const Call& call) const {
  args.summaries = summaries_;
  args.prepared_chunks = prepared_chunks_;
  args.decayed_chunks = decayed_chunks_;
  args.ready = ready_;
  args.runs_beside |= static_cast<bool>(ready_);
  const auto scan = [&](ProducerKind producer, const ScanLaunch& launch) {
    launcher_for(setup_, producer, reverse)(in, args, launch.grid, launch.shape, call);
  };
  if (setup_.schedule.split_points > 0) {
    const Splits splits{segments_, setup_.schedule.split_points, reverse, summaries_};
    if (setup_.has_vector_gate()) {
      launch_vector_look_back(prepared_chunks_, splits, args.ends, call);
      scan(ProducerKind::decaying, setup_.summary());
      // This look-back is an estimate. The second summary scan redoes the splits that fail the check.
      launch_look_back_check(splits, in.keys, call);
      scan(ProducerKind::decaying, setup_.summary());
    } else {
      launch_scalar_look_back(in, splits, args.ends, call);
      prepare_scalar(in, work(reverse), splits, call);
      scan(ProducerKind::loading, setup_.summary());
    }
    launch_merge(splits, call);
  }
  for (const ScanLaunch& launch : setup_.launches()) scan(setup_.producer, launch);
}

}  // namespace verglas::hopper::delta_rule
