// The prepare kernel for a vector gate. A block prepares one chunk for one value head. A warp has 16 tokens, and loops
// over the channels, 16 at a time.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/inverse.cuh"
#include "engines/hopper/delta_rule/norms.cuh"
#include "engines/hopper/delta_rule/scan/look_back.cuh"
#include "engines/hopper/delta_rule/vector/decayed_rows.cuh"
#include "engines/hopper/delta_rule/vector/scores.cuh"

namespace verglas::hopper::delta_rule {
namespace {

// What the warps tell each other about 16 channels: their keys, decayed to the end of their tokens, and that decay.
struct Exchange {
  Block keys[kFragments - 1][32];
  ChannelFactors decay[kFragments - 1][4];
};

// It follows the `KeyTiles`.
struct PreparerShared {
  Exchange exchange[2];
  RowFactors rows[kChunk];
  // `own` is q . k, for rows of unit length.
  PerToken bias[kHeadTiles], beta, key_size, own;
  Barrier loaded;
};

constexpr int kResidentBlocks = 4;
// Its only purpose is to keep a row of zeros finite.
constexpr float kTinyEpsilon = 1e-30F;

template <class T>
class ChunkPreparer {
 public:
  __device__ ChunkPreparer(const KeyInputs& in, SmemTile* memory, PreparedVectorChunk& prepared, const ChunkTask& task)
      : in_(in),
        tiles_(memory, in),
        shared_(*reinterpret_cast<PreparerShared*>(memory + KeyTiles<T>::count(in))),
        prepared_(prepared),
        task_(task),
        warp_(warp_index()) {}

  __device__ void run() {
    load();
    measure_rows();
#pragma unroll 1
    for (unsigned step = 0; step * kFragmentSize < in_.keys; ++step) add_channels(step);
    if (warp_ == 0 && elect_one()) {
      const ChunkTask next(in_.segments, in_.v_heads, blockIdx.x + kResidentBlocks * in_.processors);
      if (next) KeyTiles<T>::prefetch(in_, next.chunk, next.head);
    }
    find_sizes();
    // GDN-2's steps can lengthen the state.
    const float growth = log2_growth({e_size_[0] * k_size_[0], e_size_[2] * k_size_[2]},
                                     in_.has_b() ? INFINITY : scores_.slowest_decay());
    if (lane_index() == 0) prepared_.log2_growth[warp_] = growth;
    write_p();
    write_t();
  }

  __device__ void write_decayed(DecayedChunk& decayed) const {
    SmemTile* e = in_.has_b() ? tiles_.b() : tiles_.rows(2);
    __syncthreads();
#pragma unroll 1
    for (int column = warp_; column < kHeadFragments; column += kFragments) {
      ChannelDecays<T, true>(fetch_logs(in_, prepared_, column))
          .apply(in_, {tiles_.q(), e, tiles_.k(), shared_.rows}, column, decayed.decay);
    }
    if (warp_ == 1) decayed.write.lane_pair() = prepared_.write.lane_pair();
    fence_proxy_async();
    __syncthreads();
    if (warp_ != 0 || !elect_one()) return;
    const auto store = [](void* to, const SmemTile* from) {
      cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, to, from, sizeof DecayedChunk::q);
    };
    store(decayed.q, tiles_.q()), store(decayed.e, e), store(decayed.k, tiles_.k());
    tma_commit();
    tma_wait_read<0>();
  }

 private:
  __device__ void load() {
    if (warp_ == 0 && elect_one()) {
      shared_.loaded.init(1);
      fence_barrier_init();
      tiles_.start_loading(task_.chunk, task_.head, shared_.loaded);
    }
    // All three loads start before any is used.
    const int channel = threadIdx.x;
    PendingPair beta;
    if (warp_ == 1 && !in_.has_b()) beta.fetch(in_.beta, task_.chunk, task_.head);
    const float log_rate = in_.activations.log_rate(task_.head);
    shared_.bias[channel / kChunk][channel % kChunk] = in_.activations.bias(task_.head, min(channel, in_.keys - 1));
    rate_ = __expf(log_rate);
    if (warp_ == 1) {
      shared_.beta.lane_pair() =
          in_.has_b() ? float2{1, 1} : betas(beta.read<T>(in_.beta), task_.chunk.size, in_.activations);
    }
    __syncthreads();
    shared_.loaded.wait(0);
  }

  __device__ void measure_rows() {
    FragmentAccumulators of_q, of_k, mixed;
#pragma unroll
    for (int step = 0; step < kHeadFragments; ++step) {
      Fragment q, k;
      load_fragment(q, tiles_.q(), warp_, step);
      load_fragment(k, tiles_.k(), warp_, step);
      of_q.add<T>(q, q);
      of_k.add<T>(k, k);
      mixed.add<T>(q, k);
    }
    const float epsilon = in_.normalise ? kNormEpsilon : kTinyEpsilon;
    const LaneRows q_square = fragment_diagonal(of_q), k_square = fragment_diagonal(of_k),
                   dot = fragment_diagonal(mixed);
    q_unit_ = for_rows([&](int e) { return gpu::fast_rsqrt(q_square[e] + epsilon); });
    k_unit_ = for_rows([&](int e) { return gpu::fast_rsqrt(k_square[e] + epsilon); });
    shared_.own.set_rows(warp_, for_rows([&](int e) { return dot[e] * q_unit_[e] * k_unit_[e]; }));

    const LaneRows write = find_sizes();
    shared_.key_size.set_rows(warp_, k_size_);
    prepared_.write.set_rows(warp_, write);
    if (lane_index() % 4 != 0) return;
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      const int token = warp_ * kFragmentSize + row_of(e);
      prepared_.rows[token] = shared_.rows[token] =
          in_.normalise ? RowFactors{in_.scale * q_unit_[e], k_unit_[e], write[e] * k_unit_[e]}
                        : RowFactors{in_.scale, fminf(k_unit_[e], 1), write[e]};
    }
  }

  // Returns beta / s. It runs before and after the mainloop, which has no registers to spare for its results.
  __device__ LaneRows find_sizes() {
    const LaneRows length = for_rows([&](int e) { return in_.normalise ? 1 : __fdividef(1, k_unit_[e]); });
    const LaneRows beta = shared_.beta.rows(warp_), shrink = balance(in_.normalise, k_unit_);
    const LaneRows write = for_rows([&](int e) { return __fdividef(beta[e], shrink[e]); });
    q_size_ = for_rows([&](int e) { return in_.normalise ? in_.scale : __fdividef(in_.scale, q_unit_[e]); });
    k_size_ = for_rows([&](int e) { return length[e] * shrink[e]; });
    e_size_ = for_rows([&](int e) { return length[e] * write[e]; });
    return write;
  }

  __device__ Scores::Rows unit_rows(unsigned step) const {
    Values q, k, b;
    load_values<T>(q, tiles_.q(), warp_, step);
    load_values<T>(k, tiles_.k(), warp_, step);
    assign(k, [&](int i) { return k[i] * k_unit_[i]; });
    const Block keys = Block::of([&](int i) { return k[i]; });
    Scores::Rows rows{.q = Block::of([&](int i) { return q[i] * q_unit_[i]; }), .e = keys, .k = keys};
    if (in_.has_b()) {
      load_b<T, false>(b, tiles_.b(), warp_, step, in_.activations);
      rows.e = Block::of([&](int i) { return b[i] * k[i]; });
    }
    return rows;
  }

  __device__ void add_channels(unsigned step) {
    Values logs;
    tiles_.g().template read<false>(logs, warp_, step);
    to_log_decays<false>(logs, in_.activations, rate_, shared_.bias[step / kFragments].columns(step % kFragments),
                         task_.chunk.size - warp_ * kFragmentSize, LogDecays::kScale);
    const LogDecays rounded(logs);
    prepared_.logs[step][warp_][lane_index()] = rounded;
    cross_blocks(shared_.exchange[step % 2], scores_.add_own(unit_rows(step), rounded));
  }

  // Adds the pairs with earlier blocks of tokens.
  __device__ void cross_blocks(Exchange& exchange, const Scores::Decayed& own) {
    if (warp_ < kFragments - 1) {
      exchange.keys[warp_][lane_index()] = own.rows.k;
      if (lane_index() < 4) exchange.decay[warp_][lane_index()] = own.whole;
    }
    __syncthreads();
    ChannelFactors between;
#pragma unroll
    for (int distance = 1; distance < kFragments; ++distance) {
      if (distance > warp_) break;
      const Block keys = exchange.keys[warp_ - distance][lane_index()];
      scores_.add_earlier(distance, own.rows, distance == 1 ? keys : keys * between);
      const ChannelFactors decay = exchange.decay[warp_ - distance][lane_index() % 4];
      between = distance == 1 ? decay : between * decay;
    }
  }

  __device__ void write_p() {
    const LaneRows own = shared_.own.rows(warp_);
#pragma unroll
    for (int distance = 0; distance < kFragments; ++distance) {
      if (distance > warp_) break;
      const LaneColumns size = shared_.key_size.columns(warp_ - distance);
      Fragment fragment;
      round_fragment<T>(fragment, [&](int e) { return scores_.at(0, distance, e, own[e]) * q_size_[e] * size[e]; });
      if (distance == 0) keep_lower(fragment, 0);
      prepared_.triangles.p.store_lower(warp_, warp_ - distance, fragment);
    }
  }

  __device__ void write_t() {
    // All warps have read g.
    auto& blocks = reinterpret_cast<LowerFragments(&)[kInverseTerms<T>]>(tiles_.rows(2));
    Fragment inverse[kFragments] = {};
#pragma unroll
    for (int distance = 0; distance < kFragments; ++distance) {
      if (distance > warp_) break;
      const LaneColumns size = shared_.key_size.columns(warp_ - distance);
      const TwoTermFragment<kInverseTerms<T>> n(
          [&](int e) { return -scores_.at(1, distance, e, 0) * e_size_[e] * size[e]; });
      if (distance > 0) {
        n.store(blocks, warp_, warp_ - distance);
      } else {
        copy(inverse[0], n.terms[0]);
        invert_diagonal(inverse[0]);
        blocks[0].store(warp_, warp_, inverse[0]);
      }
    }
    __syncthreads();
    invert_row(inverse, blocks, warp_);
    emit_inverse(inverse, warp_,
                 [&](int j, const Fragment& fragment) { prepared_.triangles.t.store_lower(warp_, j, fragment); });
  }

  const KeyInputs& in_;
  KeyTiles<T> tiles_;
  PreparerShared& shared_;
  PreparedVectorChunk& prepared_;
  ChunkTask task_;
  int warp_;
  float rate_;
  // A row times `unit` has length 1, and that times `size` is the row of the balanced recurrence.
  LaneRows q_unit_, k_unit_, q_size_, k_size_, e_size_;
  Scores scores_;
};

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads, kResidentBlocks)
    prepare_chunks(const __grid_constant__ KeyInputs in, PreparedVectorChunk* prepared_chunks,
                   DecayedChunk* decayed_chunks) {
  extern __shared__ __align__(1024) std::byte memory[];
  gpu::await_previous_kernel();
  const ChunkTask task(in.segments, in.v_heads, blockIdx.x);
  if (!task) return;
  ChunkPreparer<T> preparer(in, reinterpret_cast<SmemTile*>(memory), prepared_chunks[blockIdx.x], task);
  preparer.run();
  if (decayed_chunks != nullptr) preparer.write_decayed(decayed_chunks[blockIdx.x]);
}

}  // namespace

template <class T>
void launch_vector_prepare(const KeyInputs& in, void* prepared_chunks, void* decayed_chunks, int chunk_count,
                           const Call& call) {
  const gpu::Grid grid{
      .blocks = dim3(chunk_count * in.v_heads),
      .shared_bytes = static_cast<int>(KeyTiles<T>::count(in) * sizeof(SmemTile) + sizeof(PreparerShared)),
      .starts_early = true};
  gpu::launch(prepare_chunks<T>, grid, call, in, static_cast<PreparedVectorChunk*>(prepared_chunks),
              static_cast<DecayedChunk*>(decayed_chunks));
}

template void launch_vector_prepare<gpu::bf16>(const KeyInputs&, void*, void*, int, const Call&);
template void launch_vector_prepare<gpu::fp16>(const KeyInputs&, void*, void*, int, const Call&);

}  // namespace verglas::hopper::delta_rule
