// A consumer's work on one chunk, by the equations at `ChunkOperands`.
//
// Every equation is computed transposed, so that rows are value channels and columns are tokens or keys. Each result is
// then the A operand of the next wgmma, which can come from registers, and the state never passes through shared
// memory.
#pragma once

#include "engines/hopper/delta_rule/scan/saver.cuh"
#include "engines/hopper/delta_rule/scan/value_pipeline.cuh"

namespace verglas::hopper::delta_rule {

/// Multiplies each column of the accumulators by its factor, and rounds them to T.
template <class T, class Factors>
__device__ void round_scaled(FragmentRow& x, const Accumulators& acc, const Factors& factors, float sign = 1) {
#pragma unroll
  for (int j = 0; j < kFragments; ++j) {
    const LaneColumns factor = factors.columns(j);
    round_fragment<T>(x[j], [&](int e) { return sign * factor[e] * acc[8 * j + e]; });
  }
}

/// Replaces x, which holds E S, by the residual write V - erase E S.
template <class Pipeline, class Factors>
__device__ void subtract_from_values(Accumulators& x, const FragmentRow& packed, const Pipeline& values, unsigned step,
                                     const Factors& factors) {
#pragma unroll
  for (int j = 0; j < kFragments; ++j) {
    Values v;
    values.weigh(v, packed[j], step, j);
    const LaneColumns write = factors.write.columns(j), erase = factors.erase.columns(j);
#pragma unroll
    for (int e = 0; e < 8; ++e) x[8 * j + e] = write[e] * v[e] - erase[e] * x[8 * j + e];
  }
}

/// Rounds x to fp16 for the MMA with the triangular inverse, which is fp16 whatever the call's dtype `T` is. Rows that
/// are outside fp16's range are scaled first.
template <class T>
__device__ RowScale<T> round_for_solve(FragmentRow& operand, Accumulators& x) {
  // Rounding before the range check hides the latency of its warp vote. Usually no row needs a scale.
  round_all<gpu::fp16>(operand, x);
  const RowScale<T> scale(x);
  if (!scale.is_one()) {
    scale.apply(x);
    round_all<gpu::fp16>(operand, x);
  }
  return scale;
}

/// Prepares that MMA's result for rounding to the dtype `T`, and returns the scale that is still on it. For bfloat16
/// the scale is undone here. For fp16 it stays, so a later MMA that reads the result must accumulate at the same scale.
template <class T>
__device__ auto fit_solution(Accumulators& solution, const RowScale<T>& scale) {
  if constexpr (std::is_same_v<T, gpu::fp16>) {
    return scale;
  } else {
    scale.undo(solution);
    return NoScale{};
  }
}

/// A step leaves the state's last MMA in flight, and returns the scale to undo on the state after that. `Registers` is
/// how many each thread has. The scales only keep operands in fp16's range (see row_scale.cuh), and are usually 1.
template <int Registers, class Config, class Operands, class Pipeline>
__device__ auto step_forwards(unsigned step, StateSlice<Config::kKeyTiles>& state, const Operands& x, Pipeline& values,
                              const ChunkSaver<Config>& saver, bool is_padding) {
  using T = typename Config::T;
  constexpr bool kOutputs = Config::kOutputs;
  // The next state depends on E S but not on Q S. If the whole rounded state fits in registers, Q S is committed
  // separately, and overlaps the computation of the residual.
  constexpr bool kDefersQ = kOutputs && Registers >= 112 + 48 * Config::kKeyTiles;
  Accumulators o, u;

  const auto state_scale = fit_to_range<T>(state.acc);
  // u = E S and o = Q S. The state is decayed while those MMAs run.
  if constexpr (kDefersQ) {
    Fragment s[Config::kKeyTiles * kFragments];
    wgmma_wait<0>();  // see StateSlice::multiply
    round_all<T>(s, state.acc);
    wgmma_fence(s);
    multiply_by_transpose<T>(u, s, x.e, false);
    wgmma_commit();
    multiply_by_transpose<T>(o, s, x.q, false);
    wgmma_commit();
  } else {
    state.template multiply<T>([&](const Fragment& s, int j) {
      wgmma<T>(u, s, along_rows(x.e, j), j > 0);
      if constexpr (kOutputs) wgmma<T>(o, s, along_rows(x.q, j), j > 0);
    });
  }
  saver.store_state(state, state_scale);
  state_scale.undo(state.acc);
  scale(state.acc, x.factors.decay);
  fence_operand(state.acc);
  FragmentRow residual;
  values.read(residual, step);
  wgmma_wait<kDefersQ ? 1 : 0>(u);

  // U = T (write V - erase E S). o is scaled by `read` while that MMA runs.
  state_scale.undo(u);
  subtract_from_values(u, residual, values, step, x.factors);
  const RowScale<T> residual_scale = round_for_solve<T>(residual, u);
  wgmma_fence(residual);
  multiply_by_transpose<gpu::fp16>(u, residual, x.t, false);
  wgmma_commit();
  if constexpr (kOutputs) {
    wgmma_wait<1>(o);
    state_scale.undo(o);
    scale_columns(o, x.factors.read);
  }
  wgmma_wait<0>(u);

  // O = o + P strength U, and S+ = decay S + K' carry U.
  const auto u_scale = fit_solution(u, residual_scale);
  saver.store_update(u, u_scale);
  u_scale.apply(state.acc);
  FragmentRow update, carried;
  if constexpr (kOutputs) {
    u_scale.apply(o);
    round_scaled<T>(update, u, x.factors.strength);
    wgmma_fence(update, o);
    multiply_by_transpose<T>(o, update, x.p, true);
    wgmma_commit();
  }
  round_scaled<T>(carried, u, x.factors.carry);
  wgmma_fence(carried, state.acc);
  state.template add_product<T>(carried, x.k);
  wgmma_commit();
  if constexpr (kOutputs) {
    wgmma_wait<1>(o);
    u_scale.undo(o);
    is_padding ? values.write_zeros(step) : values.write(step, o);
  }
  values.finish(step);
  return u_scale;
}

template <class Config, class Operands, class Pipeline>
__device__ auto step_backwards(unsigned step, StateSlice<Config::kKeyTiles>& state, const Operands& x, Pipeline& values,
                               const ChunkSaver<Config>& saver) {
  using T = typename Config::T;
  Accumulators dz;

  const auto state_scale = fit_to_range<T>(state.acc);
  // dz = K D.
  state.template multiply<T>([&](const Fragment& d, int j) { wgmma<T>(dz, d, along_rows(x.k, j), j > 0); });
  saver.store_state(state, state_scale);
  state_scale.undo(state.acc);
  FragmentRow d_o, read;
  values.read(d_o, step);
  wgmma_wait<0>(dz);

  // dz = carry K D + P' dO. The state is decayed, and dO scaled by `read`, while that MMA runs.
  state_scale.undo(dz);
  scale_columns(dz, x.factors.carry);
  wgmma_fence(d_o, dz);
  multiply<T>(dz, d_o, x.p, true);
  wgmma_commit();
  scale(state.acc, x.factors.decay);
#pragma unroll
  for (int j = 0; j < kFragments; ++j) {
    const LaneColumns factor = x.factors.read.columns(j);
    round_fragment<T>(read[j], [&](int e) { return factor[e] * element<T>(d_o[j], e); });
  }
  wgmma_wait<0>(dz);

  // dZ = T' dz, and the state gains Q' read dO.
  FragmentRow d_u, erased;
  const RowScale<T> d_u_scale = round_for_solve<T>(d_u, dz);
  wgmma_fence(d_u, read, state.acc);
  multiply<gpu::fp16>(dz, d_u, x.t, false);
  wgmma_commit();
  state.template add_product<T>(read, x.q);
  wgmma_commit();
  wgmma_wait<1>(dz);

  // The state gains -E' erase dZ.
  const auto dz_scale = fit_solution(dz, d_u_scale);
  round_scaled<T>(erased, dz, x.factors.erase, -1);
  if constexpr (std::is_same_v<T, gpu::fp16>) {
    wgmma_wait<0>(state.acc);
    dz_scale.apply(state.acc);
    fence_operand(state.acc);
  }
  wgmma_fence(erased);
  state.template add_product<T>(erased, x.e);
  wgmma_commit();
  saver.store_d_z_scale(dz_scale);
  if constexpr (!Config::kSummary) values.write(step, dz);
  values.finish(step);
  return dz_scale;
}

}  // namespace verglas::hopper::delta_rule
