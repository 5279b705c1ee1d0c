// One chunk of a sweep, by the equations at `ChunkOperands`. A warpgroup computes all of them transposed, for its 64
// rows of the state, so that each result is the register operand of the next product.
#pragma once

#include "engines/hopper/delta_rule/scan/state.cuh"
#include "engines/hopper/delta_rule/scan/value_ring.cuh"

namespace verglas::hopper::delta_rule {

/// sums = (diag(factors) sums')', rounded.
template <class T, class Factors>
__device__ void round_scaled(Strip& x, const Sums& sums, const Factors& factors, float sign = 1) {
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    const LaneColumns factor = factors.columns(j);
    round_block<T>(x[j], [&](int e) { return sign * factor[e] * sums[8 * j + e]; });
  }
}

/// `save(block, j)` is given each block of the entering state.
template <class Config, class Operands, class Ring, class Save>
__device__ void step_forwards(StateSlice<Config::kKeyPanels>& state, const Operands& x, Ring& values, unsigned step,
                              Save save) {
  using T = typename Config::T;
  constexpr bool kOutputs = Config::kSweep == Sweep::outputs;
  Sums o, u;

  state.template multiply<T>([&](const Block& s, int j) {
    wgmma<T>(u, s, along_rows(x.e, j), j > 0);
    if constexpr (kOutputs) wgmma<T>(o, s, along_rows(x.q, j), j > 0);
    save(s, j);
  });
  values.wait(step);
  wgmma_wait<0>(u);
  if constexpr (kOutputs) pin(o);

  Strip residual;
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    Values v;
    values.read(v, step, j);
    const LaneColumns write = x.factors.write.columns(j), erase = x.factors.erase.columns(j);
    round_block<T>(residual[j], [&](int e) { return write[e] * v[e] - erase[e] * u[8 * j + e]; });
  }
  wgmma_begin(residual);
  multiply_by_transpose<T>(u, residual, x.t, false);
  wgmma_commit();
  if constexpr (kOutputs) scale_columns(o, x.factors.read);
  scale(state.sums, x.factors.decay);
  wgmma_wait<0>(u);

  Strip update, carried;
  if constexpr (kOutputs) {
    round_all<T>(update, u);
    wgmma_begin(update, o);
    multiply_by_transpose<T>(o, update, x.p, true);
    wgmma_commit();
  }
  round_scaled<T>(carried, u, x.factors.carry);
  wgmma_begin(carried, state.sums);
  multiply<T>(state.sums, carried, x.k, true);
  wgmma_commit();
  if constexpr (kOutputs) wgmma_wait<1>(o);
  if constexpr (!Config::kSummary) values.write(step, kOutputs ? o : u);
  values.advance(step);
  wgmma_wait<0>(state.sums);
}

template <class Config, class Operands, class Ring, class Save>
__device__ void step_backwards(StateSlice<Config::kKeyPanels>& state, const Operands& x, Ring& values, unsigned step,
                               Save save) {
  using T = typename Config::T;
  Sums dz;

  state.template multiply<T>([&](const Block& d, int j) {
    wgmma<T>(dz, d, along_rows(x.k, j), j > 0);
    save(d, j);
  });
  values.wait(step);
  Strip d_o, read;
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) values.read(d_o[j], step, j);
  wgmma_wait<0>(dz);

  scale_columns(dz, x.factors.carry);
  wgmma_begin(d_o, dz);
  multiply<T>(dz, d_o, x.p, true);
  wgmma_commit();
  scale(state.sums, x.factors.decay);
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    const LaneColumns factor = x.factors.read.columns(j);
    round_block<T>(read[j], [&](int e) { return factor[e] * element<T>(d_o[j], e); });
  }
  wgmma_wait<0>(dz);

  Strip d_u, erased;
  round_all<T>(d_u, dz);
  wgmma_begin(d_u, read, state.sums);
  multiply<T>(dz, d_u, x.t, false);
  wgmma_commit();
  multiply<T>(state.sums, read, x.q, true);
  wgmma_commit();
  wgmma_wait<1>(dz);

  round_scaled<T>(erased, dz, x.factors.erase, -1);
  wgmma_begin(erased);
  multiply<T>(state.sums, erased, x.e, true);
  wgmma_commit();
  if constexpr (!Config::kSummary) values.write(step, dz);
  values.advance(step);
  wgmma_wait<0>(state.sums);
}

}  // namespace verglas::hopper::delta_rule
