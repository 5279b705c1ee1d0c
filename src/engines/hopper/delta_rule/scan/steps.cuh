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

/// Scales each row by a power of two, so that its largest entry is near the top of fp16's range. Returns the inverses.
__device__ inline LaneRows fit_rows_to_fp16(Sums& sums) {
  constexpr uint32_t kOne = 1 << 23, kTop = 14 * kOne;
  float largest[4] = {};
#pragma unroll
  for (int i = 0; i < 8 * kBlocks; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(sums[i]));
  const LaneRows unit = for_rows([&](int e) {
    uint32_t bits = max(__float_as_uint(fmaxf(largest[e], largest[e + 1])), kTop + kOne);
    for (int distance = 1; distance < 4; distance *= 2)
      bits = max(bits, __shfl_xor_sync(gpu::kAllLanes, bits, distance));
    return __uint_as_float(bits / kOne * kOne - kTop);
  });
#pragma unroll
  for (int i = 0; i < 8 * kBlocks; ++i) sums[i] *= __uint_as_float(254 * kOne - __float_as_uint(unit[i % 8]));
  return unit;
}

__device__ inline void scale_both(Sums& sums, LaneRows rows, const PerToken& columns) {
#pragma unroll
  for (int i = 0; i < 8 * kBlocks; ++i) sums[i] *= rows[i % 8];
  scale_columns(sums, columns);
}

/// `save(block, j)` is given each block of the entering state. A step leaves the state's last product in flight.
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
  scale(state.sums, x.factors.decay);
  pin(state.sums);
  values.wait(step);
  wgmma_wait<0>(u);
  if constexpr (kOutputs) pin(o);

  Strip residual;
  values.read(residual, step);
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    Values v;
    values.weigh(v, residual[j], step, j);
    const LaneColumns write = x.factors.write.columns(j), erase = x.factors.erase.columns(j);
    round_block<T>(residual[j], [&](int e) { return write[e] * v[e] - erase[e] * u[8 * j + e]; });
  }
  wgmma_begin(residual);
  multiply_by_transpose<T>(u, residual, x.t, false);
  wgmma_commit();
  if constexpr (kOutputs) scale_columns(o, x.factors.read);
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
  values.finish(step);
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
  values.read(d_o, step);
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

  constexpr bool kRescales = requires { x.factors.grow; } && kSolvesInFp16<Config>;
  using Solved = std::conditional_t<kRescales, gpu::fp16, T>;
  LaneRows unit{};
  if constexpr (kRescales) unit = fit_rows_to_fp16(dz);
  Strip d_u, erased;
  round_all<Solved>(d_u, dz);
  wgmma_begin(d_u, read, state.sums);
  multiply<Solved>(dz, d_u, x.t, false);
  wgmma_commit();
  multiply<T>(state.sums, read, x.q, true);
  wgmma_commit();
  wgmma_wait<1>(dz);
  if constexpr (kRescales) scale_both(dz, unit, x.factors.grow);

  round_scaled<T>(erased, dz, x.factors.erase, -1);
  wgmma_begin(erased);
  multiply<T>(state.sums, erased, x.e, true);
  wgmma_commit();
  if constexpr (!Config::kSummary) values.write(step, dz);
  values.finish(step);
}

}  // namespace verglas::hopper::delta_rule
