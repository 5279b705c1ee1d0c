// Decodes, and the ends of prompts, for widths up to 8. A thread owns one vector of channels of one sequence, and moves
// everything in vectors. It issues all its loads before it uses one, since at small batches the kernel lasts as long as
// its chain of loads.
#include "device/cp_async.cuh"
#include "engines/cuda/conv/states.cuh"
#include "engines/cuda/conv/taps.cuh"

namespace verglas::cuda_engine::convolution {
namespace {

// A state whose channels are contiguous: a vector is part of one column.
template <class T, int Width>
struct ByColumn {
  using ChannelVector = ChannelsOf<T, Width>;
  ChannelVector history[Width] = {};

  __device__ static T* at(const Tensor<3>& state, int64_t slot, int64_t c, int64_t column) {
    return state.as<T>() + state.offset(slot, 0, column) + c;
  }

  __device__ void load(const ForwardStates& a, int64_t slot, int64_t c, const conv::Columns& columns) {
#pragma unroll
    for (int age = 1; age <= Width; ++age) {
      if (age >= a.filter.width && -age < columns.first()) continue;
      history[age - 1] = ChannelVector::load(at(a.before, slot, c, columns.source(-age)));
    }
  }

  __device__ void begin(const ForwardStates& a, int64_t slot, int64_t c, const conv::Columns& columns,
                        Window<T, Width>& window) const {
#pragma unroll
    for (int age = Width; age >= 1; --age) {
      window.push(history[age - 1]);
      keep(a, slot, c, columns, -age, history[age - 1]);
    }
  }

  __device__ void keep(const ForwardStates& a, int64_t slot, int64_t c, const conv::Columns& columns, int64_t position,
                       const ChannelVector& input) const {
    if (a.after && position >= columns.first()) input.store(at(a.after, slot, c, columns.target(position)));
  }

  __device__ void end(const ForwardStates&, int64_t, int64_t, const Window<T, Width>&) const {}
};

// A dense [C,L] state with L up to `Width`: the thread's channels fill L consecutive vectors.
template <class T, int Width>
struct ByChannel {
  using ChannelVector = ChannelsOf<T, Width>;
  static constexpr int kSize = ChannelVector::kSize;
  ChannelVector vectors[Width] = {};

  // Calls `use` with L as a compile-time constant.
  template <class Use>
  __device__ static void with_length(const ForwardStates& a, const Use& use) {
    constexpr int kLeast = Width == kTunedWidth ? 1 : kTunedWidth;
    gpu::with_constant<kLeast, Width, 1>(static_cast<int>(a.packing.sizes.state_length), use);
  }

  __device__ void load(const ForwardStates& a, int64_t slot, int64_t c, const conv::Columns&) {
    const T* source = a.before.as<T>() + a.before.offset(slot, c);
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      if (i < a.packing.sizes.state_length) vectors[i] = ChannelVector::load(source + i * kSize);
    }
  }

  __device__ void begin(const ForwardStates& a, int64_t, int64_t, const conv::Columns&,
                        Window<T, Width>& window) const {
    with_length(a, [&](auto length) {
#pragma unroll
      for (int lag = 0; lag < length; ++lag) {
        const auto flat = [&](int channel) { return channel * length + length - 1 - lag; };
        window.x[lag] = ChannelVector::of([&](int i) { return vectors[flat(i) / kSize][flat(i) % kSize]; });
      }
    });
  }

  __device__ void keep(const ForwardStates&, int64_t, int64_t, const conv::Columns&, int64_t,
                       const ChannelVector&) const {}

  __device__ void end(const ForwardStates& a, int64_t slot, int64_t c, const Window<T, Width>& window) const {
    if (!a.after) return;
    T* target = a.after.as<T>() + a.after.offset(slot, c);
    with_length(a, [&](auto length) {
#pragma unroll
      for (int first = 0; first < length * kSize; first += kSize) {
        const auto value = [&](int i) { return window.x[length - 1 - (first + i) % length][(first + i) / length]; };
        ChannelVector::of(value).store(target + first);
      }
    });
  }
};

template <class T, int Width, class State>
__device__ __forceinline__ void decode_vector(const ForwardStates& a, int64_t n, int64_t c, Walk walk) {
  using ChannelVector = ChannelsOf<T, Width>;
  const Sizes& s = a.packing.sizes;
  const gpu::Sequence tokens = a.packing.tokens_of(n);
  const int64_t length = tokens.end - tokens.begin;
  const auto at = [&](const Tensor<3>& x, int64_t p) {
    return x.as<T>() + x.offset(tokens.batch, tokens.begin + p) + c;
  };
  const int64_t slot = n < s.states ? a.packing.slots.slot(n) : gpu::Slots::kPadding;
  ChannelVector input = length > 0 ? ChannelVector::load(at(a.x, 0)) : ChannelVector{};
  if (slot == gpu::Slots::kPadding) {
    for (int64_t p = 0; walk == Walk::all_tokens && p < length; ++p) ChannelVector{}.store(at(a.y, p));
    return;
  }
  const bool resumes = a.before && a.packing.slots.resumes(n);
  const conv::Columns columns = a.columns(n, length, resumes);
  State state;
  if (resumes) state.load(a, slot, c, columns);
  const Taps<ChannelVector::kSize, Width> taps(a.filter, c);

  Window<T, Width> window;
  state.begin(a, slot, c, columns, window);
  // After the last output, it skips to the first input that the state needs.
  const int64_t outputs = walk == Walk::all_tokens ? length : a.filter.width - 1;
  const int64_t first_needed = min(columns.first(), length - Width);
#pragma unroll 1
  for (int64_t p = 0, next = 0; p < length; p = next) {
    window.push(input);
    state.keep(a, slot, c, columns, p, input);
    next = p + 1 < outputs ? p + 1 : max(p + 1, first_needed);
    if (next < length) input = ChannelVector::load(at(a.x, next));
    if (p < outputs) window.output(a.filter, taps, a.filter.width - 1).store(at(a.y, p));
  }
  state.end(a, slot, c, window);
}

// With more blocks, prefetching would take bandwidth from the previous kernel.
constexpr unsigned kFewBlocks = 128;

// No index decides where the filter is, so it can be on its way while the previous kernel runs.
__device__ void prefetch(const ForwardStates& a, int64_t c) {
  const auto element = [&](const auto& x) {
    return x.template as<char>() + x.offset(c) * (x.dtype == DType::float32 ? 4 : 2);
  };
  gpu::prefetch_to_l2(element(a.filter.weight));
  if (a.filter.bias) gpu::prefetch_to_l2(element(a.filter.bias));
}

template <class T, int Width, class State>
__global__ void __launch_bounds__(kThreads, 4) conv_decode(const gpu::Screen screen, ForwardStates a, unsigned blocks,
                                                           const __grid_constant__ gpu::SequenceCheck check) {
  const int n = blockIdx.x / blocks;
  const int64_t c = (int64_t{blockIdx.x % blocks} * kThreads + threadIdx.x) * ChannelsOf<T, Width>::kSize;
  if (gridDim.x <= kFewBlocks && c < a.packing.sizes.channels) prefetch(a, c);
  gpu::await_previous_kernel();
  // This comes first: it asks for the offsets and the slots at once, and the loads below then find them in L1.
  const bool found = gpu::finds_fault(screen, check, n, threadIdx.x, kThreads);
  if (c < a.packing.sizes.channels) decode_vector<T, Width, State>(a, n, c, Walk::all_tokens);
  gpu::finish_check(screen, check, found);
}

template <class T, int Width, class State>
__global__ void __launch_bounds__(kThreads, 4) conv_ends(ForwardStates a, unsigned blocks) {
  const int64_t c = (int64_t{blockIdx.x % blocks} * kThreads + threadIdx.x) * ChannelsOf<T, Width>::kSize;
  gpu::await_previous_kernel();
  each_busy_sequence(a, blocks, [&](int64_t n) VERGLAS_INLINED {
    if (c < a.packing.sizes.channels) decode_vector<T, Width, State>(a, n, c, Walk::ends);
  });
}

template <class T, int Width, class State>
void launch_walk(const Call& call, const ForwardStates& a, Walk walk, const gpu::DecodeCheck& check) {
  const auto blocks = static_cast<unsigned>(blocks_per_task(a.packing.sizes.channels / ChannelsOf<T, Width>::kSize));
  const gpu::Grid grid = grid_of_walk(a.packing, walk, blocks);
  if (walk == Walk::ends) return gpu::launch(conv_ends<T, Width, State>, grid, call, a, blocks);
  gpu::launch(conv_decode<T, Width, State>, grid, call, check.screen, a, blocks, check.sequences);
}

bool is_by_column(const TensorSpec& state) { return !state || gpu::starts_on_vectors(state, 1); }

bool is_by_channel(const TensorSpec& state) {
  if (!state) return true;
  const int64_t length = state.shape[2];
  const TensorSpec slots{.dtype = state.dtype,
                         .shape = {state.shape[0], state.shape[1] * length},
                         .strides = {state.strides[0], 1},
                         .alignment = state.alignment};
  return state.strides[1] == length && (length == 1 || state.strides[2] == 1) && gpu::is_in_vectors(slots);
}

}  // namespace

bool can_walk_vectorised(const CausalConv1d& op, const CausalConv1d::Inputs<Operand>& in,
                         const CausalConv1d::Outputs<Operand>& out) {
  const Sizes s = conv::sizes_of(op, in);
  const Operand &before = conv::states_before(in), &after = conv::states_after(in, out);
  if (s.width > kMostTunedWidth || !gpu::is_in_vectors(in.x) || !gpu::is_in_vectors(out.y)) return false;
  if (in.seq_idx || in.draft_states || (before && before.dtype != in.x.dtype)) return false;
  // The history that a call stores must be among the columns in registers.
  const bool is_short = s.state_length <= (s.width <= kTunedWidth ? kTunedWidth : kMostTunedWidth);
  if (is_by_column(before) && is_by_column(after)) {
    return is_short || in.num_accepted_tokens || (in.cache_seqlens && !in.has_initial_state);
  }
  return is_by_channel(before) && is_by_channel(after) && is_short && !in.num_accepted_tokens && !in.cache_seqlens;
}

void walk_vectorised(const Call& call, const ForwardStates& a, Walk walk, const gpu::DecodeCheck& check) {
  const bool by_column = (a.before ? a.before : a.after).strides[1] <= 1;
  with_type_and_taps(a.x.dtype, a.filter.width, [&]<class T, int Width>(T, std::integral_constant<int, Width>) {
    (by_column ? launch_walk<T, Width, ByColumn<T, Width>> : launch_walk<T, Width, ByChannel<T, Width>>)(call, a, walk,
                                                                                                         check);
  });
}

}  // namespace verglas::cuda_engine::convolution
