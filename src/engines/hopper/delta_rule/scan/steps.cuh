// A consumer's work on one chunk, by the equations at `ChunkOperands`.
//
// Every equation is computed transposed, so that rows are value channels and columns are tokens or keys. Each result is
// then the A operand of the next wgmma, which can come from registers, and the state never passes through shared
// memory.
#pragma once

#include "engines/hopper/delta_rule/scan/saver.cuh"
#include "engines/hopper/delta_rule/scan/value_pipeline.cuh"

namespace verglas::hopper::delta_rule {

/// A diagonal factor's entries for the lane's columns, in registers. Loads from shared memory crawl while wgmmas read
/// it, so a step starts each of these well before it is needed.
struct LoadedColumns {
  LaneColumns fragments[kFragments];
  __device__ LaneColumns columns(int fragment) const { return fragments[fragment]; }
};
/// With more than `kHead` keys there are no registers for that, and the factor stays where it is.
template <class Config, class Factor>
__device__ decltype(auto) load_columns(const Factor& x) {
  if constexpr (std::is_same_v<Factor, PerToken> && Config::kKeyTiles <= kHeadTiles) {
    return LoadedColumns{x.columns(0), x.columns(1), x.columns(2), x.columns(3)};
  } else {
    return x;
  }
}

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
template <class Pipeline, class Write, class Erase>
__device__ void subtract_from_values(Accumulators& x, const FragmentRow& packed, const Pipeline& values, unsigned step,
                                     const Write& write, const Erase& erase) {
#pragma unroll
  for (int j = 0; j < kFragments; ++j) {
    Values v;
    values.weigh(v, packed[j], step, j);
    const LaneColumns of_v = write.columns(j), of_x = erase.columns(j);
#pragma unroll
    for (int e = 0; e < 8; ++e) x[8 * j + e] = of_v[e] * v[e] - of_x[e] * x[8 * j + e];
  }
}

/// The same while E S is still in flight: it loads the other operands, and waits for all but `Pending` batches of MMAs.
template <class Config, int Pending, class Scale, class Pipeline, class Factors>
__device__ void form_residual(Accumulators& x, const Scale& scale, FragmentRow& packed, const Pipeline& values,
                              unsigned step, const Factors& factors) {
  const auto await_operands = [&] {
    values.read(packed, step);
    wgmma_wait<Pending>(x);
    scale.undo(x);
  };
  if constexpr (std::is_same_v<decltype(factors.erase), Ones>) {
    const auto& write = load_columns<Config>(factors.write);
    await_operands();
    subtract_from_values(x, packed, values, step, write, Ones{});
  } else {
    // With a scalar gate, `write` only balances keys that are not normalised.
    const auto& erase = load_columns<Config>(factors.erase);
    await_operands();
    __builtin_expect(values.keys_are_normalised(), 1)
        ? subtract_from_values(x, packed, values, step, Ones{}, erase)
        : subtract_from_values(x, packed, values, step, factors.write, erase);
  }
}

/// Rounds x to fp16 for the MMA with the triangular inverse, which is fp16 whatever the call's dtype `T` is. Rows that
/// are outside fp16's range are scaled first.
template <class T>
__device__ RowScale<T> round_for_solve(FragmentRow& operand, Accumulators& x) {
  // Rounding before the range check hides the latency of its warp vote. Usually no row needs a scale.
  round_all<gpu::fp16>(operand, x);
  const RowScale<T> scale(x);
  if (__builtin_expect(!scale.is_one(), 0)) {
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
  // separately, and overlaps the computation of the residual. Each tile of keys takes 32 registers, and 16 rounded.
  constexpr bool kDefersQ = kOutputs && Registers >= 112 + 48 * Config::kKeyTiles;
  Accumulators o, u;

  const auto state_scale = fit_to_range<T>(state.acc);
  // The state is decayed while the warp would otherwise wait: for Q S, or if that is deferred, for U.
  const auto decay_state = [&] {
    state_scale.undo(state.acc);
    scale(state.acc, x.factors.decay);
    fence_operand(state.acc);
  };
  // u = E S and o = Q S.
  if constexpr (kDefersQ) {
    Fragment s[Config::kKeyTiles * kFragments];
    wgmma_wait<0>();  // see StateSlice::multiply
    round_all<T>(s, state.acc);
    wgmma_fence(s);
    multiply_by_transpose<T>(u, s, x.e, false);
    wgmma_commit();
    multiply_by_transpose<T>(o, s, x.q, false);
    wgmma_commit();
    saver.store_state(s, state_scale);
  } else {
    state.template multiply<T>([&](const Fragment& s, int j) {
      wgmma<T>(u, s, along_rows(x.e, j), j > 0);
      if constexpr (kOutputs) wgmma<T>(o, s, along_rows(x.q, j), j > 0);
    });
    saver.store_state(state.acc, state_scale);
    decay_state();
  }

  // U = T (write V - erase E S). o is scaled by `read` while that MMA runs.
  FragmentRow residual;
  form_residual<Config, kDefersQ ? 1 : 0>(u, state_scale, residual, values, step, x.factors);
  const auto& read = load_columns<Config>(x.factors.read);
  const RowScale<T> residual_scale = round_for_solve<T>(residual, u);
  wgmma_fence(residual);
  multiply_by_transpose<gpu::fp16>(u, residual, x.t, false);
  wgmma_commit();
  if constexpr (kOutputs) {
    wgmma_wait<1>(o);
    state_scale.undo(o);
    scale_columns(o, read);
    fence_operand(o);
  }
  const auto& carry = load_columns<Config>(x.factors.carry);
  if constexpr (kDefersQ) decay_state();
  wgmma_wait<0>(u);

  // O = o + P strength U, and S+ = decay S + K' carry U.
  const auto u_scale = fit_solution(u, residual_scale);
  u_scale.apply(state.acc);
  FragmentRow update, carried;
  if constexpr (kOutputs) {
    u_scale.apply(o);
    round_all<T>(update, u);
    if constexpr (!kStrengthIsInP<Config>) {
      saver.store_update(update, u_scale);
      round_scaled<T>(update, u, x.factors.strength);
    }
    wgmma_fence(update, o);
    multiply_by_transpose<T>(o, update, x.p, true);
    wgmma_commit();
  }
  round_scaled<T>(carried, u, carry);
  wgmma_fence(carried, state.acc);
  state.template accumulate<T>(carried, x.k);
  wgmma_commit();
  if constexpr (kOutputs) {
    if constexpr (kStrengthIsInP<Config>) saver.store_update(update, u_scale);
    wgmma_wait<1>(o);
    u_scale.undo(o);
    __builtin_expect(is_padding, 0) ? values.write_zeros(step) : values.write(step, o);
  }
  values.finish(step);
  return u_scale;
}

/// The same for a consumer that has no registers for o beside u, in bfloat16 with a vector gate. It rounds the state a
/// second time, to compute Q S once U is known.
template <class Config, class Operands, class Pipeline>
__device__ NoScale step_forwards_serially(unsigned step, StateSlice<Config::kKeyTiles>& state, const Operands& x,
                                          Pipeline& values, const ChunkSaver<Config>& saver, bool is_padding) {
  using T = gpu::bf16;
  static_assert(std::is_same_v<typename Config::T, T> && Config::kOutputs &&
                std::is_same_v<decltype(x.factors.erase), Ones>);
  Accumulators erased, u, o;
  FragmentRow residual, update;

  state.template multiply<T>([&](const Fragment& s, int j) { wgmma<T>(erased, s, along_rows(x.e, j), j > 0); });
  saver.store_state(state.acc, NoScale{});
  wgmma_wait<0>(erased);
  values.read(residual, step);
  subtract_from_values(erased, residual, values, step, x.factors.write, Ones{});
  const RowScale<T> residual_scale = round_for_solve<T>(residual, erased);
  wgmma_fence(residual);
  multiply_by_transpose<gpu::fp16>(u, residual, x.t, false);
  wgmma_commit();
  wgmma_wait<0>(u);
  residual_scale.undo(u);
  // U waits in the place of V.
  values.write(step, u);
  __syncwarp();

  fence_operand(state.acc);
  state.template multiply<T, true>([&](const Fragment& s, int j) { wgmma<T>(o, s, along_rows(x.q, j), j > 0); });
  scale(state.acc, x.factors.decay);
  wgmma_wait<0>(o);
  values.read_again(update, step);
  wgmma_fence(update, o, state.acc);
  multiply_by_transpose<T>(o, update, x.p, true);
  wgmma_commit();
  state.template accumulate<T>(update, x.k);
  wgmma_commit();
  saver.store_update(update, NoScale{});
  wgmma_wait<1>(o);
  __builtin_expect(is_padding, 0) ? values.write_zeros(step) : values.write(step, o);
  values.finish(step);
  return {};
}

/// A step of the reverse scan. `state` is then D, the gradient of the state, and the values are dO.
template <class Config, class Operands, class Pipeline>
__device__ auto step_backwards(unsigned step, StateSlice<Config::kKeyTiles>& state, const Operands& x, Pipeline& values,
                               const ChunkSaver<Config>& saver) {
  using T = typename Config::T;
  Accumulators dz;

  const auto state_scale = fit_to_range<T>(state.acc);
  // dz = K D.
  state.template multiply<T>([&](const Fragment& d, int j) { wgmma<T>(dz, d, along_rows(x.k, j), j > 0); });
  saver.store_state(state.acc, state_scale);
  state_scale.undo(state.acc);
  FragmentRow d_o, read;
  const auto& carry = load_columns<Config>(x.factors.carry);
  values.read(d_o, step);
  wgmma_wait<0>(dz);

  // dz = carry K D + P' dO. The state is decayed, and dO scaled by `read`, while that MMA runs.
  state_scale.undo(dz);
  scale_columns(dz, carry);
  fence_operand(dz);
  const auto& of_d_o = load_columns<Config>(x.factors.read);
  wgmma_fence(d_o, dz);
  multiply<T>(dz, d_o, x.p, true);
  wgmma_commit();
  scale(state.acc, x.factors.decay);
#pragma unroll
  for (int j = 0; j < kFragments; ++j) {
    const LaneColumns factor = of_d_o.columns(j);
    round_fragment<T>(read[j], [&](int e) { return factor[e] * element<T>(d_o[j], e); });
  }
  wgmma_wait<0>(dz);

  // dZ = T' dz, and the state gains Q' read dO.
  FragmentRow d_u, erased;
  const auto& erase = load_columns<Config>(x.factors.erase);
  const RowScale<T> d_u_scale = round_for_solve<T>(d_u, dz);
  wgmma_fence(d_u, read, state.acc);
  multiply<gpu::fp16>(dz, d_u, x.t, false);
  wgmma_commit();
  state.template accumulate<T>(read, x.q);
  wgmma_commit();
  wgmma_wait<1>(dz);

  // The state gains -E' erase dZ.
  const auto dz_scale = fit_solution(dz, d_u_scale);
  round_scaled<T>(erased, dz, erase, -1);
  if constexpr (std::is_same_v<T, gpu::fp16>) {
    wgmma_wait<0>(state.acc);
    dz_scale.apply(state.acc);
    fence_operand(state.acc);
  }
  wgmma_fence(erased);
  state.template accumulate<T>(erased, x.e);
  wgmma_commit();
  saver.store_d_z_scale(dz_scale);
  if constexpr (!Config::kSummary) values.write(step, dz);
  values.finish(step);
  return dz_scale;
}

}  // namespace verglas::hopper::delta_rule
