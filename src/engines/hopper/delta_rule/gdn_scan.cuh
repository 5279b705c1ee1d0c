// The GDN forward's scan. A warpgroup keeps 64 rows of S' in its registers for a whole segment, and computes everything
// transposed, so that each result is the register operand of the next product.
#pragma once

#include "engines/hopper/delta_rule/gdn_shared.cuh"
#include "engines/hopper/delta_rule/state.cuh"

namespace verglas::hopper::delta_rule {

template <class Config>
class GdnScan {
 public:
  using T = typename Config::T;

  __device__ GdnScan(const ForwardArguments& arguments, GdnShared<Config>& shared, const Task& task, int index,
                     int warp)
      : args_(arguments),
        shared_(shared),
        task_(task),
        index_(index),
        warp_(warp),
        panel_(task.slice * Config::kValuePanels + index),
        state_(panel_ * kChunk + warp * kBlock) {}

  __device__ void run() {
    const Segment& segment = task_.segment;
    if (is_copier()) {
      for (int chunk = 0; chunk < Config::kValueStages; ++chunk) start_loading_values(chunk);
    }
    if constexpr (Config::kSummary) {
      state_.set_identity(args_.summaries.values);
    } else {
      state_.load(segment.cut_before >= 0 ? args_.summaries.matrix(segment.cut_before, task_.v_head)
                                          : args_.initial_state.matrix(segment.sequence, task_.v_head));
    }

    for (int chunk = 0; chunk < segment.chunks(); ++chunk) advance(chunk);

    if constexpr (Config::kSummary) {
      state_.store(args_.summaries.matrix(segment.cut_after, task_.v_head));
    } else {
      if (segment.cut_after < 0 && task_.head == task_.v_head * args_.per_v_head)
        state_.store(args_.final_state.matrix(segment.sequence, task_.v_head));
      if (is_copier()) tma_wait_read<0>();
    }
  }

 private:
  using Sums = float[8 * kBlocks];
  using Operand = Block[kBlocks];

  __device__ void advance(unsigned chunk) {
    const int stage = chunk % Config::kKeyStages;
    const int preparer = chunk % Config::kPreparers;
    const ScanFactors& factors = shared_.factors[stage];
    Panel& values = shared_.values[index_][chunk % Config::kValueStages];
    Sums o, u;

    shared_.prepared[preparer].wait(chunk / Config::kPreparers);
    state_.template multiply<T>([&](const Block& s, int step) {
      wgmma<T>(u, s, along_rows(shared_.k[stage], step), step > 0);
      if constexpr (!Config::kSummary) wgmma<T>(o, s, along_rows(shared_.q[stage], step), step > 0);
    });
    shared_.values_loaded[index_][chunk % Config::kValueStages].wait(chunk / Config::kValueStages);
    wgmma_wait<0>(u);
    if constexpr (!Config::kSummary) pin(o);

    // U
    Operand residual;
    subtract_from_values(residual, values, u, factors.erase);
    wgmma_begin(residual);
    multiply_by_transpose<T>(u, residual, &shared_.t[preparer], false);
    wgmma_commit();
    if constexpr (!Config::kSummary) scale_columns(o, factors.read);
    scale(state_.sums, factors.decay);
    wgmma_wait<0>(u);

    // O and S+
    Operand update, carried;
    if constexpr (!Config::kSummary) {
      round_all<T>(update, u);
      wgmma_begin(update, o);
      multiply_by_transpose<T>(o, update, &shared_.p[preparer], true);
      wgmma_commit();
    }
    scale_columns(u, factors.carry);
    round_all<T>(carried, u);
    wgmma_begin(carried, state_.sums);
    multiply<T>(state_.sums, carried, shared_.k[stage], true);
    wgmma_commit();
    if constexpr (!Config::kSummary) {
      wgmma_wait<1>(o);
      write_output(values, o);
    }
    recycle_values(chunk, values);
    wgmma_wait<0>(state_.sums);
    shared_.consumed[preparer].arrive_as_warp();
  }

  // (V - diag(erase) K S)'
  __device__ void subtract_from_values(Operand& residual, const Panel& values, const Sums& recalled,
                                       const PerToken& erase) {
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      Block v;
      load_block<true>(v, &values, j, warp_);
      const LaneColumns factor = erase.columns(j);
      round_block<T>(residual[j], [&](int e) { return element<T>(v, e) - factor[e] * recalled[8 * j + e]; });
    }
  }

  // O takes the place of V: each warp overwrites only what it read.
  __device__ void write_output(Panel& values, const Sums& o) {
    Operand rounded;
    round_all<T>(rounded, o);
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) store_block<true>(&values, j, warp_, rounded[j]);
    fence_for_async_readers();
  }

  // Stores this chunk's O, and refills the stage that held the last one's.
  __device__ void recycle_values(unsigned chunk, const Panel& values) {
    sync_threads(1 + Config::kPreparers + index_, kWarpgroupThreads);
    if (!is_copier()) return;
    if constexpr (!Config::kSummary) {
      args_.o.store(task_.segment.chunk(chunk), task_.head, panel_ * kChunk, &values);
      tma_commit();
      tma_wait_read<1>();
    }
    if (chunk > 0) start_loading_values(chunk - 1 + Config::kValueStages);
  }

  // Panels past the end of V load as zeros, which is what the columns of a summary's M need.
  __device__ void start_loading_values(unsigned chunk) {
    if (chunk >= task_.segment.chunks()) return;
    const int stage = chunk % Config::kValueStages;
    Barrier& loaded = shared_.values_loaded[index_][stage];
    loaded.arrive_expecting(sizeof(Panel));
    args_.v.load(&shared_.values[index_][stage], task_.segment.chunk(chunk), task_.v_head, panel_ * kChunk, loaded);
  }

  __device__ bool is_copier() const { return warp_ == 1 && elect_one(); }

  const ForwardArguments& args_;
  GdnShared<Config>& shared_;
  Task task_;
  int index_, warp_, panel_;
  StateSlice<Config::kKeyPanels> state_;
};

}  // namespace verglas::hopper::delta_rule
