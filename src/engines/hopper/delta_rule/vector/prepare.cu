// The prepare kernel for a vector gate. A block prepares one chunk for one value head. A warp has 16 tokens, and loops
// over the channels, 16 at a time.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/inverse.cuh"
#include "engines/hopper/delta_rule/norms.cuh"
#include "engines/hopper/delta_rule/vector/loading_producer.cuh"
#include "engines/hopper/delta_rule/vector/scores.cuh"

namespace verglas::hopper::delta_rule {
namespace {

// What the warps tell each other about 16 channels.
struct Exchange {
  uint4 keys[kFragments][32];
  LaneColumns decay[kFragments][4];
};

// The tiles of b, if there is one, and of g follow.
template <class T>
struct PreparerShared {
  // Sharing these lets three blocks fit on an SM even with b.
  union {
    SmemTile q[kHeadTiles];
    LowerFragments blocks[kInverseTerms<T>];
  };
  SmemTile k[kHeadTiles];
  Exchange exchange[2];
  PerToken bias[kHeadTiles], beta, key_size;
  Barrier loaded;
};

constexpr int kResidentBlocks = 3;
// Its only purpose is to keep a row of zeros finite.
constexpr float kTinyEpsilon = 1e-30F;

template <class T, int KeyTiles>
class ChunkPreparer {
 public:
  __device__ ChunkPreparer(const KeyInputs& in, PreparerShared<T>& shared, PreparedVectorChunk<KeyTiles>& prepared,
                           const ChunkTask& task)
      : in_(in),
        shared_(shared),
        prepared_(prepared),
        task_(task),
        warp_(warp_index()),
        b_(reinterpret_cast<SmemTile*>(&shared + 1)),
        g_(b_ + (in.has_b() ? kHeadTiles : 0), in) {}

  __device__ void run() {
    load();
    const float epsilon = in_.normalise ? kNormEpsilon : kTinyEpsilon;
    q_unit_ = inverse_norms<T>(shared_.q, warp_, epsilon);
    k_unit_ = inverse_norms<T>(shared_.k, warp_, epsilon);
    q_size_ = for_rows([&](int e) { return in_.normalise ? in_.scale : __fdividef(in_.scale, q_unit_[e]); });
    const LaneRows length = for_rows([&](int e) { return in_.normalise ? 1 : __fdividef(1, k_unit_[e]); });
    const LaneRows beta = shared_.beta.rows(warp_), shrink = balance(in_.normalise, k_unit_);
    const LaneRows grow = for_rows([&](int e) { return __fdividef(1, shrink[e]); });
    const LaneRows write = for_rows([&](int e) { return beta[e] * grow[e]; });
    k_size_ = for_rows([&](int e) { return length[e] * shrink[e]; });
    e_size_ = for_rows([&](int e) { return length[e] * write[e]; });
    shared_.key_size.set_rows(warp_, k_size_);
    prepared_.factors.write.set_rows(warp_, write);
    prepared_.factors.shrink.set_rows(warp_, shrink);
    prepared_.factors.grow.set_rows(warp_, grow);

#pragma unroll 1
    for (unsigned step = 0; step < KeyTiles * kFragments; ++step) add_channels(step);
    if (warp_ == 0 && elect_one()) {
      const ChunkTask next(in_.segments, in_.v_heads, blockIdx.x + kResidentBlocks * in_.processors);
      if (next) prefetch_keys<T>(in_, next);
    }
    write_p();
    write_t();
  }

 private:
  __device__ void load() {
    if (warp_ == 0 && elect_one()) {
      shared_.loaded.init(1);
      fence_barrier_init();
      start_loading_keys(in_, task_, shared_.q, shared_.k, g_, b_, shared_.loaded);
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

  __device__ void add_channels(unsigned step) {
    Values q, k, e, logs;
    load_values<T>(q, shared_.q, warp_, step);
    load_values<T>(k, shared_.k, warp_, step);
    assign(q, [&](int i) { return q[i] * q_unit_[i]; });
    assign(k, [&](int i) { return k[i] * k_unit_[i]; });
    assign(e, [&](int i) { return k[i]; });
    if (in_.has_b()) {
      load_b<T, false>(e, b_, warp_, step, in_.activations);
      assign(e, [&](int i) { return e[i] * k[i]; });
    }
    g_.template read<false>(logs, warp_, step);
    to_log_decays(logs, in_.activations, rate_, shared_.bias[step / kFragments].columns(step % kFragments),
                  [&](int i) { return warp_ * kFragmentSize + row_of(i) < task_.chunk.size; });

    Scores::Rows rows;
    round_fragment<gpu::fp16>(rows.q, [&](int i) { return q[i]; });
    round_fragment<gpu::fp16>(rows.e, [&](int i) { return e[i]; });
    round_fragment<gpu::fp16>(rows.k, [&](int i) { return k[i]; });
#pragma unroll
    for (int i = 0; i < 8; ++i) own_[i / 2 % 2] += q[i] * k[i];
    Decays<false> decays = scores_.add_own(rows, logs);
    assign(k, [&](int i) { return k[i] * decays.after[i]; });
    const LaneColumns later = cross_blocks(shared_.exchange[step % 2], rows, k, decays);

    store(prepared_.q, step, [&](int i) { return q[i] * decays.through[i] * q_size_[i]; });
    store(prepared_.e, step, [&](int i) { return e[i] * decays.through[i] * e_size_[i]; });
    store(prepared_.k, step, [&](int i) { return k[i] * later[i] * k_size_[i]; });
    // The last token has decayed through the whole chunk.
    if (warp_ == kFragments - 1 && row_of(0) == 7) {
      const Values& all = decays.through;
      prepared_.factors.decay[step / kFragments].set_columns(step % kFragments, {all[2], all[3], all[6], all[7]});
    }
  }

  // Adds the pairs with earlier blocks, extends `decays.through` to the start of the chunk, and returns the decay over
  // the later blocks.
  __device__ LaneColumns cross_blocks(Exchange& exchange, const Scores::Rows& rows, const Values& decayed_k,
                                      Decays<false>& decays) {
    Fragment keys;
    round_fragment<gpu::fp16>(keys, [&](int i) { return decayed_k[i]; });
    exchange.keys[warp_][lane_index()] = {keys[0], keys[1], keys[2], keys[3]};
    if (lane_index() < 4)
      exchange.decay[warp_][lane_index()] = {decays.whole[0], decays.whole[1], decays.whole[4], decays.whole[5]};
    __syncthreads();
    LaneColumns later{1, 1, 1, 1};
#pragma unroll
    for (int distance = 1; distance < kFragments; ++distance) {
      const int other = (warp_ - distance) & (kFragments - 1);
      const LaneColumns decay = exchange.decay[other][lane_index() % 4];
      if (distance <= warp_) {
        const uint4 earlier = exchange.keys[other][lane_index()];
        scores_.add_earlier(distance, rows, {earlier.x, earlier.y, earlier.z, earlier.w}, decays.through);
        assign(decays.through, [&](int i) { return decays.through[i] * decay[i]; });
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) later.values[i] *= decay.values[i];
      }
    }
    return later;
  }

  template <class Matrix, class Value>
  __device__ void store(Matrix& matrix, int column, Value value) const {
    Fragment fragment;
    round_fragment<T>(fragment, value);
    matrix.store(warp_, column, fragment);
  }

  __device__ void write_p() {
    const LaneRows own = for_rows([&](int e) { return gpu::lane_sum<4>(own_[e / 2]); });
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
    auto& blocks = shared_.blocks;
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
  PreparerShared<T>& shared_;
  PreparedVectorChunk<KeyTiles>& prepared_;
  ChunkTask task_;
  int warp_;
  SmemTile* b_;
  GateTiles<T> g_;
  float rate_;
  // A row times `unit` has length 1, and that times `size` is what the prepared chunk holds.
  LaneRows q_unit_, k_unit_, q_size_, k_size_, e_size_;
  Scores scores_;
  // The lane's part of q . k for its two tokens.
  float own_[2] = {};
};

template <class T, int KeyTiles>
__global__ void __launch_bounds__(kWarpgroupThreads, kResidentBlocks)
    prepare_chunks(const __grid_constant__ KeyInputs in, void* prepared_chunks) {
  extern __shared__ __align__(1024) std::byte memory[];
  const ChunkTask task(in.segments, in.v_heads, blockIdx.x);
  auto& prepared = static_cast<PreparedVectorChunk<KeyTiles>*>(prepared_chunks)[blockIdx.x];
  if (task) ChunkPreparer<T, KeyTiles>(in, *reinterpret_cast<PreparerShared<T>*>(memory), prepared, task).run();
}

}  // namespace

template <class T>
void launch_vector_prepare(const KeyInputs& in, void* prepared_chunks, int key_tiles, int chunk_count,
                           const Call& call) {
  const int tiles = (in.has_b() ? kHeadTiles : 0) + GateTiles<T>::count(in);
  const gpu::Grid grid{.blocks = dim3(chunk_count * in.v_heads),
                       .shared_bytes = static_cast<int>(sizeof(PreparerShared<T>) + tiles * sizeof(SmemTile))};
  gpu::launch(key_tiles == 1 ? prepare_chunks<T, 1> : prepare_chunks<T, 2>, grid, call, in, prepared_chunks);
}

template void launch_vector_prepare<gpu::bf16>(const KeyInputs&, void*, int, int, const Call&);
template void launch_vector_prepare<gpu::fp16>(const KeyInputs&, void*, int, int, const Call&);

}  // namespace verglas::hopper::delta_rule
