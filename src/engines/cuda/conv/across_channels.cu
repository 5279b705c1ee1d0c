// The sweeps for contiguous channels. A thread owns one pack of channels and walks a chunk of tokens, with the taps and
// the last inputs in registers.
#include "device/prefetch.cuh"
#include "engines/cuda/conv/taps.cuh"

namespace verglas::cuda_engine::convolution {
namespace {

constexpr int kHistory = kTunedWidth - 1;
constexpr int kForwardBlocksPerSm = 4, kBackwardBlocksPerSm = 3;
// Short chunks sweep memory in order, as a copy does, and find their history in the L2 cache.
constexpr int kForwardChunk = 8;

template <class T>
using Queue = gpu::Prefetcher<T, 8>;

// How the tokens of a row are cut.
struct Chunks {
  int64_t packs, per_row, total;
  int tokens;

  Chunks(const Sizes& s, DType dtype, int64_t length)
      : packs(s.channels * size_of(dtype) / gpu::kPackBytes),
        per_row(ceil_div(s.tokens, length)),
        total(s.batch * per_row),
        tokens(static_cast<int>(length)) {}
};

template <class T>
struct Work {
  int64_t chunk, batch, channel;
  int begin, end;

  __device__ Work(const Chunks& chunks, const Sizes& s)
      : chunk(thread_number() / chunks.packs),
        batch(chunk / chunks.per_row),
        channel((thread_number() - chunk * chunks.packs) * Pack<T>::kSize),
        begin(static_cast<int>(chunk - batch * chunks.per_row) * chunks.tokens),
        end(min(begin + chunks.tokens, static_cast<int>(s.tokens))) {}

  __device__ T* at(const Tensor<3>& x, int t) const {
    return x.as<T>() + (batch * x.strides[0] + channel) + t * x.strides[1];
  }

  __device__ Window<T> history(const Tensor<3>& x) const {
    Window<T> window;
#pragma unroll
    for (int age = kHistory; age > 0; --age) window.push(Pack<T>::load(at(x, max(begin - age, 0))));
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

template <class T>
__global__ void __launch_bounds__(kThreads, kForwardBlocksPerSm) conv_forward(ForwardSweep a, Chunks chunks) {
  const Work<T> work(chunks, a.sizes);
  if (work.chunk >= chunks.total) return;
  T *x = work.at(a.x, work.begin), *y = work.at(a.y, work.begin);
  Queue<T> queue(kThreads, 1);
  const auto request = [&](int t) {
    if (t < work.end) queue.request(0, next(x, a.x));
    queue.commit();
  };
  for (int i = 0; i < queue.kAhead; ++i) request(work.begin + i);
  Window<T> window = work.history(a.x);
  const Taps<Pack<T>::kSize> taps(a.filter, work.channel);

#pragma unroll 1
  for (int t = work.begin; t < work.end; ++t) {
    const int reach = a.reach.at(work.batch, t);
    request(t + queue.kAhead);
    queue.advance();
    window.push(queue.read(0));
    (reach == Reach::kNone ? Pack<T>{} : window.output(a.filter, taps, reach)).store(next(y, a.y));
  }
}

// A thread's sums. Token t adds to dx at t and the three tokens before it.
template <class T>
struct Gradients {
  static constexpr int kSize = Pack<T>::kSize;
  float dx[kTunedWidth][kSize] = {}, dweight[kTunedWidth][kSize] = {}, dbias[kSize] = {};

  // The tokens after a chunk complete its dx, but another thread counts them for the weights.
  __device__ void add(const Filter& filter, const Taps<kSize>& taps, const Window<T>& window, const Pack<T>& dy,
                      int reach, bool owned) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float dz = dy[i] * filter.slope(window.sum(taps, i, reach));
      if (owned) dbias[i] += dz;
#pragma unroll
      for (int lag = 0; lag < kTunedWidth; ++lag) {
        if (lag == 0 || lag <= reach) dx[lag][i] = fmaf(taps.weight[lag][i], dz, dx[lag][i]);
        if (owned && (lag == 0 || lag <= reach)) dweight[lag][i] = fmaf(window.x[lag][i], dz, dweight[lag][i]);
      }
    }
  }

  // Takes out the oldest dx, which is complete.
  __device__ Pack<T> pop() {
    const auto oldest = Pack<T>::of([&](int i) { return dx[kHistory][i]; });
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
#pragma unroll
      for (int lag = kHistory; lag > 0; --lag) dx[lag][i] = dx[lag - 1][i];
      dx[0][i] = 0;
    }
    return oldest;
  }

  __device__ static void store(const float (&sums)[kSize], float* target) {
#pragma unroll
    for (int first = 0; first < kSize; first += Pack<float>::kSize) {
      Pack<float>::of([&](int i) { return sums[first + i]; }).store(target + first);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, kBackwardBlocksPerSm) conv_backward(BackwardSweep a, Chunks chunks) {
  const Work<T> work(chunks, a.sizes);
  if (work.chunk >= chunks.total) return;
  const int last = min(work.end + kHistory, static_cast<int>(a.sizes.tokens));
  T *x = work.at(a.x, work.begin), *dy = work.at(a.dy, work.begin), *dx = work.at(a.dx, work.begin);
  Queue<T> queue(kThreads, 2);
  const auto request = [&](int t) {
    if (t < last) {
      queue.request(0, next(x, a.x));
      queue.request(1, next(dy, a.dy));
    }
    queue.commit();
  };
  for (int i = 0; i < queue.kAhead; ++i) request(work.begin + i);
  Window<T> window = work.history(a.x);
  const Taps<Pack<T>::kSize> taps(a.filter, work.channel);

  Gradients<T> sums;
#pragma unroll 1
  for (int t = work.begin; t < work.end + kHistory; ++t) {
    const int reach = a.reach.at(work.batch, t);
    request(t + queue.kAhead);
    queue.advance();
    window.push(queue.read(0));
    if (reach != Reach::kNone) sums.add(a.filter, taps, window, queue.read(1), reach, t < work.end);
    const Pack<T> complete = sums.pop();
    if (t - kHistory >= work.begin) complete.store(next(dx, a.dx));
  }
  const int width = a.filter.width;
#pragma unroll
  for (int lag = 0; lag < kTunedWidth; ++lag) {
    if (lag < width) sums.store(sums.dweight[lag], a.part_row(work.chunk, width - 1 - lag) + work.channel);
  }
  sums.store(sums.dbias, a.part_row(work.chunk, width) + work.channel);
}

// Long chunks keep the partial sums few: the shortest with which the GPU runs all threads at once.
int64_t backward_chunk(const Sizes& s, DType dtype, const DeviceInfo& device) {
  constexpr int64_t kLeast = 24;
  const int64_t lines = std::max<int64_t>(s.batch * Chunks(s, dtype, 1).packs, 1);
  const int64_t per_line = std::max<int64_t>(device.processors * kBackwardBlocksPerSm * kThreads / lines, 1);
  return std::max(ceil_div(s.tokens, per_line), kLeast);
}

template <class Arguments>
Sweep<Arguments> sweep_of(void (*kernel)(Arguments, Chunks), const Chunks& chunks, int streams) {
  gpu::Grid grid = grid_of(chunks.total * chunks.packs);
  grid.shared_bytes = Queue<float>::shared_bytes(kThreads, streams);
  return {.detail = concat("across channels, chunks of ", chunks.tokens),
          .launch = [=](const Call& call, const Arguments& a) { gpu::launch(kernel, grid, call, a, chunks); },
          .parts = chunks.total};
}

}  // namespace

Sweep<ForwardSweep> forward_across_channels(const Sizes& s, DType dtype) {
  const auto kernel = gpu::with_float_type(dtype, []<class T>(T) { return conv_forward<T>; });
  return sweep_of(kernel, Chunks(s, dtype, kForwardChunk), 1);
}

Sweep<BackwardSweep> backward_across_channels(const Sizes& s, DType dtype, const DeviceInfo& device) {
  const auto kernel = gpu::with_float_type(dtype, []<class T>(T) { return conv_backward<T>; });
  return sweep_of(kernel, Chunks(s, dtype, backward_chunk(s, dtype, device)), 2);
}

}  // namespace verglas::cuda_engine::convolution
