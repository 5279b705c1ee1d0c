// Mamba-2 token by token, with some rows of one state in each block's registers, read once and written once. A step
// moves 8 P N bytes for each head in float32, and nothing else counts: so a thread has all its eight 16-byte loads in
// flight before it waits for any.
#include "device/aligned_rows.h"
#include "device/draft_places.cuh"
#include "device/fast_divisor.cuh"
#include "device/mamba2/kernels.cuh"
#include "device/unroll.cuh"
#include "device/vector.cuh"

namespace verglas::gpu::mamba2 {
namespace {

constexpr int kThreads = 128, kRowLanes = 16, kQuadsEach = 8;

struct Params {
  FastDivisor blocks_per_head, heads, heads_per_group;
  DecodeList list;
  /// For `prefetch`, which no slots turn off.
  int prefetched_slots;
  Tensor<2> state_indices;
  Extents sizes;
  Tensor<1> cu_seqlens;
  Slots slots;
  Tensor<4> initial, final;
  /// B and C.
  Tensor<4> keys[2];
  Tensor<4> x, z, y;
  Tensor<2> skip;
  Steps steps;
  DraftTree tree;
  int drafts_each;
  /// Row 0 of `draft_states`.
  Tensor<4> draft_states;
};

// A thread's part of a state: `Width` quads, 64 columns apart, in each of a few rows. If `InQuads`, each quad is one
// aligned access.
template <int Width, bool InQuads>
class Patch {
 public:
  static constexpr int kRows = kQuadsEach / Width, kBlockRows = kRows * kThreads / kRowLanes,
                       kColumns = Width * 4 * kRowLanes;

  __device__ Patch(const Extents& sizes, int head, int first_row) : sizes_(sizes), head_(head), first_row_(first_row) {}

  /// Within the block.
  __device__ static int row(int i) { return threadIdx.x / kRowLanes * kRows + i; }
  __device__ static int column(int quad) { return 4 * (quad * kRowLanes + threadIdx.x % kRowLanes); }

  __device__ void prefetch(const Tensor<4>& states, int64_t slot) {
    if (threadIdx.x % 8 != 0) return;
    const int bytes = states.dtype == DType::float32 ? 4 : 2;
    each_quad(states, slot, [&](Vector<float>& /*quad*/, int64_t offset, int /*column*/) {
      prefetch_to_l2(states.as<std::byte>() + offset * bytes);
    });
  }

  __device__ void clear() {
    for (Vector<float>& quad : quads_) quad = {};
  }

  /// Starts the loads, which `widen` waits for.
  __device__ void fetch(const Tensor<4>& states, int64_t slot) {
    const auto as = [&]<class Word>(Word, int bytes) {
      each_quad(states, slot, [&](Vector<float>& quad, int64_t offset, int /*column*/) {
        const Word word = __ldcg(reinterpret_cast<const Word*>(states.as<std::byte>() + offset * bytes));
        memcpy(&quad, &word, sizeof word);
      });
    };
    if (InQuads) return states.dtype == DType::float32 ? as(uint4{}, 4) : as(uint2{}, 2);
    each_quad(states, slot, [&](Vector<float>& quad, int64_t offset, int first) {
      quad = Vector<float>::of(
          [&](int e) { return first + e < sizes_.state_size ? states.load(offset + e * states.strides[3]) : 0; });
    });
  }

  __device__ void widen(DType dtype) {
    const auto from = [&]<class T>(T) {
      for (Vector<float>& quad : quads_)
        quad = Vector<float>::of([&](int e) { return reinterpret_cast<const Vector<T>&>(quad)[e]; });
    };
    if (InQuads && dtype == DType::bfloat16) from(bf16{});
    if (InQuads && dtype == DType::float16) from(fp16{});
  }

  __device__ void store(const Tensor<4>& states, int64_t slot) {
    if constexpr (InQuads) {
      with_float_type(states.dtype, [&]<class T>(T) {
        each_quad(states, slot, [&](const Vector<float>& quad, int64_t offset, int /*column*/) {
          if constexpr (sizeof(T) == 4) {
            quad.store(states.as<T>() + offset);
          } else {
            *reinterpret_cast<uint2*>(states.as<T>() + offset) = {pack<T>(quad[0], quad[1]), pack<T>(quad[2], quad[3])};
          }
        });
      });
    } else {
      each_quad(states, slot, [&](const Vector<float>& quad, int64_t offset, int first) {
        unrolled<4>([&](int e) {
          if (first + e < sizes_.state_size) states.store(offset + e * states.strides[3], quad[e]);
        });
      });
    }
  }

  /// S <- decay S + step x b'. Gives S c in row `result_row`. b and c are zero past N.
  __device__ float advance(float decay, float step, const float* x, const float* b, const float* c) {
    float sums[kRows] = {};
    unrolled<Width>([&](int j) {
      const auto keys = Vector<float>::load(b + column(j)), queries = Vector<float>::load(c + column(j));
      unrolled<kRows>([&](int i) {
        Vector<float>& quad = quads_[i * Width + j];
        const float update = step * x[row(i)];
        quad = Vector<float>::of([&](int e) { return fmaf(decay, quad[e], update * keys[e]); });
        unrolled<4>([&](int e) { sums[i] = fmaf(quad[e], queries[e], sums[i]); });
      });
    });
    // A butterfly. In each pass a lane keeps half of its rows, and hands the other half to its partner.
#pragma unroll
    for (int half = kRows / 2; half > 0; half /= 2) {
      const bool is_upper = (threadIdx.x & half * kLanesPerResult) != 0;
      unrolled<kRows / 2>([&](int i) {
        if (i >= half) return;
        const float low = sums[i], high = sums[i + half];
        sums[i] = (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, half * kLanesPerResult);
      });
    }
    return lane_sum<kLanesPerResult>(sums[0]);
  }
  static constexpr int kLanesPerResult = kRowLanes / kRows;
  __device__ static int result_row() { return row(threadIdx.x % kRowLanes / kLanesPerResult); }

 private:
  template <class Visit>
  __device__ void each_quad(const Tensor<4>& states, int64_t slot, const Visit& visit) {
    const int64_t step = InQuads ? 1 : states.strides[3];
    const int64_t first = states.offset(slot, head_, first_row_ + row(0)) + column(0) * step;
    unrolled<kQuadsEach>([&](int i) {
      const int rows = row(i / Width) - row(0), columns = column(i % Width) - column(0);
      if (first_row_ + row(i / Width) < sizes_.head_size && column(i % Width) < sizes_.state_size)
        visit(quads_[i], first + rows * states.strides[2] + columns * step, column(i % Width));
    });
  }

  const Extents& sizes_;
  int head_, first_row_;
  Vector<float> quads_[kQuadsEach] = {};
};

struct Place {
  int task, head, group, first_row;

  __device__ Place(const Params& a, int block_rows, unsigned tile = blockIdx.x) {
    const unsigned state = a.blocks_per_head.quotient(tile);
    task = a.heads.quotient(state), head = a.heads.remainder(state), group = a.heads_per_group.quotient(head);
    first_row = a.blocks_per_head.remainder(tile) * block_rows;
  }
};

// A token's inputs in shared memory. A block has few instructions to spare for its bytes, so each warp brings one part.
template <class Patch>
struct alignas(16) Token {
  enum Warp : uint8_t { kB, kC, kRows, kStep };

  float keys[2][Patch::kColumns], x[Patch::kBlockRows], skipped[Patch::kBlockRows], gate[Patch::kBlockRows];
  float step, decay;
  bool starts_anew;

  __device__ void load(const Params& a, const Place& at, int batch, int token) {
    if (warp() == kStep) return load_step(a, at, batch, token);
    warp() == kRows ? load_rows(a, at, batch, token) : load_keys(a, at, batch, token);
  }

  __device__ static void prefetch(const Params& a, const Place& at, int batch, int token) {
    if (warp() == kStep) {
      a.steps.inputs(batch, at.head).prefetch(token);
      Line(a.steps.rates, 0).prefetch(at.head), Line(a.steps.biases, 0).prefetch(at.head);
    } else if (warp() == kRows) {
      for (const Tensor<4>* x : {&a.x, &a.z, &a.y}) Line(*x, x->offset(batch, token, at.head)).prefetch(at.first_row);
      Line(a.skip, a.skip.offset(at.head)).prefetch(at.first_row);
    } else {
      keys_of(a, at, batch, token).prefetch(min(8 * lane(), a.sizes.state_size - 1));
    }
  }

 private:
  __device__ static int warp() { return threadIdx.x / 32; }
  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ static Line keys_of(const Params& a, const Place& at, int batch, int token) {
    return {a.keys[warp()], a.keys[warp()].offset(batch, token, at.group)};
  }

  __device__ void load_keys(const Params& a, const Place& at, int batch, int token) {
    const Line line = keys_of(a, at, batch, token);
    Fetched found[Patch::kColumns / 32];
    unrolled<Patch::kColumns / 32>([&](int i) { found[i] = line[min(32 * i + lane(), a.sizes.state_size - 1)]; });
    unrolled<Patch::kColumns / 32>([&](int i) {
      keys[warp()][32 * i + lane()] = 32 * i + lane() < a.sizes.state_size ? found[i].value(a.x.dtype) : 0;
    });
  }

  __device__ void load_rows(const Params& a, const Place& at, int batch, int token) {
    for (int row = lane(); row < Patch::kBlockRows; row += 32) {
      const int channel = min(at.first_row + row, a.sizes.head_size - 1);
      const auto fetch = [&](const Tensor<4>& of) { return Line(of, of.offset(batch, token, at.head))[channel]; };
      const Fetched value = fetch(a.x), skip = Line(a.skip, a.skip.offset(at.head))[channel];
      gate[row] = a.z ? silu(fetch(a.z).value(a.x.dtype)) : 1;
      x[row] = value.value(a.x.dtype);
      skipped[row] = x[row] * skip.value(a.skip.dtype);
    }
  }

  __device__ void load_step(const Params& a, const Place& at, int batch, int token) {
    const Fetched input = a.steps.inputs(batch, at.head)[token];
    const Step found = a.steps.step(a.steps.head(at.head), input);
    if (lane() != 0) return;
    step = found.size, decay = fast_exp2(found.log2_decay), starts_anew = a.steps.starts_anew(batch, token);
  }
};

template <class Patch>
__device__ __noinline__ void clear(const Params& a, Place at, int64_t batch, Range tokens) {
  if (threadIdx.x >= Patch::kBlockRows || at.first_row + threadIdx.x >= a.sizes.head_size) return;
#pragma unroll 1
  for (int64_t t = tokens.begin; t < min(tokens.end, int64_t{a.sizes.tokens}); ++t)
    a.y.store(a.y.offset(batch, t, at.head, at.first_row + threadIdx.x), 0);
}

template <class Patch>
__device__ void take_token(const Params& a, const Place& at, Patch& state, const Token<Patch>& in, int batch,
                           int token) {
  __syncthreads();
  if (a.steps.seq_idx && in.starts_anew) state.clear();
  const float y = state.advance(in.decay, in.step, in.x, in.keys[0], in.keys[1]);
  const int row = Patch::result_row();
  if (threadIdx.x % Patch::kLanesPerResult == 0 && at.first_row + row < a.sizes.head_size)
    a.y.store(a.y.offset(batch, token, at.head, at.first_row + row), (y + in.skipped[row]) * in.gate[row]);
}

// A sequence that is not padding.
struct Task {
  int batch, begin, end;
  int64_t slot;
  bool resumes;
};

template <class Patch>
__device__ void run_decode(const Params& a, const Place& at, const Task& task, Token<Patch> (&tokens)[2]) {
  Patch state(a.sizes, at.head, at.first_row);
  if (task.resumes) state.fetch(a.initial, task.slot);
  if (task.end - task.begin == 1) {
    // The usual case is spared the addresses that the compiler would prepare for a loop.
    tokens[0].load(a, at, task.batch, task.begin);
    state.widen(a.initial.dtype);
    take_token(a, at, state, tokens[0], task.batch, task.begin);
  } else {
    state.widen(a.initial.dtype);
#pragma unroll 1
    for (int t = task.begin; t < task.end; ++t) {
      // The state leaves no registers for holding addresses from token to token.
      Place own = at;
      int batch = task.batch;
      make_opaque(own.head, own.group, own.first_row, batch);
      tokens[t % 2].load(a, own, batch, t);
      take_token(a, own, state, tokens[t % 2], batch, t);
    }
  }
  if (a.final) state.store(a.final, task.slot);
}

// A thread reads back only the elements that it has stored itself.
template <class Patch>
__device__ void run_drafts(const Params& a, const Place& at, const Task& task, const DraftPlaces& places,
                           Token<Patch> (&tokens)[2]) {
  const int n = at.task, length = task.end - task.begin;
  Tensor<4> states = places.has_row() ? a.draft_states : a.final;
  states.data = states.as<std::byte>() + places.row_bytes(a.tree);
  Patch state(a.sizes, at.head, at.first_row);
#pragma unroll 1
  for (int t = 0; t < length; ++t) {
    if (const int parent = places.parent(a.tree, n, t); parent < 0 || parent != t - 1) {
      state.clear();
      if (parent >= 0) state.fetch(states, parent);
      if (parent < 0 && task.resumes) state.fetch(a.initial, task.slot);
      state.widen(states.dtype);
    }
    tokens[t % 2].load(a, at, task.batch, task.begin + t);
    take_token(a, at, state, tokens[t % 2], task.batch, task.begin + t);
    const int64_t slot = places.slot_after(t, a.drafts_each, [&](int column) { return a.slots.slot(n, column); });
    if (slot >= 0) state.store(states, slot);
  }
}

template <class Patch, bool HasDrafts>
__device__ void run_sequence(const Params& a, const Place& at) {
  __shared__ Token<Patch> tokens[2];
  const int n = at.task;
  const DraftPlaces places = HasDrafts ? DraftPlaces(a.tree, n, a.slots) : DraftPlaces({}, n, -1);
  const int64_t slot = a.slots.slot(n, HasDrafts ? places.first_column(a.slots.columns()) : 0);
  const Sequence sequence = sequence_at(a.cu_seqlens, n, a.sizes.tokens);
  const int batch = sequence.batch, begin = sequence.begin, end = sequence.end;
  if (slot < 0) return clear<Patch>(a, at, batch, {begin, end});
  const Task task{batch, begin, end, slot, a.initial && a.slots.resumes(n)};
  if (begin == end && task.resumes && a.initial.data == a.final.data) return;
  HasDrafts&& places.has_drafts() ? run_drafts(a, at, task, places, tokens) : run_decode(a, at, task, tokens);
}

// While the previous kernel runs. It may yet change the indices, so the slot is a guess, whose load must bypass L1.
template <class Patch>
__device__ void prefetch(const Params& a, const Place& at) {
  const Tensor<2>& indices = a.state_indices;
  const int words = indices.dtype == DType::int64 ? 2 : 1;
  const int slot = indices ? __ldcg(indices.as<int>() + words * indices.offset(at.task)) : at.task;
  a.cu_seqlens ? Token<Patch>::prefetch(a, at, 0, min(at.task, a.sizes.tokens - 1))
               : Token<Patch>::prefetch(a, at, at.task, 0);
  if (0 <= slot && slot < a.prefetched_slots) Patch(a.sizes, at.head, at.first_row).prefetch(a.initial, slot);
}

// A block claims its next tile while it works on one.
template <class Patch>
__global__ void __launch_bounds__(kThreads, Patch::kColumns > 128 ? 5 : 6)
    mamba2_decode_listed(const __grid_constant__ Params a) {
  __shared__ unsigned tiles[2];
  const auto claim = [&] { return threadIdx.x == 0 ? atomicAdd(&a.list.counters->claimed, 1) : 0; };
  await_previous_kernel();
#pragma unroll 1
  for (unsigned claimed = claim(), turn = 0;; turn ^= 1) {
    if (threadIdx.x == 0) tiles[turn] = claimed;
    __syncthreads();
    Place at(a, Patch::kBlockRows, tiles[turn]);
    if (at.task >= a.list.counters->sequences) return;
    claimed = claim();
    at.task = a.list.sequences[at.task];
    run_sequence<Patch, true>(a, at);
  }
}

// The blocks are ordered as device/decode_check.cuh asks.
template <class Patch, bool HasDrafts>
__global__ void __launch_bounds__(kThreads, Patch::kColumns > 128 || HasDrafts ? 5 : 7)
    mamba2_decode(const Screen screen, const __grid_constant__ Params a, const __grid_constant__ SequenceCheck check) {
  const Place at(a, Patch::kBlockRows);
  if (a.prefetched_slots > 0 && at.task < a.sizes.sequences) prefetch<Patch>(a, at);
  await_previous_kernel();
  if (at.task < a.sizes.sequences) {
    run_sequence<Patch, HasDrafts>(a, at);
  } else {
    const int64_t edge =
        clamp(a.cu_seqlens.index_at(at.task == a.sizes.sequences ? 0 : a.sizes.sequences), 0, a.sizes.tokens);
    clear<Patch>(a, at, 0, at.task == a.sizes.sequences ? Range{0, edge} : Range{edge});
  }
  finish_check(screen, check, finds_fault(screen, check, at.task, threadIdx.x, kThreads));
}

bool is_in_quads(const TensorView& states) {
  return !states || (states.shape[-1] % 4 == 0 && has_aligned_rows(states, 4));
}

// Calls `launch_with(std::type_identity<Patch>, params, tiles_each)`, with the tiles that each sequence has.
template <class Launch>
void with_params(const Call& call, const Mamba2& op, const DecodeList& list, const Launch& launch_with) {
  const auto in = call.inputs<Mamba2>();
  const auto out = call.outputs<Mamba2>();
  const mamba::Sizes sizes = mamba::sizes_of(in);
  const TensorView &initial = in.state_pool ? in.state_pool : in.initial_state,
                   &final = in.state_pool ? in.state_pool : out.final_state;
  // A larger call would only take bandwidth from the kernel before it.
  constexpr int64_t kMostPrefetched = 1 << 22;
  const int64_t elements = sizes.sequences * sizes.heads * sizes.head_size * sizes.state_size;
  const bool prefetches = initial && sizes.tokens > 0 && !list && elements <= kMostPrefetched;
  Params a{.heads = FastDivisor(sizes.heads),
           .heads_per_group = FastDivisor(sizes.heads_per_group()),
           .list = list,
           .prefetched_slots = prefetches ? static_cast<int>(initial.shape[0]) : 0,
           .state_indices = Tensor<2>(in.state_indices),
           .sizes = Extents(sizes),
           .cu_seqlens = Tensor<1>(in.cu_seqlens),
           .slots = Slots(serving_of(op, in)),
           .initial = Tensor<4>(initial),
           .final = Tensor<4>(final),
           .keys = {Tensor<4>(in.B), Tensor<4>(in.C)},
           .x = Tensor<4>(in.x),
           .z = Tensor<4>(in.z),
           .y = Tensor<4>(out.y),
           .skip = Tensor<2>(in.D),
           .steps = {op, in},
           .tree = DraftTree(serving_of(op, in)),
           .drafts_each = static_cast<int>(serving_of(op, in).drafts_each()),
           .draft_states = Tensor<4>(draft_row(in.draft_states))};
  const auto with = [&]<int Width, bool InQuads>() {
    const int blocks_per_head = ceil_div(a.sizes.head_size, Patch<Width, InQuads>::kBlockRows);
    a.blocks_per_head = FastDivisor(blocks_per_head);
    launch_with(std::type_identity<Patch<Width, InQuads>>{}, a, a.sizes.heads * blocks_per_head);
  };
  if (!is_in_quads(initial) || !is_in_quads(final) || !is_in_quads(in.draft_states))
    return with.template operator()<4, false>();
  if (a.sizes.column_tiles == 1) return with.template operator()<1, true>();
  a.sizes.column_tiles == 2 ? with.template operator()<2, true>() : with.template operator()<4, true>();
}

}  // namespace

void decode(const Call& call, const Mamba2& op, const DecodeCheck& check) {
  with_params(call, op, {}, [&]<class Patch>(std::type_identity<Patch>, const Params& a, int tiles_each) {
    const int tasks = a.sizes.sequences + (a.cu_seqlens ? 2 : 0);
    launch(a.tree || a.slots.speculative() ? mamba2_decode<Patch, true> : mamba2_decode<Patch, false>,
           {.blocks = dim3(tasks * tiles_each), .threads = kThreads, .starts_early = true}, call, check.screen, a,
           check.sequences);
  });
}

void decode_listed(const Call& call, const Mamba2& op, const DecodeList& list, int processors) {
  with_params(call, op, list, [&]<class Patch>(std::type_identity<Patch>, const Params& a, int tiles_each) {
    // No fewer than fit, or those that start early would crowd on the SMs that the scan frees first.
    constexpr int kBlocksPerSm = 8;
    const int blocks = std::min(a.sizes.sequences * tiles_each, processors * kBlocksPerSm);
    launch(mamba2_decode_listed<Patch>, {.blocks = dim3(blocks), .threads = kThreads, .starts_early = true}, call, a);
  });
}

}  // namespace verglas::gpu::mamba2
