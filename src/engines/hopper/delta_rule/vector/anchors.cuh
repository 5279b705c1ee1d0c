// The first phase of preparing a chunk with a vector gate: activates the gate, and finds the decays between its blocks
// of 16 tokens. A warp takes 32 channels of all 64 tokens, so it needs no other warp's sums.
//
// G is the prefix sum of the log2 decays. Each channel has an anchor n[w] at the start of block w, and n[4] at the end
// of the chunk: G at that place, rounded to a whole number. Moving a 16-bit operand from one anchor to another is then
// a multiplication by a power of two, which is exact and takes one instruction for two values.
//
// K must be decayed to G[63] itself, which is n[4] + r. An error in K stays in the state, so where K is wanted the keys
// have the factor 2^r from the start, and it is the scores that pay a second rounding to take it off.
#pragma once

#include "device/unroll.cuh"
#include "engines/hopper/delta_rule/vector/gate_tiles.cuh"
#include "engines/hopper/delta_rule/vector/prepared_chunk.cuh"

namespace verglas::hopper::delta_rule {

/// A block of 16 tokens and 16 channels is mild if its anchors are at most this far apart. Then T has the range for
/// both 2^(G - n) and its inverse. For bfloat16 that holds with any gate above -5.
template <class T>
constexpr int kMildSpan = std::is_same_v<T, gpu::bf16> ? 120 : 14;
/// Decayed rows are also multiplied by 2 to the power of this. In fp16 that centres them in the range. In bfloat16 it
/// leaves room for rows of any length from `kLeastLength` to 2^64, beyond which their norms overflow.
template <class T>
constexpr int kExponentBias = std::is_same_v<T, gpu::bf16> ? 28 : 7;
constexpr float kLeastLength = 0x1p-20F;

/// A factor in T for each of the lane's four channels.
template <class T>
struct alignas(8) ChannelFactors {
  using Pair = std::conditional_t<std::is_same_v<T, gpu::bf16>, __nv_bfloat162, __half2>;

  uint32_t pairs[2];

  template <class Value>
  __device__ static ChannelFactors of(Value value) {
    return {gpu::pack<T>(value(0), value(1)), gpu::pack<T>(value(4), value(5))};
  }
  template <int Exponent>
  __device__ static ChannelFactors power_of_two() {
    constexpr uint32_t kBits = std::is_same_v<T, gpu::bf16> ? (127 + Exponent) << 7 : (15 + Exponent) << 10;
    return {kBits * 0x10001, kBits * 0x10001};
  }
  __device__ float operator[](int e) const { return element<T>({pairs[0], 0, pairs[1], 0}, e); }

  __device__ ChannelFactors operator*(ChannelFactors other) const {
    return {multiply(pairs[0], other.pairs[0]), multiply(pairs[1], other.pairs[1])};
  }
  __device__ void apply(Fragment& x) const {
    gpu::unrolled<4>([&](int i) { x[i] = multiply(x[i], pairs[i / 2]); });
  }
  /// Multiplies x by the sum of this and `low`, with one rounding.
  __device__ void apply(Fragment& x, ChannelFactors low) const {
    gpu::unrolled<4>(
        [&](int i) { x[i] = bits(__hfma2(pair(x[i]), pair(pairs[i / 2]), pair(multiply(x[i], low.pairs[i / 2])))); });
  }

  __device__ static uint32_t multiply(uint32_t a, uint32_t b) { return bits(__hmul2_rn(pair(a), pair(b))); }

 private:
  __device__ static Pair pair(uint32_t x) { return reinterpret_cast<const Pair&>(x); }
  __device__ static uint32_t bits(const Pair& x) { return reinterpret_cast<const uint32_t&>(x); }
};

/// Tables in shared memory are by block of channels, block w of tokens, and lane of a quad. B is `kExponentBias`.
template <class Entry, int Blocks = kFragments>
using AnchorTable = Entry[kHeadFragments][Blocks][4];

/// What a warp needs for its own block of tokens.
template <class T>
struct OwnAnchors {
  struct alignas(16) TwoTerms {
    ChannelFactors<T> high, low;
  };

  /// G - n[w] + B at the start of the block, and n[w + 1] - n[w] + 2 B + r.
  AnchorTable<LaneColumns> start, span;
  /// 2^-span, or 0 unless the block is mild.
  AnchorTable<TwoTerms> to_start;
};

/// What takes a block's rows to other blocks.
template <class T>
struct Crossings {
  /// 2^(n[4] - n[w + 1] - B). For the last block that is a constant, so its entry has 2^-r instead.
  AnchorTable<ChannelFactors<T>> to_end;
  /// 2^(n[w + 1] - n[w])
  AnchorTable<ChannelFactors<T>, kFragments - 1> across;
  /// For each warp of `GateSums`, a bit for each lane whose block is not mild.
  uint32_t steep[kFragments];

  /// A bit for each of the first `columns` blocks of channels that is not mild in this block of tokens.
  __device__ unsigned steep_columns(int block, int columns) const {
    const int column = lane_index() % kHeadFragments;
    const uint32_t lanes = steep[column / 2] >> 4 * (column % 2 * kFragments + block) & 15;
    return __ballot_sync(gpu::kAllLanes, lane_index() < columns && lanes != 0);
  }
};

/// A head's `A_log` and `dt_bias`. A lane has the bias of one of its warp's 32 channels.
struct GateParameters {
  float rate, bias;

  __device__ GateParameters(const KeyInputs& in, int head, int warp)
      : rate(in.activations.rate(head)), bias(in.activations.bias(head, min(32 * warp + lane_index(), in.keys - 1))) {}
};

/// One warp's share of the phase. It replaces g by its `LogDecays`.
template <class T>
class GateSums {
 public:
  /// Unless `kept` is null, it also receives the logs.
  __device__ GateSums(const KeyInputs& in, GateTiles<T> g, GateParameters parameters, int tokens, int warp,
                      PreparedVectorChunk* kept)
      : in_(in), g_(g), parameters_(parameters), tokens_(tokens), warp_(warp), kept_(kept) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) activate(half);
    gpu::unrolled<4>([&](int i) {
      total_.values[i] = __shfl_sync(gpu::kAllLanes, sums_[i % 2 + i / 2 * 4 + 2], lane_index() | 4 * (kFragments - 1));
    });
  }

  /// Unless `for_operands`, r is taken to be 0.
  __device__ void write_anchors(OwnAnchors<T>& own, Crossings<T>& crossings, bool for_operands) const {
    const auto start = [&](int e) { return sums_[e] - rintf(sums_[e]) + kExponentBias<T>; };
    const auto change = [&](int e) { return rintf(sums_[e + 2]) - rintf(sums_[e]); };
    const auto span = [&](int e) { return change(e) + 2 * kExponentBias<T> + (for_operands ? rest(e) : 0); };
    // A positive gate could take `to_start` out of range.
    const bool fits = fminf(fminf(change(0), change(1)), fminf(change(4), change(5))) >= -kMildSpan<T> &&
                      fmaxf(fmaxf(change(0), change(1)), fmaxf(change(4), change(5))) <= 0;
    const uint32_t steep = __ballot_sync(gpu::kAllLanes, !fits);
    const bool is_mild = (steep >> (lane_index() & ~3) & 15) == 0;
    entry(own.start) = {start(0), start(1), start(4), start(5)};
    entry(own.span) = {span(0), span(1), span(4), span(5)};
    const auto to_start = [&](int e) { return is_mild ? gpu::fast_exp2(-span(e)) : 0; };
    const auto high = ChannelFactors<T>::of(to_start);
    entry(own.to_start) = {high, ChannelFactors<T>::of([&](int e) { return to_start(e) - high[e]; })};
    const auto across = ChannelFactors<T>::of([&](int e) { return gpu::fast_exp2(change(e)); });
    if (own_block() < kFragments - 1) entry(crossings.across) = across;
    if (lane_index() == 0) crossings.steep[warp_] = steep;
  }

  /// `decay` receives exp G[63], by channel.
  __device__ void write_to_end(Crossings<T>& crossings, PerToken* decay) const {
    entry(crossings.to_end) = ChannelFactors<T>::of([&](int e) {
      const float to_last_anchor = rintf(total_[e]) - rintf(sums_[e + 2]) - kExponentBias<T>;
      return gpu::fast_exp2(own_block() < kFragments - 1 ? to_last_anchor : -rest(e));
    });
    // The lanes of each block take one of the four.
    const unsigned i = own_block();
    const float total = i < 2 ? (i == 0 ? total_[0] : total_[1]) : i == 2 ? total_[4] : total_[5];
    const unsigned channel = own_column() * kFragmentSize + column_of(0) + i % 2 + i / 2 * 8;
    decay[channel / kChunk][channel % kChunk] = gpu::fast_exp2(total);
  }

  /// log2 of the chunk's decay in the warp's slowest channel.
  __device__ float slowest_decay() const {
    const float own = fmaxf(fmaxf(total_[0], total_[1]), fmaxf(total_[4], total_[5]));
    return gpu::lane_max<32>(own_column() * kFragmentSize < in_.keys ? own : -INFINITY);
  }

 private:
  // A quad of lanes holds two rows of an MMA's result. The eight quads are used for the four blocks of tokens in each
  // of the warp's two blocks of channels.
  __device__ static unsigned own_block() { return threadIdx.x / 4 % kFragments; }
  __device__ unsigned own_column() const { return 2 * warp_ + lane_index() / 16; }
  template <class Entry, int Blocks>
  __device__ Entry& entry(AnchorTable<Entry, Blocks>& table) const {
    return table[own_column()][own_block()][lane_index() % 4];
  }

  // r
  __device__ float rest(int e) const { return total_[e] - rintf(total_[e]); }

  __device__ void activate(int half) {
    const int column = 2 * warp_ + half;
    const LaneRows bias = for_rows(
        [&](int e) { return __shfl_sync(gpu::kAllLanes, parameters_.bias, half * kFragmentSize + row_of(e)); });
    // The quads of the other block of channels gain nothing.
    const int last_block = lane_index() / 16 == half ? static_cast<int>(own_block()) : -1;
    const auto keep = [&](const LogDecays& logs, int block) {
      g_.store_logs(logs, block, column);
      if (kept_ != nullptr) kept_->logs[column][block][lane_index()] = logs;
      logs.add_total_if(sums_, block < last_block, block <= last_block);
    };
    if (tokens_ == kChunk && !g_.is_wide()) {
      // The usual case has no branch between the four blocks, so that their instructions interleave.
      Values x[kFragments];
      gpu::unrolled<kFragments>([&](int block) { g_.template read<true>(x[block], block, column); });
      in_.activations.with_known_gate([&](const Activations& gate) {
        gpu::unrolled<kFragments>([&](int block) {
          assign(x[block],
                 [&](int e) { return gate.log2_decay(x[block][e] + bias[e], parameters_.rate, LogDecays::kScale); });
        });
      });
      __syncwarp();
      return gpu::unrolled<kFragments>([&](int block) { keep(LogDecays(x[block]), block); });
    }
#pragma unroll 1
    for (int block = 0; block < kFragments; ++block) {
      Values x = {};
      if (const int real_tokens = tokens_ - block * kFragmentSize; real_tokens > 0) {
        g_.template read<true>(x, block, column);
        to_log_decays(x, in_.activations, parameters_.rate, bias, real_tokens, LogDecays::kScale);
      }
      __syncwarp();
      keep(LogDecays(x), block);
    }
  }

  const KeyInputs& in_;
  GateTiles<T> g_;
  GateParameters parameters_;
  int tokens_, warp_;
  PreparedVectorChunk* kept_;
  // G at the start of the quad's block in the upper row, and at its end in the lower one; and G[63].
  FragmentAccumulators sums_;
  LaneColumns total_;
};

}  // namespace verglas::hopper::delta_rule
