// States of any width and layout, with one thread for each sequence and channel.
#include "engines/cuda/conv/states.cuh"

namespace verglas::cuda_engine::convolution {
namespace {

// One channel of a sequence, with its history at negative positions.
struct Stream {
  const Tensor<3>&x, &state;
  gpu::Sequence tokens;
  int64_t slot, channel;
  bool resumes;
  conv::Columns columns;

  __device__ int64_t length() const { return tokens.end - tokens.begin; }
  __device__ int64_t offset(const Tensor<3>& of, int64_t p) const {
    return of.offset(tokens.batch, tokens.begin + p, channel);
  }
  __device__ float operator[](int64_t p) const {
    if (p >= 0) return x.load(offset(x, p));
    return resumes ? state.at(slot, channel, columns.source(p)) : 0;
  }
  __device__ float sum(const Filter& filter, int64_t p) const {
    float z = filter.bias_at(channel);
    for (int lag = filter.width - 1; lag >= 0; --lag) z = fmaf(filter.tap(channel, lag), (*this)[p - lag], z);
    return z;
  }
};

__device__ Stream stream_of(const ForwardStates& a, int64_t n, int64_t c, const gpu::Sequence& tokens, bool resumes) {
  return {a.x, a.before, tokens, a.packing.slots.slot(n), c, resumes, a.columns(n, tokens.end - tokens.begin, resumes)};
}

// Each draft is convolved with its ancestors, and they are also its state.
__device__ void walk_tree(const ForwardStates& a, const DraftWindows& drafts, int64_t n, const Stream& x) {
  const int64_t length = a.packing.sizes.state_length, row = drafts.tree.row(n);
  for (int64_t t = 0; t < x.length(); ++t) {
    float z = a.filter.bias_at(x.channel);
    for (int64_t lag = 0, p = t; lag < max(length, int64_t{a.filter.width}); ++lag, p = drafts.tree.before(n, p)) {
      const float input = x[p];
      if (lag < a.filter.width) z = fmaf(a.filter.tap(x.channel, static_cast<int>(lag)), input, z);
      if (lag < length && t < drafts.tree.length)
        drafts.states.store(drafts.states.offset(row, t, x.channel, length - 1 - lag), input);
    }
    a.y.store(x.offset(a.y, t), a.filter.activate(z));
  }
}

__device__ __forceinline__ void walk_channel(const ForwardStates& a, const DraftWindows& drafts, int64_t n, int64_t c,
                                             Walk walk) {
  const Sizes& s = a.packing.sizes;
  if (n >= s.states || a.packing.slots.slot(n) == gpu::Slots::kPadding) {
    const gpu::Sequence tokens = a.packing.tokens_of(n);
    for (int64_t t = tokens.begin; t < tokens.end; ++t) a.y.store(a.y.offset(tokens.batch, t, c), 0);
    return;
  }
  const Ends ends = a.packing.ends(n);
  const Stream head = stream_of(a, n, c, ends.head, a.before && a.packing.slots.resumes(n));
  if (drafts.tree.row(n) >= 0) return walk_tree(a, drafts, n, head);
  const int64_t outputs = walk == Walk::all_tokens ? head.length() : head.resumes ? min(head.length(), s.width - 1) : 0;
  for (int64_t p = 0; p < outputs; ++p) a.y.store(head.offset(a.y, p), a.filter.activate(head.sum(a.filter, p)));

  if (!a.after) return;
  const Stream tail = stream_of(a, n, c, ends.tail, head.resumes && ends.same());
  for (int64_t p = tail.columns.first(); p < tail.length(); ++p) {
    a.after.store(a.after.offset(tail.slot, c, tail.columns.target(p)), tail[p]);
  }
}

__global__ void __launch_bounds__(kThreads)
    conv_walk_any(const gpu::Screen screen, ForwardStates a, unsigned blocks, Walk walk,
                  const __grid_constant__ DraftWindows drafts, const __grid_constant__ gpu::SequenceCheck check) {
  const int n = blockIdx.x / blocks;
  const int64_t c = int64_t{blockIdx.x % blocks} * kThreads + threadIdx.x;
  gpu::await_previous_kernel();
  const auto visit = [&](int64_t sequence) {
    if (c < a.packing.sizes.channels) walk_channel(a, drafts, sequence, c, walk);
  };
  if (walk == Walk::ends) return each_busy_sequence(a, blocks, visit);
  const bool found = gpu::finds_fault(screen, check, n, threadIdx.x, kThreads);
  visit(n);
  gpu::finish_check(screen, check, found);
}

// A checkpoint is the state that the sequence would leave if it ended there. Few sequences have one, so each has few
// blocks.
__global__ void __launch_bounds__(kThreads) conv_checkpoints(ForwardStates a, SlotCheckpoints checkpoints) {
  const int n = blockIdx.x;
  gpu::await_previous_kernel();
  gpu::Sequence tokens = a.packing.sequence(n);
  tokens.end = tokens.begin + checkpoints.offset_within(n, tokens.end - tokens.begin);
  if (tokens.end == tokens.begin || a.packing.slots.slot(n) < 0 || a.packing.slots.has_drafts(n)) return;
  for (int64_t c = blockIdx.y * kThreads + threadIdx.x; c < a.packing.sizes.channels; c += gridDim.y * kThreads) {
    const Stream x = stream_of(a, n, c, tokens, a.packing.slots.resumes(n));
    for (int64_t p = x.columns.first(); p < x.length(); ++p)
      a.after.store(a.after.offset(checkpoints.slot(n), c, x.columns.target(p)), x[p]);
  }
}

__device__ void add_to(const Tensor<3>& x, int64_t offset, float value) { x.store(offset, x.load(offset) + value); }

// The gradients of the first W-1 outputs after each initial state. A thread takes every `parts`-th sequence.
__global__ void __launch_bounds__(kThreads) conv_head_gradients(BackwardArguments main_kernel, BackwardStates a) {
  const Sizes& s = main_kernel.sizes;
  const Filter& filter = main_kernel.filter;
  const int64_t part = thread_number() / s.channels, c = thread_number() % s.channels;
  if (part >= a.parts) return;
  const auto sum_of = [&](int row) -> float& { return main_kernel.part_row(a.first_part + part, row)[c]; };
  const auto dz = [&](int64_t p) -> float& { return a.dz[(part * (s.width - 1) + p) * s.channels + c]; };
  for (int row = 0; row <= filter.width; ++row) sum_of(row) = 0;

  for (int64_t n = part; n < s.states; n += a.parts) {
    const Stream x{main_kernel.x, a.initial, a.packing.ends(n).head, n, c, true, conv::Columns::shifting(s, 0)};
    const int64_t outputs = min(x.length(), s.width - 1);
    for (int64_t p = 0; p < outputs; ++p) {
      dz(p) = main_kernel.dy.load(x.offset(main_kernel.dy, p)) * filter.slope(x.sum(filter, p));
      sum_of(filter.width) += dz(p);
    }
    for (int lag = 0; lag < filter.width; ++lag) {
      float dweight = 0;
      for (int64_t p = 0; p < outputs; ++p) dweight = fmaf(dz(p), x[p - lag], dweight);
      sum_of(filter.width - 1 - lag) += dweight;
    }
    for (int64_t p = -s.state_length; p < outputs; ++p) {
      float dx = 0;
      for (int64_t q = max(p, int64_t{0}); q < min(outputs, p + s.width); ++q) {
        dx = fmaf(filter.tap(c, static_cast<int>(q - p)), dz(q), dx);
      }
      if (p < 0) {
        a.d_initial.store(a.d_initial.offset(n, c, x.columns.source(p)), dx);
      } else {
        add_to(main_kernel.dx, x.offset(main_kernel.dx, p), dx);
      }
    }
  }
}

// Each element of a final state is a copy of an input or of the initial state.
__global__ void __launch_bounds__(kThreads) conv_final_gradients(Tensor<3> dx, BackwardStates a) {
  const Sizes& s = a.packing.sizes;
  const int64_t c = thread_number() % s.channels, rest = thread_number() / s.channels;
  const int64_t n = rest / s.state_length, column = rest % s.state_length;
  if (n >= s.states) return;
  const Ends ends = a.packing.ends(n);
  const int64_t t = ends.tail.end - s.state_length + column;
  const float value = a.d_final.at(n, c, column);
  if (t >= ends.tail.begin) {
    add_to(dx, dx.offset(ends.tail.batch, t, c), value);
  } else if (a.d_initial && ends.same()) {
    add_to(a.d_initial, a.d_initial.offset(n, c, s.state_length + t - ends.tail.begin), value);
  }
}

}  // namespace

void store_checkpoints(const Call& call, const ForwardStates& a, const SlotCheckpoints& checkpoints) {
  constexpr int64_t kAllBlocks = 2048;
  const Sizes& s = a.packing.sizes;
  const int64_t blocks_each = std::min(ceil_div(s.channels, kThreads), ceil_div(kAllBlocks, s.states));
  gpu::launch(conv_checkpoints, {.blocks = dim3(s.states, blocks_each), .threads = kThreads, .starts_early = true},
              call, a, checkpoints);
}

void walk_any(const Call& call, const ForwardStates& a, const DraftWindows& drafts, Walk walk,
              const gpu::DecodeCheck& check) {
  const int64_t blocks = blocks_per_task(a.packing.sizes.channels);
  gpu::launch(conv_walk_any, grid_of_walk(a.packing, walk, blocks), call, check.screen, a,
              static_cast<unsigned>(blocks), walk, drafts, check.sequences);
}

void carry_gradients(const Call& call, const BackwardArguments& main_kernel, const BackwardStates& a) {
  const Sizes& s = main_kernel.sizes;
  gpu::launch(conv_head_gradients, grid_of(a.parts * s.channels), call, main_kernel, a);
  if (a.d_final)
    gpu::launch(conv_final_gradients, grid_of(s.states * s.state_length * s.channels), call, main_kernel.dx, a);
}

}  // namespace verglas::cuda_engine::convolution
