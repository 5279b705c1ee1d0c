// The gradients of B and C, and the terms of those of the steps. A block takes one side, one chunk of a span, one group
// and one tile of the state's columns, and walks the group's slices. For side C, with `rows` = dY, `columns` = X, `own`
// = C and `other` = B:
//
//   R = e * (rows S)        dW = (rows columns') * L * d'        dC = sum(R) + sum(dW) other
//
// Side B is the transpose, so both need only sums along rows.
#include "device/launch.cuh"
#include "engines/cuda/mamba2/kernels.cuh"
#include "engines/cuda/mamba2/tile.cuh"

namespace verglas::cuda_engine::mamba2 {
namespace {

constexpr int kSharedTiles = 5;

struct Operands {
  Matrices rows, columns, own, other, states, result;
};

struct Params {
  Prepared prepared;
  AllStepTerms terms;
  Operands sides[2];
  bool has_two_planes;
};

// The sums along rows that a block makes for each slice.
enum Sum : uint8_t { kPairs, kSingles, kAcross, kSkip, kOverlap, kSums };

class Task {
 public:
  __device__ explicit Task(const Params& params)
      : a_(params),
        sizes_(params.prepared.sizes),
        side_(static_cast<Side>(blockIdx.x % 2)),
        chunk_(blockIdx.x / 2 % 2),
        part_(blockIdx.x / 4 % sizes_.column_tiles),
        group_(blockIdx.x / 4 / sizes_.column_tiles % sizes_.groups),
        index_(blockIdx.x / 4 / sizes_.column_tiles / sizes_.groups),
        span_(params.prepared.spans[index_]) {}

  __device__ void run() {
    if (!span_.has_tokens()) return;
    runs().each(span_.tokens(), false, [&](Run run) VERGLAS_INLINED {
      run_ = run;
      take_run();
    });
  }

 private:
  __device__ Runs runs() const { return a_.prepared.runs_of(index_, span_.has_resets); }

  __device__ __forceinline__ void take_run() {
    scores_[0] = scores_[1] = d_scores_[0] = d_scores_[1] = result_ = {};
    __syncthreads();
    own_.fill(Incoming(x_.own, keys(chunk_)));
    load_other();
    __syncthreads();
    each_block([&](int block) { Tile::multiply(scores_[block], own_, columns_[block]); });
#pragma unroll 1
    for (int i = 0; i < sizes_.slices_per_group(); ++i) add_slice(group_ * sizes_.slices_per_group() + i);
    __syncthreads();
    load_other();
    each_block([&](int block) { (block == 0 ? rows_ : state_).fill(d_scores_[block]); });
    __syncthreads();
    each_block([&](int block) { Tile::multiply<false, true>(result_, block == 0 ? rows_ : state_, columns_[block]); });
    store(x_.result, keys(chunk_), result_);
  }

  /// Whether the rows also have pairs with the other chunk's tokens.
  __device__ bool has_across() const { return chunk_ == (side_ == kSideC ? 1 : 0); }

  /// Block 0 has the pairs within the chunk, and block 1 the others.
  template <class Body>
  __device__ __forceinline__ void each_block(Body body) {
    body(0);
    if (has_across()) body(1);
  }

  __device__ Window window(int chunk, int head, int column) const {
    return {span_.batch, span_.begin + run_.in_chunk(chunk).begin, run_.in_chunk(chunk).size(), head, column};
  }
  __device__ Window keys(int chunk) const { return window(chunk, group_, part_ * kTile); }

  __device__ void load_other() {
    each_block([&](int block) { columns_[block].fill(Incoming(x_.other, keys(chunk_ ^ block))); });
  }

  /// Loads a slice's tiles. Gives the thread's share of sum(S * E), which falls to one block of each side.
  __device__ float load_slice(int slice, Gates (&gates)[2]) {
    const int head = slice / sizes_.row_tiles, channel = slice % sizes_.row_tiles * kTile;
    const int64_t tile = a_.prepared.saved_tile(index_, slice, part_);
    const Incoming rows(x_.rows, window(chunk_, head, channel)), columns(x_.columns, window(chunk_, head, channel)),
        state(x_.states, tile, !runs().resets_at(run_.entry(side_ == kSideB)));
    const Incoming last = has_across() ? Incoming(x_.columns, window(1 - chunk_, head, channel))
                                       : Incoming(a_.sides[1 - side_].states, tile, true);
    __syncthreads();
    for (const int chunk : {0, 1})
      copy_gates(gates[chunk], a_.prepared.gates_of(index_, head), span_, chunk, run_.in_chunk(chunk));
    rows_.fill(rows), columns_[0].fill(columns), state_.fill(state);
    float overlap = 0;
    if (has_across()) {
      columns_[1].fill(last);
    } else {
      float first[8], second[8];
      side_ == kSideC ? (state.read(first, 0), last.read(second, 0)) : (state.read(first, 1), last.read(second, 1));
      unrolled<8>([&](int e) { overlap += first[e] * second[e]; });
    }
    __syncthreads();
    return overlap;
  }

  __device__ void add_slice(int slice) {
    __shared__ Gates gates[2];
    float sums[kSums][2] = {};
    sums[kOverlap][0] = load_slice(slice, gates);
    add_state(gates, sums);
    each_block([&](int block) { add_pairs(block, gates, sums); });
    store_terms(a_.terms.at(sizes_, index_, slice, part_)[side_], sums);
  }

  __device__ float row_step(const Gates (&gates)[2], int i) const {
    return side_ == kSideB ? gates[chunk_].steps[Accumulators::row(i)] : 1;
  }

  __device__ void add_state(const Gates (&gates)[2], float (&sums)[kSums][2]) {
    Accumulators acc;
    Tile::multiply<false, true>(acc, rows_, state_);
    each_element([&](int i) {
      const float log = gates[chunk_].log2_decays[Accumulators::row(i)],
                  beyond = has_across() ? gates[1 - chunk_].total() : 0;
      const float term = acc[i] * gpu::fast_exp2((side_ == kSideB ? gates[chunk_].total() - log : log) + beyond);
      result_[i] += term * row_step(gates, i);
      side_ == kSideB ? sums[kSingles][Accumulators::half(i)] += term * own_.at(i)
                      : sums[kPairs][Accumulators::half(i)] += term * own_.at(i);
    });
  }

  __device__ __forceinline__ void add_pairs(int block, const Gates (&gates)[2], float (&sums)[kSums][2]) {
    Accumulators raw;
    Tile::multiply(raw, rows_, columns_[block]);
    const Gates &late = gates[block == 0 ? chunk_ : 1], &early = gates[block == 0 ? chunk_ : 0];
    each_element([&](int i) {
      const int row = Accumulators::row(i), column = Accumulators::column(i), half = Accumulators::half(i);
      const int later = side_ == kSideC ? row : column, earlier = side_ == kSideC ? column : row;
      if (block == 0 && later < earlier) return;
      const float decay =
          gpu::fast_exp2(late.log2_decays[later] + ((block == 0 ? 0 : early.total()) - early.log2_decays[earlier]));
      const float term = raw[i] * decay * (side_ == kSideC ? early.steps[earlier] : 1);
      d_scores_[block][i] += term * row_step(gates, i);
      if (block == 1 || later > earlier) {
        sums[block == 0 ? kPairs : kAcross][half] += term * scores_[block][i];
      } else if (side_ == kSideC) {
        sums[kSingles][half] += raw[i] * scores_[block][i];
      } else {
        sums[kSkip][half] += raw[i];
      }
    });
  }

  __device__ void store_terms(StepTerms& terms, const float (&sums)[kSums][2]) const {
    __shared__ float of_warps[kSums][2][kTile];
    unrolled<2 * kSums>([&](int i) {
      const float sum = gpu::lane_sum<4>(sums[i / 2][i % 2]);
      if (threadIdx.x % 4 == 0) of_warps[i / 2][threadIdx.x / 128][Accumulators::row(i % 2 * 2)] = sum;
    });
    __syncthreads();
    const int row = threadIdx.x;
    if (row >= kTile) return;
    const auto total = [&](Sum sum) { return of_warps[sum][0][row] + of_warps[sum][1][row]; };
    if (const int token = run_.in_chunk(chunk_).begin + row; token < run_.in_chunk(chunk_).end) {
      terms.pairs[token] = total(kPairs), terms.singles[token] = total(kSingles);
      if (has_across()) terms.across[token % kTile] = total(kAcross);
    }
    const float skip = gpu::lane_sum<16>(total(kSkip)), overlap = gpu::lane_sum(total(kOverlap));
    if (row % 16 == 0) terms.add_skip((chunk_ * kTile + row) / 16, run_.begin == 0, skip);
    if (!has_across() && row % 32 == 0) terms.overlap[row / 32] = overlap, terms.overlap[2] = 0;
  }

  const Params& a_;
  const Extents& sizes_;
  Side side_;
  int chunk_, part_, group_, index_;
  Span span_;
  Run run_{};
  const Operands& x_ = a_.sides[side_];
  Tile own_{0, a_.has_two_planes}, rows_{1, a_.has_two_planes}, state_{2, a_.has_two_planes};
  /// Before and after the slices they hold `other`.
  Tile columns_[2] = {{3, a_.has_two_planes}, {4, a_.has_two_planes}};
  Accumulators scores_[2], d_scores_[2], result_;
};

__global__ void __launch_bounds__(kThreads) mamba2_gradients(const __grid_constant__ Params a) {
  gpu::await_previous_kernel();
  Task(a).run();
}

Operands operands_of(const SideOperands& x) {
  return {Matrices(x.rows),  Matrices(x.columns), Matrices(x.own),
          Matrices(x.other), Matrices(x.states),  Matrices(x.result)};
}

}  // namespace

void differentiate(const Call& call, const Prepared& prepared, const std::array<SideOperands, 2>& sides,
                   const AllStepTerms& terms) {
  const Extents& sizes = prepared.sizes;
  const Params params{
      prepared, terms, {operands_of(sides[0]), operands_of(sides[1])}, sides[0].rows.dtype != DType::bfloat16};
  gpu::launch(mamba2_gradients,
              {.blocks = dim3(4 * sizes.spans * sizes.groups * sizes.column_tiles),
               .threads = kThreads,
               .shared_bytes = kSharedTiles * Tile::bytes(params.has_two_planes),
               .starts_early = true},
              call, params);
}

}  // namespace verglas::cuda_engine::mamba2
