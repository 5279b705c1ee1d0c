// The main kernels for contiguous channels. A thread owns one vector of channels and loops over a chunk of tokens. It
// keeps `Width` taps and a sliding window of as many inputs in registers, and loads ahead through a cp.async pipeline
// of its own. So there are no barriers. Sequence boundaries enter only through each token's `Reach` (see operands.cuh).
//
// Taps and windows are indexed by lag, which counts tokens back from the current one. z is the sum before the
// activation.
#include "device/prefetch.cuh"
#include "engines/cuda/conv/taps.cuh"

namespace verglas::cuda_engine::convolution {
namespace {

using gpu::unrolled;

constexpr int kForwardBlocksPerSm = 4;

template <class T, int Width>
struct Config {
  static constexpr bool kIsNarrow = Width == kTunedWidth;
  using ChannelVector = ChannelsOf<T, Width>;
  using Queue = gpu::Prefetcher<ChannelVector, 128 / sizeof(ChannelVector)>;
  // With eight taps the kernel is instruction-bound. So the window holds floats, which converts each input only once,
  // and the loop is unrolled `Width` times, so that shifting the window needs no register moves.
  using History = Window<std::conditional_t<kIsNarrow, T, float>, Width>;
  static constexpr int kUnroll = kIsNarrow ? 1 : Width;
  static constexpr int kBackwardBlocksPerSm = kIsNarrow ? 3 : 2;
};

// How the tokens of a row are divided into chunks.
struct Chunks {
  int64_t vectors, per_row, total;
  int tokens;

  Chunks(const Sizes& s, int vector_size, int64_t length)
      : vectors(s.channels / vector_size),
        per_row(ceil_div(s.tokens, length)),
        total(s.batch * per_row),
        tokens(static_cast<int>(length)) {}
};

// A thread's channels and its chunk of one row. Neighbouring threads have neighbouring channels.
template <class T, int Width>
struct Work {
  using ChannelVector = ChannelsOf<T, Width>;
  int64_t chunk, batch, channel;
  int begin, end;

  __device__ Work(const Chunks& chunks, const Sizes& s)
      : chunk(thread_number() / chunks.vectors),
        batch(chunk / chunks.per_row),
        channel((thread_number() - chunk * chunks.vectors) * ChannelVector::kSize),
        begin(static_cast<int>(chunk - batch * chunks.per_row) * chunks.tokens),
        end(min(begin + chunks.tokens, static_cast<int>(s.tokens))) {}

  __device__ T* at(const Tensor<3>& x, int t) const {
    return x.as<T>() + (batch * x.strides[0] + channel) + t * x.strides[1];
  }

  // The window of inputs before the chunk. Before the row's start it repeats token 0, at lags that no token reaches.
  __device__ auto history(const Tensor<3>& x) const {
    typename Config<T, Width>::History window;
#pragma unroll
    for (int age = Width - 1; age > 0; --age) window.push(ChannelVector::load(at(x, max(begin - age, 0))));
    return window;
  }
};

// Returns `pointer`, and moves it on by one token.
template <class T>
__device__ T* next(T*& pointer, const Tensor<3>& x) {
  T* current = pointer;
  pointer += x.strides[1];
  return current;
}

template <class T, int Width>
__global__ void __launch_bounds__(kThreads, kForwardBlocksPerSm) conv_forward(ForwardArguments a, Chunks chunks) {
  using ChannelVector = ChannelsOf<T, Width>;
  const Work<T, Width> work(chunks, a.sizes);
  gpu::await_previous_kernel();
  if (work.chunk >= chunks.total) return;
  // Each reach is loaded a token early, since it may come from a table in global memory.
  int next_reach = a.reach.at(work.batch, work.begin);
  T *x = work.at(a.x, work.begin), *y = work.at(a.y, work.begin);
  typename Config<T, Width>::Queue queue(kThreads, 1);
  const auto request = [&](int t) {
    if (t < work.end) queue.request(0, next(x, a.x));
    queue.commit();
  };
  for (int i = 0; i < queue.kAhead; ++i) request(work.begin + i);
  auto window = work.history(a.x);
  const Taps<ChannelVector::kSize, Width> taps(a.filter, work.channel);

#pragma unroll Config < T, Width> ::kUnroll
  for (int t = work.begin; t < work.end; ++t) {
    const int reach = next_reach;
    next_reach = a.reach.at(work.batch, t + 1);
    request(t + queue.kAhead);
    queue.advance();
    window.push(queue.read(0));
    (reach == Reach::kNone ? ChannelVector{} : window.template output<ChannelVector>(a.filter, taps, reach))
        .store(next(y, a.y));
  }
}

// A thread's accumulators in the backward pass. Token t adds to dx at t and at the earlier tokens that it reaches, so
// `dx` is a sliding window by lag.
template <class T, int Width>
struct Gradients {
  using ChannelVector = ChannelsOf<T, Width>;
  static constexpr int kSize = ChannelVector::kSize, kHistory = Width - 1;
  float dx[Width][kSize] = {}, dweight[Width][kSize] = {}, dbias[kSize] = {};

  // Adds one token's terms. The Width - 1 tokens after a chunk are needed for its dx, but are not `owned`: the next
  // chunk's thread adds their terms of dweight and dbias.
  __device__ void add(const Filter& filter, const Taps<kSize, Width>& taps, const Config<T, Width>::History& window,
                      const ChannelVector& dy, int reach, bool owned) {
    float dz[kSize];
    unrolled<kSize>([&](int i) { dz[i] = dy[i]; });
    if (filter.silu) unrolled<kSize>([&](int i) { dz[i] *= gpu::silu_slope(window.sum(taps, i, reach)); });
    const auto for_each_term = [&](const auto& visit) {
      unrolled<Width * kSize>([&](int n) {
        if (const int lag = n / kSize; lag == 0 || lag <= reach) visit(lag, n % kSize);
      });
    };
    for_each_term([&](int lag, int i) { dx[lag][i] = fmaf(taps.weight[lag][i], dz[i], dx[lag][i]); });
    if (!owned) return;
    for_each_term([&](int lag, int i) { dweight[lag][i] = fmaf(window.x[lag][i], dz[i], dweight[lag][i]); });
    unrolled<kSize>([&](int i) { dbias[i] += dz[i]; });
  }

  // Takes out the oldest dx, which is complete.
  __device__ ChannelVector pop() {
    const auto oldest = ChannelVector::of([&](int i) { return dx[kHistory][i]; });
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
#pragma unroll
      for (int lag = kHistory; lag > 0; --lag) dx[lag][i] = dx[lag - 1][i];
      dx[0][i] = 0;
    }
    return oldest;
  }

  __device__ static void store(const float (&values)[kSize], float* target) {
#pragma unroll
    for (int first = 0; first < kSize; first += Vector<float>::kSize) {
      Vector<float>::of([&](int i) { return values[first + i]; }).store(target + first);
    }
  }
};

template <class T, int Width>
__global__ void __launch_bounds__(kThreads, Config<T, Width>::kBackwardBlocksPerSm)
    conv_backward(BackwardArguments a, Chunks chunks) {
  using ChannelVector = ChannelsOf<T, Width>;
  const Work<T, Width> work(chunks, a.sizes);
  gpu::await_previous_kernel();
  if (work.chunk >= chunks.total) return;
  constexpr int kHistory = Width - 1;
  const int last = min(work.end + kHistory, static_cast<int>(a.sizes.tokens));
  T *x = work.at(a.x, work.begin), *dy = work.at(a.dy, work.begin), *dx = work.at(a.dx, work.begin);
  // A stage has x, and then dy.
  typename Config<T, Width>::Queue queue(kThreads, 2);
  const auto request = [&](int t) {
    if (t < last) {
      queue.request(0, next(x, a.x));
      queue.request(1, next(dy, a.dy));
    }
    queue.commit();
  };
  for (int i = 0; i < queue.kAhead; ++i) request(work.begin + i);
  auto window = work.history(a.x);
  const Taps<ChannelVector::kSize, Width> taps(a.filter, work.channel);

  Gradients<T, Width> acc;
#pragma unroll Config < T, Width> ::kUnroll
  for (int t = work.begin; t < work.end + kHistory; ++t) {
    const int reach = a.reach.at(work.batch, t);
    request(t + queue.kAhead);
    queue.advance();
    window.push(queue.read(0));
    if (reach != Reach::kNone) acc.add(a.filter, taps, window, queue.read(1), reach, t < work.end);
    const ChannelVector complete = acc.pop();
    if (t - kHistory >= work.begin) complete.store(next(dx, a.dx));
  }
  // Each chunk stores partial sums of dweight and dbias, and a later kernel adds them up.
  const int width = a.filter.width;
#pragma unroll
  for (int lag = 0; lag < Width; ++lag) {
    if (lag < width) acc.store(acc.dweight[lag], a.part_row(work.chunk, width - 1 - lag) + work.channel);
  }
  acc.store(acc.dbias, a.part_row(work.chunk, width) + work.channel);
}

// The shortest chunk with which all threads fit in one wave. It has a minimum, because each chunk reloads the inputs
// before it.
int64_t one_wave_chunk(const Sizes& s, int vector_size, int blocks) {
  constexpr int64_t kLeast = 24;
  const int64_t threads_per_chunk = std::max<int64_t>(s.batch * s.channels / vector_size, 1);
  return std::max(ceil_div(s.tokens, std::max<int64_t>(int64_t{blocks} * kThreads / threads_per_chunk, 1)), kLeast);
}

template <class Arguments>
MainKernel<Arguments> main_kernel_of(void (*kernel)(Arguments, Chunks), const Chunks& chunks, int shared_bytes) {
  gpu::Grid grid = grid_of(chunks.total * chunks.vectors);
  grid.shared_bytes = shared_bytes, grid.starts_early = true;
  return {.detail = concat("across channels, chunks of ", chunks.tokens),
          .launch = [=](const Call& call, const Arguments& a) { gpu::launch(kernel, grid, call, a, chunks); },
          .parts = chunks.total};
}

}  // namespace

MainKernel<ForwardArguments> forward_across_channels(const Sizes& s, DType dtype, const DeviceInfo& device) {
  return with_type_and_taps(dtype, s.width, [&]<class T, int Width>(T, std::integral_constant<int, Width>) {
    using C = Config<T, Width>;
    // Short chunks traverse memory in order, as a copy does, and find the inputs before them in the L2 cache. With
    // eight taps, a thread needs a longer chunk to amortise loading its weights.
    constexpr int64_t kShortChunk = 8, kLongChunk = 128;
    const int64_t one_wave = one_wave_chunk(s, C::ChannelVector::kSize, device.processors * kForwardBlocksPerSm);
    const Chunks chunks(s, C::ChannelVector::kSize, C::kIsNarrow ? kShortChunk : std::min(one_wave, kLongChunk));
    return main_kernel_of(conv_forward<T, Width>, chunks, C::Queue::shared_bytes(kThreads, 1));
  });
}

MainKernel<BackwardArguments> backward_across_channels(const Sizes& s, DType dtype, const DeviceInfo& device) {
  return with_type_and_taps(dtype, s.width, [&]<class T, int Width>(T, std::integral_constant<int, Width>) {
    using C = Config<T, Width>;
    // Long chunks keep the partial sums few.
    const int64_t one_wave = one_wave_chunk(s, C::ChannelVector::kSize, device.processors * C::kBackwardBlocksPerSm);
    return main_kernel_of(conv_backward<T, Width>, Chunks(s, C::ChannelVector::kSize, one_wave),
                          C::Queue::shared_bytes(kThreads, 2));
  });
}

}  // namespace verglas::cuda_engine::convolution
