// The gradient kernel for a scalar gate, by the equations in arguments.cuh. A block takes one chunk of one key head,
// and loops over that head's value heads. Warpgroup p accumulates channels 64 p to 64 p + 63 of dq and dk. Warpgroup 0
// also computes dP, and warpgroup 1 dA.
//
// As in the scans, the factors rq and rk that scale and normalise the rows are applied to the MMAs' results. The terms
// of dg that come from pairs of tokens are taken from float32 scores, so that those which should cancel do.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/gradients/scales.cuh"
#include "engines/hopper/delta_rule/norms.cuh"

namespace verglas::hopper::delta_rule {
namespace {

constexpr int kWarps = kGradientThreads / 32;

struct ScalarShared {
  SmemTile q[kHeadTiles], k[kHeadTiles];
  // dP and dA, with their decays and the factors of both rows
  SmemTile pairs[2];
  ScanResults results;
  PerToken rk, log_decay, beta;
  // The inverse norms of q and k, where they were normalised in place.
  PerToken removed[2];
  // Parts of sums, by token.
  PerToken suffix_terms[2], column_terms[kWarps], prefix_terms[2], d_beta, q_dots[2], k_dots[2];
  float state_terms[kWarps], largest_pairs[kWarps];
  Barrier keys_loaded, results_loaded;
};

template <class T>
class ScalarGradients {
 public:
  __device__ ScalarGradients(const KeyInputs& in, const GradientArguments& args, ScalarShared& shared, Chunk chunk,
                             int chunk_index, int k_head)
      : in_(in),
        args_(args),
        shared_(shared),
        chunk_(chunk),
        chunk_index_(chunk_index),
        k_head_(k_head),
        group_(warp_index() / kFragments),
        warp_(warp_index() % kFragments) {}

  __device__ void run() {
    if (is_copier()) {
      shared_.keys_loaded.init(1);
      shared_.results_loaded.init(1);
      fence_barrier_init();
      shared_.keys_loaded.arrive_expecting(sizeof shared_.q + sizeof shared_.k);
      in_.q.load(shared_.q, chunk_, k_head_, shared_.keys_loaded);
      in_.k.load(shared_.k, chunk_, k_head_, shared_.keys_loaded);
      start_loading(k_head_ * in_.group);
    }
    fetch_gates(k_head_ * in_.group);
    __syncthreads();
    shared_.keys_loaded.wait(0);

    if (kRewritesRows && in_.normalise) normalise_rows();

    // Q K' in warpgroup 0, and K K' in warpgroup 1
    Accumulators raw_scores, d_q = {}, d_k = {};
    wgmma_fence();
    multiply_by_transpose<T>(raw_scores, group_ == 0 ? shared_.q : shared_.k, shared_.k);
    wgmma_commit();
    const bool scales_results = !kRewritesRows && in_.normalise;
    q_norm_ = scales_results ? inverse_norms<T>(shared_.q, warp_) : LaneRows{1, 1};
    rk_ = scales_results ? inverse_norms<T>(shared_.k, warp_) : LaneRows{1, 1};
    if (group_ == 0) shared_.rk.set_rows(warp_, rk_);
    wgmma_wait<0>(raw_scores);

    for (int member = 0; member < in_.group; ++member) add_head(member, raw_scores, d_q, d_k);

    shared_.q_dots[group_].set_rows(warp_, row_dots(shared_.q, d_q));
    shared_.k_dots[group_].set_rows(warp_, row_dots(shared_.k, d_k));
    __syncthreads();
    write_gradient(shared_.q, d_q, q_norm_, shared_.q_dots, shared_.removed[0]);
    write_gradient(shared_.k, d_k, rk_, shared_.k_dots, shared_.removed[1]);
    fence_proxy_async();
    __syncthreads();
    if (!is_copier()) return;
    args_.d_q.store(chunk_, k_head_, shared_.q);
    args_.d_k.store(chunk_, k_head_, shared_.k);
    tma_commit();
    tma_wait_read<0>();
  }

 private:
  // The factors rq and rk could take dP and dA out of fp16's range, so an fp16 call normalises Q and K in shared memory
  // instead.
  static constexpr bool kRewritesRows = std::is_same_v<T, gpu::fp16>;

  __device__ void normalise_rows() const {
    auto& rows = group_ == 0 ? shared_.q : shared_.k;
    const LaneRows norm = inverse_norms<T>(rows, warp_);
    shared_.removed[group_].set_rows(warp_, norm);
    scale_rows<T>(rows, warp_, norm);
    fence_proxy_async();
    __syncthreads();
  }

  __device__ void add_head(int member, const Accumulators& raw_scores, Accumulators& d_q, Accumulators& d_k) {
    const int head = k_head_ * in_.group + member;
    const ScanResults& results = shared_.results;
    const float2 raw_g = next_g_.read<T>(in_.g), raw_beta = next_beta_.read<T>(in_.beta);
    if (is_gate_warp()) {
      shared_.log_decay.lane_pair() = summed_log_decays(raw_g, chunk_.size, in_.activations, head);
      shared_.beta.lane_pair() = betas(raw_beta, chunk_.size, in_.activations);
    }
    __syncthreads();
    const LaneRows g = shared_.log_decay.rows(warp_), beta = shared_.beta.rows(warp_);
    const float total = shared_.log_decay.last();
    shared_.results_loaded.wait(member);
    const MatrixScales scales = unify_scales<T>(shared_.results, args_.values);

    if (is_copier()) prefetch_after(member);

    Accumulators a, b;
    wgmma_wait<0>();  // see StateSlice::multiply
    results.start_scores<T>(a, group_);
    write_d_v(head, scales.d_z);
    ScanResults::start_mma<T>(b, results.d_o, results.state, group_);
    wgmma_wait<1>(a);
    scale(a, scales.u * (group_ == 0 ? 1 : scales.d_z));
    if (group_ == 1) shared_.d_beta.set_rows(warp_, diagonal(a, warp_));
    const float pair_scale = choose_pair_scale(a);
    const LaneRows pair_sums = write_pairs(a, raw_scores, g, beta, pair_scale);
    ScanResults::start_mma<T>(a, results.d_z, results.state, group_);
    wgmma_wait<1>(b);
    const LaneRows read =
        add_scaled(d_q, b, shared_.q,
                   for_rows([&](int e) { return scales.state * in_.scale * q_norm_[e] * gpu::fast_exp2(g[e]); }));
    ScanResults::start_mma<T>(b, results.u, results.d_state, group_);
    wgmma_wait<1>(a);
    const LaneRows erased =
        add_scaled(d_k, a, shared_.k,
                   for_rows([&](int e) { return -scales.d_z * scales.state * rk_[e] * gpu::fast_exp2(g[e]); }), beta);
    const LaneRows kept = results.state_products<T>(group_ * kFragments + warp_);
    const float kept_sum = gpu::lane_sum(kept[0] + kept[2]) / 4 * (scales.state * scales.d_state);
    wgmma_wait<0>(b);
    const LaneRows carried = add_scaled(
        d_k, b, shared_.k,
        for_rows([&](int e) { return scales.u * scales.d_state * beta[e] * rk_[e] * gpu::fast_exp2(total - g[e]); }));

    const LaneRows k_d_e = for_rows([&](int e) { return erased[e] + (group_ == 1 ? pair_sums[e] : 0); });
    shared_.suffix_terms[group_].set_rows(
        warp_, for_rows([&](int e) { return read[e] + beta[e] * k_d_e[e] + (group_ == 0 ? pair_sums[e] : 0); }));
    shared_.prefix_terms[group_].set_rows(warp_, carried);
    if (lane_index() == 0) shared_.state_terms[group_ * kFragments + warp_] = kept_sum * gpu::fast_exp2(total);
    fence_proxy_async();
    __syncthreads();

    if (member + 1 < in_.group) {
      if (is_copier()) start_loading(head + 1);
      fetch_gates(head + 1);
    }
    scale(d_q, inverse_power_of_two(pair_scale));
    scale(d_k, inverse_power_of_two(pair_scale));
    start_pair_mmas(d_q, d_k);
    if (is_gate_warp()) write_gate_gradients(head, raw_g, raw_beta);
    wgmma_wait<0>(d_q, d_k);
    scale(d_q, pair_scale);
    scale(d_k, pair_scale);
  }

  __device__ void write_d_v(int head, float d_z_scale) const {
    const ValueVectors<T> vecs(args_, chunk_, head);
#pragma unroll
    for (int i = 0; i < vecs.kPasses; ++i) {
      Values d_z;
      vecs.read(d_z, shared_.results.d_z, i);
      const float factor = shared_.beta[vecs.token(i)] * d_z_scale;
      vecs.store(args_.d_v, i, [&](int e) { return factor * d_z[e]; });
    }
  }

  // A power of two for the whole block, by which dP and dA are divided so that they fit T.
  __device__ float choose_pair_scale(const Accumulators& scores) const {
    if constexpr (!std::is_same_v<T, gpu::fp16>) return 1;
    // This leaves room for the two factors beta.
    constexpr float kScaledLargest = 0x1p11F;
    float largest = 0;
#pragma unroll
    for (const float score : scores) largest = fmaxf(largest, fabsf(score));
    largest *= group_ == 0 ? fabsf(in_.scale) : 1;
    const uint32_t of_warp = __reduce_max_sync(gpu::kAllLanes, __float_as_uint(largest));
    if (lane_index() == 0) shared_.largest_pairs[group_ * kFragments + warp_] = __uint_as_float(of_warp);
    __syncthreads();
    const uint32_t of_block =
        __reduce_max_sync(gpu::kAllLanes, __float_as_uint(shared_.largest_pairs[lane_index() % kWarps]));
    return fmaxf(power_of_two_below(__uint_as_float(of_block)) / kScaledLargest, kLeastScale<T>);
  }

  // Stores this warpgroup's matrix of pairs, and the column sums of its terms of dg. Returns the row sums, without
  // beta.
  __device__ LaneRows write_pairs(Accumulators& scores, const Accumulators& raw_scores, LaneRows g, LaneRows beta,
                                  float pair_scale) {
    const LaneRows factor = for_rows([&](int e) { return group_ == 0 ? in_.scale * q_norm_[e] : -rk_[e]; });
    const LaneRows weight = group_ == 0 ? LaneRows{1, 1} : beta;
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      const LaneColumns earlier = shared_.log_decay.columns(j), rk = shared_.rk.columns(j);
      const LaneColumns strength = shared_.beta.columns(j);
      Values pair;
      assign(pair, [&](int e) {
        const int apart = (warp_ - j) * kFragmentSize + row_of(e) - column_of(e);
        const float value = scores[8 * j + e] * factor[e] * (rk[e] * strength[e]) * gpu::fast_exp2(g[e] - earlier[e]);
        scores[8 * j + e] = apart > 0 ? value * raw_scores[8 * j + e] : 0;
        // dP has a diagonal, and dA has none.
        return apart >= group_ ? value * weight[e] * inverse_power_of_two(pair_scale) : 0;
      });
      store_values<T>(&shared_.pairs[group_], warp_, j, pair);
    }
    shared_.column_terms[group_ * kFragments + warp_].lane_pair() =
        column_sums([&](int j, int e) { return scores[8 * j + e] * weight[e]; });
    return row_sums([&](int j, int e) { return scores[8 * j + e]; });
  }

  __device__ LaneRows row_dots(const SmemTile* rows, const Accumulators& acc) const {
    Values x;
    return row_sums([&](int j, int e) {
      if (e == 0) load_values<T>(x, rows + group_, warp_, j);
      return x[e] * acc[8 * j + e];
    });
  }

  // gradient += diag(factor weight) product. Returns the dot product of each of `rows` with that row of diag(factor)
  // product.
  __device__ LaneRows add_scaled(Accumulators& gradient, const Accumulators& product, const SmemTile* rows,
                                 LaneRows factor, LaneRows weight = {1, 1}) const {
    const LaneRows both = for_rows([&](int e) { return factor[e] * weight[e]; });
#pragma unroll
    for (int i = 0; i < 8 * kFragments; ++i) gradient[i] += both[i % 8] * product[i];
    const LaneRows dots = row_dots(rows, product);
    return for_rows([&](int e) { return factor[e] * dots[e]; });
  }

  __device__ void start_pair_mmas(Accumulators& d_q, Accumulators& d_k) const {
    const SmemTile *q = shared_.q + group_, *k = shared_.k + group_, *d_p = shared_.pairs, *d_a = shared_.pairs + 1;
    wgmma_fence(d_q, d_k);
#pragma unroll
    for (int step = 0; step < kFragments; ++step) {
      wgmma<T>(d_q, along_rows(d_p, step), across_rows(k, step));
      wgmma<T>(d_k, along_rows(d_a, step), across_rows(k, step));
      wgmma<T>(d_k, across_rows(d_p, step), across_rows(q, step));
      wgmma<T>(d_k, across_rows(d_a, step), across_rows(k, step));
    }
    wgmma_commit();
  }

  __device__ void write_gate_gradients(int head, float2 raw_g, float2 raw_beta) const {
    const Activations& activations = in_.activations;
    const float2 d_beta = shared_.d_beta.lane_pair();
    store_pair(args_.d_beta, chunk_, head,
               {d_beta.x * activations.beta_slope(raw_beta.x), d_beta.y * activations.beta_slope(raw_beta.y)});

    const float2 rows = total_pair(shared_.suffix_terms), columns = total_pair(shared_.column_terms);
    const float2 later = suffix_sum({rows.x - columns.x, rows.y - columns.y});
    const float2 earlier = exclusive_prefix_sum(total_pair(shared_.prefix_terms));
    const float kept = gpu::lane_sum<kWarps>(shared_.state_terms[lane_index() % kWarps]);
    const float2 d_g = real_only({later.x + earlier.x + kept, later.y + earlier.y + kept}, chunk_.size);

    const float rate = activations.rate(head), bias = activations.bias(head);
    const auto through_gate = [&](float d, float input) {
      // Every term of dg has its token's decay as a factor. Where that is zero, only rounding is left.
      return activations.gate_gradients(activations.log2_decay(input + bias, rate) < kGateFloor ? 0 : d, input + bias,
                                        rate);
    };
    const float2 first = through_gate(d_g.x, raw_g.x), second = through_gate(d_g.y, raw_g.y);
    store_pair(args_.d_g, chunk_, head, {first.x, second.x});
    if (args_.parameters.data == nullptr) return;
    const float2 sums{gpu::lane_sum(first.x + second.x), gpu::lane_sum(first.y + second.y)};
    if (lane_index() == 0) args_.parameters.data[place(head)] = sums;
  }

  // With y = x r, `gradient` is r dy, and dx = r dy - x r^2 (x . r dy). It replaces x.
  __device__ void write_gradient(SmemTile* rows, const Accumulators& gradient, LaneRows r, const PerToken (&dots)[2],
                                 const PerToken& removed) const {
    const LaneRows outer = kRewritesRows && in_.normalise ? removed.rows(warp_) : LaneRows{1, 1};
    const LaneRows first = dots[0].rows(warp_), second = dots[1].rows(warp_);
    const LaneRows along = for_rows([&](int e) { return in_.normalise ? r[e] * r[e] * (first[e] + second[e]) : 0; });
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      Values x;
      load_values<T>(x, rows + group_, warp_, j);
      assign(x, [&](int e) { return outer[e] * (gradient[8 * j + e] - x[e] * along[e]); });
      store_values<T>(rows + group_, warp_, j, x);
    }
  }

  __device__ void start_loading(int head) const {
    shared_.results.start_loading(args_, chunk_, head, place(head), shared_.results_loaded);
  }

  // The next head of this block, or else the first of the block that is likely to follow it on this SM.
  __device__ void prefetch_after(int member) const {
    const int head = k_head_ * in_.group + member + 1;
    if (member + 1 < in_.group) return ScanResults::prefetch(args_, chunk_, head, place(head));
    const ChunkTask next(in_.segments, in_.v_heads / in_.group, blockIdx.x + in_.processors);
    if (!next) return;
    in_.q.prefetch(next.chunk, next.head, kHeadTiles);
    in_.k.prefetch(next.chunk, next.head, kHeadTiles);
    ScanResults::prefetch(args_, next.chunk, next.head * in_.group,
                          int64_t{next.chunk_index} * in_.v_heads + next.head * in_.group);
  }

  __device__ void fetch_gates(int head) {
    if (!is_gate_warp()) return;
    next_g_.fetch(in_.g, chunk_, head);
    next_beta_.fetch(in_.beta, chunk_, head);
  }

  __device__ int64_t place(int head) const { return int64_t{chunk_index_} * in_.v_heads + head; }
  __device__ bool is_gate_warp() const { return group_ == 1 && warp_ == 0; }
  __device__ bool is_copier() const { return group_ == 0 && warp_ == 0 && elect_one(); }

  const KeyInputs& in_;
  const GradientArguments& args_;
  ScalarShared& shared_;
  Chunk chunk_;
  int chunk_index_, k_head_, group_, warp_;
  LaneRows q_norm_, rk_;
  PendingPair next_g_, next_beta_;
};

template <class T>
__global__ void __launch_bounds__(kGradientThreads, 1)
    scalar_gradients(const __grid_constant__ KeyInputs in, const __grid_constant__ GradientArguments args) {
  extern __shared__ __align__(1024) std::byte memory[];
  const ChunkTask task(in.segments, in.v_heads / in.group, blockIdx.x);
  if (task)
    ScalarGradients<T>(in, args, *reinterpret_cast<ScalarShared*>(memory), task.chunk, task.chunk_index, task.head)
        .run();
}

}  // namespace

template <class T>
void launch_scalar_gradients(const KeyInputs& in, const GradientArguments& args, int chunk_count, const Call& call) {
  const gpu::Grid grid{.blocks = dim3(chunk_count * (in.v_heads / in.group)),
                       .threads = kGradientThreads,
                       .shared_bytes = sizeof(ScalarShared)};
  gpu::launch(scalar_gradients<T>, grid, call, in, args);
}

template void launch_scalar_gradients<gpu::bf16>(const KeyInputs&, const GradientArguments&, int, const Call&);
template void launch_scalar_gradients<gpu::fp16>(const KeyInputs&, const GradientArguments&, int, const Call&);

}  // namespace verglas::hopper::delta_rule
