// The gradient kernel for a vector gate, by the equations in arguments.cuh. A block takes one chunk of one value head.
//
// A warp has 16 channels of all 64 tokens, transposed, so the decays and the sums along the tokens need no other warp.
// Between two blocks of 16 tokens the decay is one number for each channel. The accumulators take it in by Horner's
// rule: forwards for dQ and dE, then backwards for X and Y.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/gradients/channel_gates.cuh"
#include "engines/hopper/delta_rule/gradients/pair_levels.cuh"
#include "engines/hopper/delta_rule/gradients/scales.cuh"
#include "engines/hopper/delta_rule/gradients/value_gradients.cuh"
#include "engines/hopper/delta_rule/norms.cuh"

namespace verglas::hopper::delta_rule {
namespace {

constexpr int kWarps = kGradientThreads / 32;

// The gradients of q, k, g and b overwrite those inputs.
struct VectorShared {
  SmemTile q[kHeadTiles], k[kHeadTiles], b[kHeadTiles], g[2 * kHeadTiles];
  union {
    ScanResults results;
    // These reuse the memory once the MMAs have read the results.
    struct {
      ThreadValues decays, d_g;
    } gates;
  };
  PairGradients pairs;
  // The inverse norms, and dP's diagonal
  PerToken q_norm, k_norm, beta, own;
  // Parts of sums, by token.
  PerToken q_dots[kWarps], k_dots[kWarps], d_beta[kWarps + 1];
  Barrier keys_loaded, results_loaded;
};

template <class T>
class VectorGradients {
 public:
  __device__ VectorGradients(const KeyInputs& in, const GradientArguments& args, VectorShared& shared,
                             const ChunkTask& task)
      : in_(in), args_(args), shared_(shared), task_(task), warp_(warp_index()), g_(shared.g, in) {}

  __device__ void run() {
    if (is_copier()) start_loading();
    const ValueGradients<T> value_gradients(args_, task_.chunk, task_.head);
    const float2 raw_beta = read_beta();
    const ChannelGates<T> gates(in_, g_, task_, warp_);
    __syncthreads();
    shared_.keys_loaded.wait(0);
    const int group = warp_ / kFragments, rows = warp_ % kFragments;
    (group == 0 ? shared_.q_norm : shared_.k_norm)
        .set_rows(rows, in_.normalise ? inverse_norms<T>(group == 0 ? shared_.q : shared_.k, rows) : LaneRows{1, 1});

    const ScanResults& results = shared_.results;
    Accumulators scores, d_q, d_e, d_k;
    shared_.results_loaded.wait(0);
    const MatrixScales scales = unify_scales<T>(shared_.results, args_.values);
    results.start_scores<T>(scores, group);
    ScanResults::start_mma<T, true>(d_q, results.d_o, results.state, group);
    ScanResults::start_mma<T, true>(d_e, results.d_z, results.state, group);
    ScanResults::start_mma<T, true>(d_k, results.u, results.d_state, group);
    value_gradients.finish(results.d_z, scales.d_z, shared_.beta, shared_.d_beta[kWarps], in_.activations);
    const LaneRows products = results.state_products<T>(warp_);
    const LaneRows kept = for_rows([&](int e) { return products[e] * (scales.state * scales.d_state); });
    wgmma_wait<0>(scores, d_q, d_e, d_k);
    scale(scores, scales.u * (group == 0 ? 1 : scales.d_z));
    write_pairs(scores, group, rows);
    scale(d_q, scales.state);
    scale(d_e, -scales.d_z * scales.state);
    scale(d_k, scales.u * scales.d_state);
    __syncthreads();

    LaneRows before[kFragments];
    gates.write_decays(shared_.gates.decays);
    walk_forwards(d_q, d_e, d_k, kept, before);
    if (is_copier()) prefetch_next();
    walk_backwards(d_q, d_e, d_k, before);
    float2* parameters = args_.parameters.data;
    gates.write_gradients(shared_.gates.decays, shared_.gates.d_g,
                          parameters != nullptr ? parameters + int64_t{blockIdx.x} * kHead : nullptr);

    shared_.q_dots[warp_].lane_pair() = column_dots(shared_.q, d_q);
    shared_.k_dots[warp_].lane_pair() = column_dots(shared_.k, d_k);
    if (!in_.has_b()) shared_.d_beta[warp_].lane_pair() = column_sums([&](int j, int e) { return d_e[8 * j + e]; });
    __syncthreads();
    write_gradient(shared_.q, d_q, shared_.q_norm, shared_.q_dots, in_.scale);
    write_gradient(shared_.k, d_k, shared_.k_norm, shared_.k_dots, 1);
    fence_proxy_async();
    __syncthreads();
    if (is_copier()) store();
    if (!is_beta_warp()) return;
    const float2 d_beta = total_pair(shared_.d_beta);
    store_pair(args_.d_beta, task_.chunk, task_.head,
               {d_beta.x * in_.activations.beta_slope(raw_beta.x), d_beta.y * in_.activations.beta_slope(raw_beta.y)});
  }

 private:
  __device__ void start_loading() const {
    shared_.keys_loaded.init(1);
    shared_.results_loaded.init(1);
    fence_barrier_init();
    start_loading_keys(in_, task_, shared_.q, shared_.k, g_, shared_.b, shared_.keys_loaded);
    shared_.results.start_loading(args_, task_.chunk, task_.head, blockIdx.x, shared_.results_loaded);
  }

  // For the block that is likely to follow this one on its SM.
  __device__ void prefetch_next() const {
    const ChunkTask next(in_.segments, in_.v_heads, blockIdx.x + in_.processors);
    if (!next) return;
    prefetch_keys<T>(in_, next);
    ScanResults::prefetch(args_, next.chunk, next.head, blockIdx.x + in_.processors);
  }

  __device__ void store() const {
    args_.d_q.store(task_.chunk, task_.head, shared_.q);
    args_.d_k.store(task_.chunk, task_.head, shared_.k);
    g_.start_storing(args_.d_vector_g, task_.chunk, task_.head);
    if (in_.has_b()) args_.d_b.store(task_.chunk, task_.head, shared_.b);
    tma_commit();
    tma_wait_read<0>();
  }

  // Returns beta's input in its warp.
  __device__ float2 read_beta() const {
    if (!is_beta_warp()) return {};
    PendingPair pending;
    pending.fetch(in_.beta, task_.chunk, task_.head);
    const float2 input = pending.read<T>(in_.beta);
    shared_.beta.lane_pair() = betas(input, task_.chunk.size, in_.activations);
    return input;
  }

  __device__ void write_pairs(const Accumulators& scores, int group, int rows) const {
    if (group == 0) shared_.own.set_rows(rows, diagonal(scores, rows));
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      if (j > rows) break;
      Fragment fragment;
      round_pair_operand(fragment, [&](int e) { return group == 0 ? scores[8 * j + e] : -scores[8 * j + e]; });
      if (j == rows) keep_lower(fragment, -1);
      (group == 0 ? shared_.pairs.d_p : shared_.pairs.d_a).store(rows, j, fragment);
    }
  }

  __device__ void load_scaled(Values& x, const SmemTile* tiles, const PerToken& norms, float scale, int block) const {
    load_values<T, true>(x, tiles, block, warp_);
    const LaneColumns norm = norms.columns(block);
    assign(x, [&](int e) { return x[e] * (scale * norm[e]); });
  }

  __device__ Decays<true> load_decays(int block) const {
    Values x;
    shared_.gates.decays.load(x, block);
    return Decays<true>(x);
  }

  // Gives each block of dQ and dE all that comes from before it, decayed to its start. `before` receives the terms of
  // dg that come from before each block.
  __device__ void walk_forwards(Accumulators& d_q, Accumulators& d_e, const Accumulators& y, LaneRows kept,
                                LaneRows (&before)[kFragments]) const {
    before[0] = kept;
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      Decays<true> decays = load_decays(j);
#pragma unroll
      for (int level = 0; level < kLevels; ++level) decays.merge(level);
#pragma unroll
      for (int i = 0; i <= j; ++i) before[i] = for_rows([&](int e) { return before[i][e] * decays.whole[e]; });
      if (j + 1 == kFragments) break;

      Values k;
      load_scaled(k, shared_.k, shared_.k_norm, 1, j);
      assign(k, [&](int e) { return k[e] * decays.after[e]; });
      const LaneRows carried = row_sums<1>([&](int, int e) { return k[e] * y[8 * j + e]; });
      before[j + 1] = for_rows([&](int e) { return before[j][e] + carried[e]; });
      Fragment keys;
      round_pair_operand(keys, [&](int e) { return k[e]; });
#pragma unroll
      for (int i = j + 1; i < kFragments; ++i) {
        decay_block(d_q, i, decays);
        decay_block(d_e, i, decays);
        add_fragment_mma<false>(d_q, i, keys, shared_.pairs.d_p, i, j);
        add_fragment_mma<false>(d_e, i, keys, shared_.pairs.d_a, i, j);
      }
    }
  }

  // Finishes the blocks of 16 tokens from the last to the first. `d_k` comes in as U D', and `d_e` leaves as K * dE.
  // The loop is too long to unroll, and registers cannot be indexed. So the accumulators are rotated by one block in
  // each iteration, and the current block is always their last.
  __device__ void walk_backwards(Accumulators& d_q, Accumulators& d_e, Accumulators& d_k,
                                 LaneRows (&before)[kFragments]) const {
    constexpr int kLast = kFragments - 1, kAtHand = 8 * kLast;
    Accumulators x = {};
    LaneRows after = {};
#pragma unroll 1
    for (int i = kLast; i >= 0; --i) {
      Values q, k, b, e;
      load_scaled(q, shared_.q, shared_.q_norm, in_.scale, i);
      load_scaled(k, shared_.k, shared_.k_norm, 1, i);
      load_strength(b, i);
      assign(e, [&](int n) { return b[n] * k[n]; });
      Decays<true> decays = load_decays(i);
      const InnerPairs inner(shared_.pairs, i, q, e, k, decays);

      Fragment queries, erasers, keys;
      round_pair_operand(keys, [&](int n) { return k[n] * decays.after[n]; });
      round_pair_operand(queries, [&](int n) { return q[n] * decays.through[n]; });
      round_pair_operand(erasers, [&](int n) { return e[n] * decays.through[n]; });
#pragma unroll
      for (int distance = 1; distance < kFragments; ++distance) {
        if (distance > i) break;
        decay_block(x, kLast - distance, decays);
        decay_block(d_k, kLast - distance, decays);
        add_fragment_mma<true>(x, kLast - distance, queries, shared_.pairs.d_p, i, i - distance);
        add_fragment_mma<true>(x, kLast - distance, erasers, shared_.pairs.d_a, i, i - distance);
      }

      const LaneColumns own = shared_.own.columns(i);
      Values suffix_terms, prefix_terms, d_b;
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const float dq = decays.through[n] * d_q[kAtHand + n] + inner.d_q[n];
        const float de = decays.through[n] * d_e[kAtHand + n] + inner.d_e[n];
        const float from_pairs = decays.after[n] * x[kAtHand + n] + inner.x[n];
        const float from_state = decays.after[n] * d_k[kAtHand + n];
        suffix_terms[n] = inner.terms[n] + as_rounded(queries, n) * d_q[kAtHand + n] +
                          as_rounded(erasers, n) * d_e[kAtHand + n] - as_rounded(keys, n) * x[kAtHand + n];
        prefix_terms[n] = k[n] * from_state;
        d_q[kAtHand + n] = dq + own[n] * k[n];
        d_k[kAtHand + n] = from_pairs + from_state + b[n] * de + own[n] * q[n];
        d_e[kAtHand + n] = d_b[n] = k[n] * de;
      }
      if (in_.has_b()) write_d_b(d_b, i);
      write_d_g(i, suffix_terms, after, prefix_terms, before[kLast]);
      turn<8>(d_q), turn<8>(d_e), turn<8>(d_k), turn<8>(x), turn<1>(before);
    }
  }

  // Moves the last `Width` elements to the front.
  template <int Width, class Element, int Count>
  __device__ static void turn(Element (&x)[Count]) {
    Element old[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) old[i] = x[i];
#pragma unroll
    for (int i = 0; i < Count; ++i) x[(i + Width) % Count] = old[i];
  }

  __device__ static void decay_block(Accumulators& acc, int block, const Decays<true>& decays) {
#pragma unroll
    for (int e = 0; e < 8; ++e) acc[8 * block + e] *= decays.whole[e & 2];
  }

  // b, or beta.
  __device__ void load_strength(Values& b, int block) const {
    if (in_.has_b()) return load_b<T, true>(b, shared_.b, block, warp_, in_.activations);
    const LaneColumns beta = shared_.beta.columns(block);
    assign(b, [&](int e) { return beta[e]; });
  }

  __device__ void write_d_b(Values& d_b, int block) const {
    if (in_.activations.beta_range != 0) {
      Values raw;
      load_values<T, true>(raw, shared_.b, block, warp_);
      assign(d_b, [&](int e) { return d_b[e] * in_.activations.beta_slope(raw[e]); });
    }
    store_values<T, true>(shared_.b, block, warp_, d_b);
  }

  __device__ void write_d_g(int block, Values& suffix_terms, LaneRows& after, Values& prefix_terms,
                            LaneRows before) const {
    Values d_g;
    assign(d_g, [&](int e) { return suffix_terms[e]; });
    sum_along_tokens<true>(suffix_terms, after);
    sum_along_tokens<false>(prefix_terms, before);
    assign(d_g, [&](int e) { return d_g[e] + suffix_terms[e] + prefix_terms[e]; });
    shared_.gates.d_g.store(block, d_g);
  }

  __device__ float2 column_dots(const SmemTile* tiles, const Accumulators& gradient) const {
    FragmentRow x;
    load_fragment_row<true>(x, tiles, warp_);
    return column_sums([&](int j, int e) { return element<T>(x[j], e) * gradient[8 * j + e]; });
  }

  // With y = scale x r, dx = scale r (dy - x r^2 (x . dy)). It replaces x.
  __device__ void write_gradient(SmemTile* tiles, const Accumulators& gradient, const PerToken& norms,
                                 PerToken (&dots)[kWarps], float scale) const {
    const float2 pair = total_pair(dots);
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      const LaneColumns r = norms.columns(j), dot = pair_as_columns(pair, j);
      Values x;
      load_values<T, true>(x, tiles, j, warp_);
      assign(x, [&](int e) {
        return scale * r[e] * (gradient[8 * j + e] - x[e] * (in_.normalise ? r[e] * r[e] * dot[e] : 0));
      });
      store_values<T, true>(tiles, j, warp_, x);
    }
  }

  __device__ bool is_copier() const { return warp_ == 0 && elect_one(); }
  __device__ bool is_beta_warp() const { return warp_ == 1 && !in_.has_b(); }

  const KeyInputs& in_;
  const GradientArguments& args_;
  VectorShared& shared_;
  ChunkTask task_;
  int warp_;
  GateTiles<T> g_;
};

template <class T>
__global__ void __launch_bounds__(kGradientThreads, 1)
    vector_gradients(const __grid_constant__ KeyInputs in, const __grid_constant__ GradientArguments args) {
  extern __shared__ __align__(1024) std::byte memory[];
  const ChunkTask task(in.segments, in.v_heads, blockIdx.x);
  if (task) VectorGradients<T>(in, args, *reinterpret_cast<VectorShared*>(memory), task).run();
}

}  // namespace

template <class T>
void launch_vector_gradients(const KeyInputs& in, const GradientArguments& args, int chunk_count, const Call& call) {
  const gpu::Grid grid{
      .blocks = dim3(chunk_count * in.v_heads), .threads = kGradientThreads, .shared_bytes = sizeof(VectorShared)};
  gpu::launch(vector_gradients<T>, grid, call, in, args);
}

template void launch_vector_gradients<gpu::bf16>(const KeyInputs&, const GradientArguments&, int, const Call&);
template void launch_vector_gradients<gpu::fp16>(const KeyInputs&, const GradientArguments&, int, const Call&);

}  // namespace verglas::hopper::delta_rule
