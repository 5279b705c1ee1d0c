// The prepare kernel for a vector gate. A warpgroup prepares one chunk for one value head in each turn. A warp has 16
// tokens, and loops over the channels, 16 at a time.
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
struct alignas(SmemTile) PreparerShared {
  Exchange exchange[2];
  RowFactors rows[kChunk];
  // `own` is q . k, for rows of unit length.
  PerToken bias[kHeadTiles], beta, write, key_size, own;
  Barrier loaded;
};

// The warpgroups that an SM has registers for.
constexpr int kResidentGroups = 4;
// Its only purpose is to keep a row of zeros finite.
constexpr float kTinyEpsilon = 1e-30F;

template <class T, bool Overlaps>
class ChunkPreparer {
 public:
  __host__ __device__ static int shared_bytes(const KeyInputs& in) {
    return static_cast<int>(KeyTiles<T>::count(in) * sizeof(SmemTile) + sizeof(PreparerShared));
  }
  __device__ static PreparerShared& shared_in(const KeyInputs& in, SmemTile* memory) {
    return *reinterpret_cast<PreparerShared*>(memory + KeyTiles<T>::count(in));
  }

  __device__ ChunkPreparer(const KeyInputs& in, Worker<Overlaps> worker, SmemTile* memory,
                           PreparedVectorChunk& prepared, int tokens)
      : in_(in),
        tiles_(memory, in),
        shared_(shared_in(in, memory)),
        prepared_(prepared),
        tokens_(tokens),
        worker_(worker),
        warp_(worker.warp) {}

  /// The turn's tiles are loading. `taken` counts the warpgroup's earlier turns.
  __device__ void sum_scores(const Turn& turn, unsigned taken) {
    const float rate = load_scalars(turn);
    shared_.loaded.wait(taken);
    activate_gates(rate);
    measure_rows();
    in_.has_b() ? add_all_channels<true>() : add_all_channels<false>();
  }

  __device__ void write_triangles() {
    find_sizes();
    // GDN-2's steps can lengthen the state.
    const float growth =
        log2_growth({e_size_[0] * k_size_[0], e_size_[2] * k_size_[2]}, in_.has_b()    ? INFINITY
                                                                        : has_tokens() ? scores_.slowest_decay()
                                                                                       : 0);
    if (lane_index() == 0) prepared_.log2_growth[warp_] = growth;
    write_p();
    write_t();
  }

  /// Makes Q, E and K, and starts to store them. The thread that does so has waited until they are read.
  __device__ void write_decayed(DecayedChunk& decayed) const {
    SmemTile* e = in_.has_b() ? tiles_.b() : tiles_.rows(2);
    ChannelLogs next = fetch_logs(in_, prepared_, warp_);
    worker_.sync();
#pragma unroll 1
    for (int column = warp_; column < kHeadFragments; column += kFragments) {
      const ChannelDecays<T, true> decays(next);
      next = fetch_logs(in_, prepared_, column + kFragments);
      decays.apply(in_, {tiles_.q(), e, tiles_.k(), shared_.rows}, column, decayed.decay);
    }
    if (warp_ == 1) decayed.write.lane_pair() = shared_.write.lane_pair();
    fence_proxy_async();
    worker_.sync();
    if (warp_ != 0 || !elect_one()) return;
    const auto store = [](void* to, const SmemTile* from) {
      cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, to, from, sizeof DecayedChunk::q);
    };
    store(decayed.q, tiles_.q()), store(decayed.e, e), store(decayed.k, tiles_.k());
    tma_commit();
    tma_wait_read<0>();
  }

 private:
  // Returns the gate's rate. All three loads start before any is used.
  __device__ float load_scalars(const Turn& turn) {
    const int channel = threadIdx.x % kWarpgroupThreads;
    PendingPair beta;
    if (warp_ == 1 && !in_.has_b()) beta.fetch(in_.beta, turn.chunk, turn.head);
    const float log_rate = in_.activations.log_rate(turn.head);
    shared_.bias[channel / kChunk][channel % kChunk] = in_.activations.bias(turn.head, min(channel, in_.keys - 1));
    if (warp_ == 1)
      shared_.beta.lane_pair() = in_.has_b() ? float2{1, 1} : betas(beta.read<T>(in_.beta), tokens_, in_.activations);
    worker_.sync();
    return __expf(log_rate);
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
    shared_.write.set_rows(warp_, write);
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

  template <bool HasB>
  __device__ Scores::Rows unit_rows(unsigned step) const {
    Values q, k, b;
    load_values<T>(q, tiles_.q(), warp_, step);
    load_values<T>(k, tiles_.k(), warp_, step);
    assign(k, [&](int i) { return k[i] * k_unit_[i]; });
    const Block keys = Block::of([&](int i) { return k[i]; });
    Scores::Rows rows{.q = Block::of([&](int i) { return q[i] * q_unit_[i]; }), .e = keys, .k = keys};
    if constexpr (HasB) {
      load_b<T, false>(b, tiles_.b(), warp_, step, in_.activations);
      rows.e = Block::of([&](int i) { return b[i] * k[i]; });
    }
    return rows;
  }

  __device__ int real_tokens() const { return tokens_ - warp_ * kFragmentSize; }
  __device__ bool has_tokens() const { return real_tokens() > 0; }
  __device__ unsigned steps() const { return gpu::ceil_div<unsigned>(in_.keys, kFragmentSize); }

  // Replaces g by its `LogDecays`. This loop of its own has registers to spare, and no branch.
  __device__ void activate_gates(float rate) {
    LogDecays* const kept = &prepared_.logs[0][warp_][lane_index()];
    const auto for_each_step = [&](auto find_logs) {
#pragma unroll 2
      for (unsigned step = 0; step < steps(); ++step) {
        Values logs;
        find_logs(logs, step);
        const LogDecays rounded(logs);
        rounded.store(tiles_.rows(2), warp_, step);
        kept[step * kFragments * 32] = rounded;
      }
    };
    const auto activate = [&](const Activations& gate, Values& logs, unsigned step) {
      const LaneRows bias = shared_.bias[step / kFragments].rows(step % kFragments);
      assign(logs, [&](int e) { return gate.log2_decay(logs[e] + bias[e], rate, LogDecays::kScale); });
    };
    if (real_tokens() >= kFragmentSize && in_.g.dtype != DType::float32) {
      in_.activations.with_known_gate([&](const Activations& gate) {
        for_each_step([&](Values& logs, unsigned step) {
          load_values<T, true>(logs, tiles_.rows(2), warp_, step);
          activate(gate, logs, step);
        });
      });
    } else {
      for_each_step([&](Values& logs, unsigned step) {
        if (!has_tokens()) return assign(logs, [](int) { return 0; });
        tiles_.g().template read<true>(logs, warp_, step);
        to_log_decays<true>(logs, in_.activations, rate, shared_.bias[step / kFragments].rows(step % kFragments),
                            real_tokens(), LogDecays::kScale);
        __syncwarp();
      });
    }
    __syncwarp();
  }

  // The mainloop. A warp that is past the end of a short chunk has only zeros to add.
  template <bool HasB>
  __device__ void add_all_channels() {
    if (!has_tokens()) {
      for (unsigned step = 0; step < steps(); ++step) worker_.sync();
      return;
    }
#pragma unroll 1
    for (unsigned step = 0; step < steps(); ++step) {
      const LogDecays logs = LogDecays::load(tiles_.rows(2), warp_, step);
      cross_blocks(shared_.exchange[step % 2], scores_.add_own(unit_rows<HasB>(step), logs));
    }
  }

  // Adds the pairs with earlier blocks of tokens.
  __device__ void cross_blocks(Exchange& exchange, const Scores::Decayed& own) {
    if (warp_ < kFragments - 1) {
      exchange.keys[warp_][lane_index()] = own.rows.k;
      if (lane_index() < 4) exchange.decay[warp_][lane_index()] = own.whole;
    }
    worker_.sync();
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
    // All warps have read their logs.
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
    worker_.sync();
    invert_row(inverse, blocks, warp_);
    emit_inverse(inverse, warp_,
                 [&](int j, const Fragment& fragment) { prepared_.triangles.t.store_lower(warp_, j, fragment); });
  }

  const KeyInputs& in_;
  KeyTiles<T> tiles_;
  PreparerShared& shared_;
  PreparedVectorChunk& prepared_;
  int tokens_;
  Worker<Overlaps> worker_;
  unsigned warp_;
  // A row times `unit` has length 1, and that times `size` is the row of the balanced recurrence.
  LaneRows q_unit_, k_unit_, q_size_, k_size_, e_size_;
  Scores scores_;
};

template <class T, bool Overlaps>
__global__ void __launch_bounds__((Overlaps ? kResidentGroups : 1) * kWarpgroupThreads, Overlaps ? 1 : kResidentGroups)
    prepare_chunks(const __grid_constant__ KeyInputs in, const __grid_constant__ PrepareWork work,
                   PreparedVectorChunk* prepared_chunks, DecayedChunk* decayed_chunks) {
  using Preparer = ChunkPreparer<T, Overlaps>;
  extern __shared__ __align__(1024) std::byte memory[];
  Worker<Overlaps> worker;
  // Later tokens have more pairs. Rotating the warps' tokens evens that out among the SM's four schedulers.
  worker.warp = (worker.warp + worker.group) % kFragments;
  auto* const tiles = reinterpret_cast<SmemTile*>(memory + worker.group * Preparer::shared_bytes(in));
  Barrier& loaded = Preparer::shared_in(in, tiles).loaded;
  if (worker.is_elected(0)) {
    loaded.init(1);
    fence_barrier_init();
  }
  __syncwarp();
  work.start(in, worker);

  // The thread that stores a chunk's Q, E and K sets its flag once they have landed, while the next chunk loads.
  int last_place = -1;
  const auto publish_last = [&] {
    if (!Overlaps || last_place < 0) return;
    cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
    ReadyFlags::fence();
    work.ready.set(last_place);
  };
  for (unsigned next = worker.first_turn(), taken = 0; next < work.turns(in); next += worker.count()) {
    const Turn turn = work.at<Overlaps>(in, next);
    if (turn.chunk.size > 0) {
      if (worker.is_elected(0)) {
        KeyTiles<T>(tiles, in).start_loading(turn.chunk, turn.head, loaded);
        publish_last();
      }
      Preparer preparer(in, worker, tiles, prepared_chunks[turn.place], turn.chunk.size);
      preparer.sum_scores(turn, taken++);
      const unsigned following = next + (Overlaps ? worker.count() : kResidentGroups * in.processors);
      if (following < work.turns(in) && worker.is_elected(0)) {
        const Turn later = work.at<Overlaps>(in, following);
        if (later.chunk.size > 0) KeyTiles<T>::prefetch(in, later.chunk, later.head);
      }
      preparer.write_triangles();
      if (Overlaps || decayed_chunks != nullptr) preparer.write_decayed(decayed_chunks[turn.place]);
      last_place = turn.place;
    }
    if constexpr (!Overlaps) return;
  }
  if (worker.is_elected(0)) publish_last();
}

}  // namespace

template <class T>
void launch_vector_prepare(const KeyInputs& in, const PrepareWork& work, void* prepared_chunks, void* decayed_chunks,
                           const Call& call) {
  gpu::launch(work.ready ? prepare_chunks<T, true> : prepare_chunks<T, false>,
              work.grid(in.v_heads, kResidentGroups, ChunkPreparer<T, false>::shared_bytes(in)), call, in, work,
              static_cast<PreparedVectorChunk*>(prepared_chunks), static_cast<DecayedChunk*>(decayed_chunks));
}

template void launch_vector_prepare<gpu::bf16>(const KeyInputs&, const PrepareWork&, void*, void*, const Call&);
template void launch_vector_prepare<gpu::fp16>(const KeyInputs&, const PrepareWork&, void*, void*, const Call&);

}  // namespace verglas::hopper::delta_rule
