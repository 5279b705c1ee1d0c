// Prepares one chunk with a vector gate: computes T and P and, if they are wanted, Q, E and K. prepared_chunk.cuh
// defines them. After the phase in anchors.cuh, warp w takes block w of the tokens, and loops over the channels twice.
//
// The first loop decays the block's rows in place, and sums the scores of the pairs inside the block. With the anchors
// n, and leaving out `kExponentBias`:
//
//   q and e become q 2^(G - n[w]) and e 2^(G - n[w]),     k becomes k 2^(n[w + 1] + r - G)
//
// The second loop multiplies those q and e by the keys of each earlier block, times the powers of two between the
// anchors. One more power of two turns each of q, e and k into Q, E and K.
#pragma once

#include "engines/hopper/delta_rule/inverse.cuh"
#include "engines/hopper/delta_rule/norms.cuh"
#include "engines/hopper/delta_rule/vector/steep_scores.cuh"

namespace verglas::hopper::delta_rule {

/// The shared memory that one preparing warpgroup keeps to itself.
template <class T>
struct VectorScratch {
  union {
    OwnAnchors<T> own;
    LowerFragments fragments[kInverseTerms<T>];
  };
  Crossings<T> crossings;

  /// The length of each key in the balanced recurrence, for fp16, which has no use for `to_end`.
  __device__ PerToken& key_lengths() { return reinterpret_cast<PerToken&>(crossings.to_end); }
};

/// Where the results besides T and P go. Either pointer may be null.
struct VectorOutputs {
  /// If this is given, Q, E and K replace q, g and k in their tiles. That takes bfloat16.
  VectorFactors<kHeadTiles>* factors;
  /// For a scan whose producer applies the decays.
  PreparedVectorChunk* kept;
  /// Whether that also receives what a look-back needs.
  bool looks_back = false;
};

/// One warpgroup calls `sum_scores`, `invert` and `emit`, in that order. `MayHaveB` is false if the call cannot be
/// GDN-2, whose loops take the most registers.
template <class T, bool MayHaveB = true>
class VectorPreparation {
 public:
  /// `barrier` is a named barrier of the warpgroup. The tiles may still be loading.
  __device__ VectorPreparation(const KeyInputs& in, KeyTiles<T> tiles, VectorScratch<T>& scratch, VectorOutputs outputs,
                               Chunk chunk, int head, int warp, int barrier)
      : in_(in),
        tiles_(tiles),
        scratch_(scratch),
        outputs_(outputs),
        tokens_(chunk.size),
        warp_(warp),
        barrier_(barrier) {
    if (has_b()) return;
    gpu::unrolled<2>([&](int i) { beta_bits_[i] = fetch_beta(chunk, head, min(token_of(2 * i), chunk.size - 1)); });
  }

  /// A barrier must come between the last chunk's `invert` and this.
  __device__ void sum_scores(GateParameters parameters) {
    sum_gates(parameters);
    measure_rows();
    sync();
    if (has_tokens()) {
      has_b() ? add_own_block<true>() : add_own_block<false>();
    } else if (makes_operands()) {
      for (int column = 0; column < key_columns(in_); ++column) store_fragment(tiles_.e(), warp_, column, {});
    }
    // After this barrier, the inverse's fragments may overwrite the tables of the first loop.
    sync();
    if constexpr (!kHasUnitRows) find_corrections();
    round_scores(0);
    if (has_tokens())
      gpu::with_constant<0, kFragments - 1, 1>(warp_, [&](auto block) VERGLAS_INLINED { add_earlier_blocks<block>(); });
  }

  /// Leaves this warp's rows of T and P in its registers. Q, E and K are ready after a proxy fence and a barrier.
  __device__ void invert() {
#pragma unroll
    for (int distance = 1; distance < kFragments; ++distance) {
      if (distance > warp_) break;
      round_scores(distance);
    }
    keep_lower(p_[0], 0);
    invert_diagonal(inverse_[0]);
    scratch_.fragments[0].store(warp_, warp_, inverse_[0]);
    sync();
    invert_row(inverse_, scratch_.fragments, warp_);
    if (makes_operands()) finish_keys();
  }

  /// Stores this warp's rows of T and P, up to the diagonal.
  __device__ void emit(Triangles& target) const {
    // One address serves all the stores.
    uint32_t* const own = &target.t.matrices[2 * warp_][2 * warp_][lane_index()];
    constexpr int kColumn = 32, kRow = kChunk / 8 * kColumn, kMatrix = kChunk / 8 * kRow;
#pragma unroll
    for (int distance = 0; distance < kFragments; ++distance) {
      if (distance > warp_) break;
      gpu::unrolled<4>([&](int i) {
        const int at = i % 2 * kRow + (i / 2 - 2 * distance) * kColumn;
        if (i != 2 || distance > 0) own[at] = inverse_[distance][i], own[kMatrix + at] = p_[distance][i];
      });
    }
  }

 private:
  struct RowScales {
    LaneRows q, e, k;
  };
  enum Matrix : int { kP, kA };
  enum Rows : int { kQ, kK, kE };

  // fp16 has the range only for rows of unit length, so there the scores are multiplied by the rows' lengths later.
  static constexpr bool kHasUnitRows = std::is_same_v<T, gpu::fp16>;
  static constexpr float kUnbias = 1.0F / (int64_t{1} << kExponentBias<T>);
  // Its only purpose is to keep a row of zeros finite.
  static constexpr float kTinyEpsilon = 1e-30F;

  __device__ void sync() const { named_barrier_sync(barrier_, kWarpgroupThreads); }
  __device__ bool has_b() const { return MayHaveB && in_.has_b(); }
  // Q, E and K.
  __device__ bool makes_operands() const { return !kHasUnitRows && outputs_.factors != nullptr; }
  __device__ bool has_tokens() const { return tokens_ > warp_ * kFragmentSize; }
  __device__ RowScales units() const { return {q_unit_, k_unit_, k_unit_}; }
  // Those of the rows of the balanced recurrence.
  __device__ RowScales lengths() const {
    const auto of = [](LaneRows x, LaneRows unit) {
      return for_rows([&](int e) { return __fdividef(x[e], unit[e]); });
    };
    return {of(factors_.q, q_unit_), of(factors_.e, k_unit_), of(factors_.k, k_unit_)};
  }

  __device__ int token_of(int e) const { return warp_ * kFragmentSize + row_of(e); }

  // It takes no branch, so nothing waits for the load until it is used.
  __device__ uint32_t fetch_beta(Chunk chunk, int head, int token) const {
    const int is_wide = in_.beta.dtype == DType::float32;
    const std::byte* address =
        in_.beta.as<std::byte>() + in_.beta.offset(chunk.batch, chunk.begin + token, head) * (is_wide ? 4 : 2);
    uint32_t bits;
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p ld.global.nc.u32 %0, [%1]; @!p ld.global.nc.u16 %0, [%1]; }"
                 : "=r"(bits)
                 : "l"(address), "r"(is_wide));
    return bits;
  }
  __device__ float beta(int e) const {
    const uint32_t bits = beta_bits_[e / 2];
    const float input = in_.beta.dtype == DType::float32 ? __uint_as_float(bits) : gpu::unpack<T>(bits).x;
    return has_b() ? 1 : token_of(e) < tokens_ ? in_.activations.beta(input) : 0;
  }

  __device__ void sum_gates(GateParameters parameters) const {
    float slowest = -INFINITY;
    if (2 * warp_ < key_columns(in_)) {
      const GateSums<T> sums(in_, tiles_.g(), parameters, tokens_, warp_, outputs_.kept);
      sums.write_anchors(scratch_.own, scratch_.crossings, makes_operands());
      if (makes_operands()) sums.write_to_end(scratch_.crossings, outputs_.factors->decay);
      if (outputs_.looks_back) slowest = sums.slowest_decay();
    }
    if (outputs_.looks_back && lane_index() == 0) outputs_.kept->slowest_decays[warp_] = slowest;
  }

  // Finds the norms of the warp's rows, and their `RowFactors`.
  __device__ void measure_rows() {
    const float epsilon = in_.normalise ? kNormEpsilon : kTinyEpsilon;
    q_unit_ = kHasUnitRows ? inverse_norms_by_mma<T>(tiles_.q(), warp_, epsilon)
                           : rounded_inverse_norms<4>(tiles_.q(), warp_, epsilon);
    // With one beta for a normalised key, `find_corrections` also undoes an error in the norm.
    k_unit_ = kHasUnitRows || has_b() || !in_.normalise ? inverse_norms_by_mma<T>(tiles_.k(), warp_, epsilon)
                                                        : rounded_inverse_norms<2>(tiles_.k(), warp_, epsilon);
    LaneRows write = for_rows([&](int e) { return beta(e); });
    if (__builtin_expect(in_.normalise, 1)) {
      factors_ = {.q = for_rows([&](int e) { return in_.scale * q_unit_[e]; }),
                  .e = for_rows([&](int e) { return write[e] * k_unit_[e]; }),
                  .k = k_unit_};
      step_sizes_ = for_rows([&](int e) { return write[e] * (1 - kNormEpsilon * k_unit_[e] * k_unit_[e]); });
    } else {
      const LaneRows shrink = balance(false, k_unit_);
      write = for_rows([&](int e) { return __fdividef(write[e], shrink[e]); });
      factors_ = {.q = {in_.scale, in_.scale}, .e = write, .k = shrink};
      const RowScales length = lengths();
      step_sizes_ = for_rows([&](int e) { return length.e[e] * length.k[e]; });
    }
    if constexpr (kHasUnitRows) scratch_.key_lengths().set_rows(warp_, lengths().k);
    if (makes_operands()) outputs_.factors->write.set_rows(warp_, write);
    if (outputs_.kept != nullptr) keep_rows(*outputs_.kept, write);
  }

  __device__ void keep_rows(PreparedVectorChunk& kept, LaneRows write) const {
    if (outputs_.looks_back) {
      // GDN-2's steps can lengthen the state.
      const bool contracts = !has_b() && all_contract({step_sizes_[0], step_sizes_[2]});
      if (lane_index() == 0) kept.contracts[warp_] = contracts;
    }
    kept.write.set_rows(warp_, write);
    if (lane_index() % 4 != 0) return;
#pragma unroll
    for (int e = 0; e < 4; e += 2) kept.rows[token_of(e)] = {factors_.q[e], factors_.k[e], factors_.e[e]};
  }

  struct RawRows {
    Fragment q, k;

    __device__ explicit RawRows(FragmentCursor at) {
      gpu::ldmatrix(q, at.address(kQ)), gpu::ldmatrix(k, at.address(kK));
    }
  };
  struct WideRows {
    Values q, e, k;
  };
  template <bool HasB>
  __device__ WideRows widen(const RawRows& raw, unsigned column, const RowScales& factors) const {
    Values b = {1, 1, 1, 1, 1, 1, 1, 1};
    if constexpr (HasB) load_b<T, false>(b, tiles_.b(), warp_, column, in_.activations);
    WideRows x;
    assign(x.q, [&](int e) { return element<T>(raw.q, e) * factors.q[e]; });
    assign(x.e, [&](int e) { return b[e] * (element<T>(raw.k, e) * factors.e[e]); });
    assign(x.k, [&](int e) { return element<T>(raw.k, e) * factors.k[e]; });
    return x;
  }

  // What one step of the first loop reads.
  struct Step {
    FragmentCursor at;
    // G - n[w] + B, once `logs` are added.
    FragmentAccumulators exponent;
    LogDecays logs;
    RawRows rows;
    LaneColumns span;
  };
  __device__ Step load_step(unsigned column, FragmentCursor at) const {
    return {at, FragmentAccumulators(scratch_.own.start[column][warp_][lane_index() % 4]),
            LogDecays::load(at.address(kE)), RawRows(at), scratch_.own.span[column][warp_][lane_index() % 4]};
  }

  // They could underflow in a mild block, so they take the route of steep gates, where all rows have unit length.
  __device__ bool has_tiny_rows() const {
    const auto is_tiny = [&](int e) {
      return token_of(e) < tokens_ &&
             (fabsf(factors_.q[e]) < kLeastLength * q_unit_[e] || factors_.k[e] < kLeastLength * k_unit_[e]);
    };
    return !kHasUnitRows && __any_sync(gpu::kAllLanes, is_tiny(0) || is_tiny(2)) != 0;
  }
  __device__ unsigned make_all_steep(unsigned columns) const {
    scratch_.own.to_start[lane_index() / 4][warp_][lane_index() % 4] = {};
    __syncwarp();
    return (1U << columns) - 1;
  }

  // The first loop. Loads and MMAs are slow beside wgmmas, so each step starts those of the next.
  template <bool HasB>
  __device__ void add_own_block() {
    const unsigned columns = key_columns(in_);
    const unsigned steep = has_tiny_rows() ? make_all_steep(columns) : scratch_.crossings.steep_columns(warp_, columns);
    tiles_.g().gather_logs(warp_, columns);
    if (steep != 0) add_steep_columns<HasB>(steep);
    if constexpr (HasB) step_sizes_ = {};
    FragmentCursor at(fragment_address<false>(tiles_.q(), warp_, 0));
    Step next = load_step(0, at);
    next.logs.add_prefix(next.exponent);
#pragma unroll 1
    for (unsigned first = 0; first < columns; first += 2) {
      gpu::unrolled<2>([&](int i) VERGLAS_INLINED {
        const unsigned column = first | i;
        const Step step = next;
        // What the last step loads is not used.
        if (i == 0 || column + 1 < columns) at.advance(column);
        next = load_step((column + 1) % kHeadFragments, at);
        decay_block<HasB>(column, step, next);
      });
    }
  }

  template <bool HasB>
  __device__ void decay_block(unsigned column, const Step& step, Step& next) {
    const auto [to_start, low] = scratch_.own.to_start[column][warp_][lane_index() % 4];
    const WideRows x = widen<HasB>(step.rows, column, kHasUnitRows ? units() : factors_);
    if constexpr (HasB && !kHasUnitRows)
      gpu::unrolled<8>([&](int i) { step_sizes_.values[i / 2 % 2] += x.e[i] * x.k[i]; });
    Fragment q, e, k;
    Values later;
    assign(later, [&](int i) { return gpu::fast_exp2(step.exponent[i]); });
    round_fragment<T>(q, [&](int i) { return x.q[i] * later[i]; });
    round_fragment<T>(e, [&](int i) { return x.e[i] * later[i]; });
    round_fragment<T>(k, [&](int i) { return x.k[i] * gpu::fast_exp2(step.span[i] - step.exponent[i]); });
    next.logs.add_prefix(next.exponent);
    stmatrix(step.at.address(kQ), q);
    stmatrix(step.at.address(kE), e);
    stmatrix(step.at.address(kK), k);
    kHasUnitRows ? to_start.apply(k) : to_start.apply(k, low);
    scores_[0][kP].template add<T>(q, k);
    scores_[0][kA].template add<T>(e, k);
  }

  template <bool HasB>
  __device__ void add_steep_columns(unsigned steep) {
    SteepScores sums;
#pragma unroll 1
    for (; steep != 0; steep &= steep - 1) {
      const unsigned column = __ffs(steep) - 1;
      const FragmentCursor at(fragment_address<false>(tiles_.q(), warp_, column));
      const WideRows x = widen<HasB>(RawRows(at), column, units());
      SteepScores::Rows rows;
      round_fragment<gpu::fp16>(rows.q, [&](int i) { return x.q[i]; });
      round_fragment<gpu::fp16>(rows.e, [&](int i) { return x.e[i]; });
      round_fragment<gpu::fp16>(rows.k, [&](int i) { return x.k[i]; });
      sums.add(rows, LogDecays::load(at.address(kE)));
    }
    const RowScales length = lengths();
    gpu::unrolled<8>([&](int e) {
      const float key_length = __shfl_sync(gpu::kAllLanes, length.k.values[e / 4], column_of(e % 2) * 4);
      scores_[0][kP].halves[e / 4][e % 4] = sums.at(kP, e) * (kHasUnitRows ? 1 : length.q[e] * key_length);
      scores_[0][kA].halves[e / 4][e % 4] = sums.at(kA, e) * (kHasUnitRows ? 1 : length.e[e] * key_length);
    });
  }

  // The second loop, for warp `Block`. Keys are loaded in the order of B operands, which saves moving them.
  template <int Block>
  __device__ void add_earlier_blocks() {
    if (Block == 0 && !makes_operands()) return;
    FragmentCursor rows(fragment_address<false>(tiles_.q(), Block, 0)), keys(fragment_address<true>(tiles_.q(), 0, 0));
#pragma unroll 1
    for (unsigned first = 0; first < key_columns(in_); first += 2) {
      gpu::unrolled<2>([&](int i) VERGLAS_INLINED {
        cross_blocks<Block>(first | i, rows, keys);
        rows.advance(first | i), keys.advance(first | i);
      });
    }
  }

  template <int Block>
  __device__ void cross_blocks(unsigned column, FragmentCursor own, FragmentCursor keys) {
    Fragment q, e;
    gpu::ldmatrix(q, own.address(kQ));
    gpu::ldmatrix(e, own.address(kE));
    const auto one = ChannelFactors<T>::template power_of_two<0>();
    const auto without_rest =
        Block > 0 && makes_operands() ? scratch_.crossings.to_end[column][kFragments - 1][lane_index() % 4] : one;
    ChannelFactors<T> between{};
    gpu::unrolled<Block>([&](int i) {
      const int earlier = Block - 1 - i;
      const ChannelFactors<T> across = scratch_.crossings.across[column][earlier][lane_index() % 4];
      Fragment halves;
      gpu::ldmatrix(halves, keys.address(kK, earlier));
      Fragment k = {halves[0], halves[2], halves[1], halves[3]};
      (i == 0 ? without_rest : between * without_rest).apply(k);
      scores_[i + 1][kP].template add<T>(q, k);
      scores_[i + 1][kA].template add<T>(e, k);
      between = i == 0 ? across : between * across;
    });
    if (!makes_operands()) return;
    const auto unbias = ChannelFactors<T>::template power_of_two<-kExponentBias<T>>();
    const auto from_start = Block == 0 ? unbias : between * unbias;
    from_start.apply(q);
    from_start.apply(e);
    stmatrix(own.address(kQ), q);
    stmatrix(own.address(kE), e);
  }

  // The diagonal of the scores of e should be each token's step size, but has the rounding errors of bfloat16. With
  // repeated keys all entries of A have the same error, which near a step size of 2 makes the recurrence diverge. So
  // each row of A is scaled by what makes its diagonal right.
  __device__ void find_corrections() {
    const LaneRows found = fragment_diagonal(scores_[0][kA]);
    corrections_ = for_rows([&](int e) {
      const float ratio = __fdividef(has_b() ? gpu::lane_sum<4>(step_sizes_[e]) : step_sizes_[e], found[e]);
      // It is far from 1 only if the step size is zero, or a small difference of large terms.
      return fabsf(ratio - 1) < 0x1p-5F ? ratio : 1;
    });
  }

  // Rounds one block of P, and one of N = -A for the inverse.
  __device__ void round_scores(int distance) {
    const RowScales length = lengths();
    const LaneColumns key_length = kHasUnitRows ? scratch_.key_lengths().columns(warp_ - distance) : LaneColumns{};
    const auto score = [&](int matrix, float row_factor, int e) {
      const float x = scores_[distance][matrix][e] * (row_factor * (distance > 0 ? kUnbias * kUnbias : 1));
      return kHasUnitRows ? x * key_length[e] : x;
    };
    round_fragment<T>(p_[distance], [&](int e) { return score(kP, kHasUnitRows ? length.q[e] : 1, e); });
    const TwoTermFragment<kInverseTerms<T>> n(
        [&](int e) { return score(kA, kHasUnitRows ? -length.e[e] : -corrections_[e], e); });
    distance > 0 ? n.store(scratch_.fragments, warp_, warp_ - distance) : copy(inverse_[0], n.terms[0]);
  }

  // The last warp has the longest row of the inverse, so the others share this.
  __device__ void finish_keys() const {
#pragma unroll 1
    for (unsigned column = warp_; warp_ < kFragments - 1 && column < key_columns(in_); column += kFragments - 1) {
      const FragmentCursor at(fragment_address<false>(tiles_.q(), 0, column));
      FragmentRow k;
      gpu::unrolled<kFragments>([&](int j) {
        const auto to_end = j < kFragments - 1 ? scratch_.crossings.to_end[column][j][lane_index() % 4]
                                               : ChannelFactors<T>::template power_of_two<-kExponentBias<T>>();
        gpu::ldmatrix(k[j], at.address(kK, j));
        to_end.apply(k[j]);
      });
      gpu::unrolled<kFragments>([&](int j) { stmatrix(at.address(kK, j), k[j]); });
    }
  }

  const KeyInputs& in_;
  KeyTiles<T> tiles_;
  VectorScratch<T>& scratch_;
  VectorOutputs outputs_;
  int tokens_, warp_, barrier_;
  uint32_t beta_bits_[2] = {};
  // A row times `unit` has length 1, and times `factors_` is the row of the balanced recurrence.
  LaneRows q_unit_, k_unit_;
  RowScales factors_;
  // e . k, which for GDN-2 the lanes of a quad sum in parts; and see `find_corrections`.
  LaneRows step_sizes_, corrections_;
  // These three are by the block's distance from the diagonal.
  FragmentAccumulators scores_[kFragments][2];
  Fragment inverse_[kFragments] = {}, p_[kFragments] = {};
};

}  // namespace verglas::hopper::delta_rule
