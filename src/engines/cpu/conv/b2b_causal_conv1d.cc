// The back-to-back convolution, vectorised along time. A task is one output channel, through every row of the batch.
#include <utility>

#include "engines/cpu/simd/kernels.h"
#include "engines/cpu/simd/parallel.h"
#include "engines/cpu/simd/rows.h"
#include "engines/cpu/simd/vector.h"
#include "host/elements.h"
#include "ops/conv/sizes.h"

namespace verglas::cpu::VERGLAS_ISA {
namespace {

constexpr int kVectors = 4, kStep = kVectors * kLanes;
constexpr int64_t kMargin = B2bCausalConv1d::kMaxMixerWidth;

// One channel's weights, and the sums of their gradients.
struct Filter {
  int64_t width;
  std::array<float, kMargin> taps{}, sums{};

  Filter(const TensorView& weights, int64_t channel) : width(weights.shape[1]) {
    load_row(taps.data(), weights, channel * weights.strides[0], weights.strides[1], width);
  }
  void store_sums(const TensorView& x, int64_t channel) const {
    store_row(sums.data(), x, channel * x.strides[0], x.strides[1], width);
  }
};

// Signals of T floats in one thread's scratch. Each has zeros on both sides, as far as a filter reaches.
class Signals {
 public:
  static int64_t bytes(int64_t tokens, int count) {
    return (kMargin + count * pitch(tokens)) * size_of(DType::float32);
  }

  Signals(std::byte* memory, int64_t tokens) : next_(reinterpret_cast<float*>(memory) + kMargin), tokens_(tokens) {
    std::fill(next_ - kMargin, next_, 0.0F);
  }

  float* take() {
    std::fill(next_ + tokens_, next_ + pitch(tokens_), 0.0F);
    return std::exchange(next_, next_ + pitch(tokens_));
  }

  void load_line(float* signal, const TensorView& x, int64_t batch, int64_t channel) const {
    load_row(signal, x, host::offset_of(x, batch, channel), x.strides[2], tokens_);
  }
  void store_line(const float* signal, const TensorView& x, int64_t batch, int64_t channel) const {
    store_row(signal, x, host::offset_of(x, batch, channel), x.strides[2], tokens_);
  }

  void multiply(float* product, const float* a, const float* b) const {
    for (int64_t t = 0; t < tokens_; ++t) product[t] = a[t] * b[t];
  }

  // The convolution for `direction` -1, and its transpose for +1.
  void apply(float* y, const Filter& filter, const float* x, int direction) const {
    for (int64_t t = 0; t < tokens_; t += kStep) {
      Vec sums[kVectors] = {};
      for (int64_t j = 0; j < filter.width; ++j) {
        const float* source = x + t + direction * (filter.width - 1 - j);
        for (int i = 0; i < kVectors; ++i) sums[i] += filter.taps[j] * load(source + i * kLanes);
      }
      std::memcpy(y + t, sums, sizeof sums);
    }
    std::fill_n(y + tokens_, kStep, 0.0F);
  }

  void add_gradient(Filter& filter, const float* x, const float* dy) const {
    for (int64_t j = 0; j < filter.width; ++j) {
      const float* source = x - (filter.width - 1 - j);
      Vec sums[kVectors] = {};
      for (int64_t t = 0; t < tokens_; t += kStep) {
        for (int i = 0; i < kVectors; ++i) sums[i] += load(dy + t + i * kLanes) * load(source + t + i * kLanes);
      }
      filter.sums[j] += sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
  }

 private:
  static int64_t pitch(int64_t tokens) { return padded(tokens) + kStep + kMargin; }

  float* next_;
  int64_t tokens_;
};

// The forward pass of one channel up to y = p[0] mixed. The skip term is part of the mixer's last tap.
struct Intermediates {
  static constexpr int kSignals = 8;
  std::array<Filter, 3> proj;
  Filter mixer;
  std::array<float*, 3> x, p;
  float *u, *mixed;

  template <class Inputs>
  Intermediates(const Inputs& in, int64_t c, Signals& signals)
      : proj{{{in.weights_proj, 3 * c}, {in.weights_proj, 3 * c + 1}, {in.weights_proj, 3 * c + 2}}},
        mixer(in.weights_mixer, c),
        x{signals.take(), signals.take(), signals.take()},
        p{signals.take(), signals.take(), signals.take()},
        u(signals.take()),
        mixed(signals.take()) {
    mixer.taps[mixer.width - 1] += static_cast<float>(host::at(in.skip_bias, c));
  }

  void run(const Signals& signals, const TensorView& input, int64_t b, int64_t c) const {
    for (int i = 0; i < 3; ++i) {
      signals.load_line(x[i], input, b, 3 * c + i);
      signals.apply(p[i], proj[i], x[i], -1);
    }
    signals.multiply(u, p[1], p[2]);
    signals.apply(mixed, mixer, u, -1);
  }
};

void run_channel(const B2bCausalConv1d::Inputs<TensorView>& in, const B2bCausalConv1d::Outputs<TensorView>& out,
                 int64_t c, Signals signals) {
  const Intermediates intermediates(in, c, signals);
  for (int64_t b = 0; b < in.x.shape[0]; ++b) {
    intermediates.run(signals, in.x, b, c);
    signals.multiply(intermediates.mixed, intermediates.mixed, intermediates.p[0]);
    signals.store_line(intermediates.mixed, out.y, b, c);
  }
}

void run_channel(const B2bCausalConv1dBackward::Inputs<TensorView>& in,
                 const B2bCausalConv1dBackward::Outputs<TensorView>& out, int64_t c, Signals signals) {
  Intermediates intermediates(in, c, signals);
  auto& [proj, mixer, x, p, u, mixed] = intermediates;
  float *dy = signals.take(), *du = signals.take(), *gradient = signals.take(), *dx = signals.take();
  for (int64_t b = 0; b < in.x.shape[0]; ++b) {
    intermediates.run(signals, in.x, b, c);
    signals.load_line(dy, in.d_y, b, c);
    signals.multiply(gradient, dy, p[0]);
    if (out.d_weights_mixer) signals.add_gradient(mixer, u, gradient);
    signals.apply(du, mixer, gradient, 1);
    for (int i = 0; i < 3; ++i) {
      signals.multiply(gradient, i == 0 ? dy : du, i == 0 ? mixed : p[3 - i]);
      if (out.d_weights_proj) signals.add_gradient(proj[i], x[i], gradient);
      signals.apply(dx, proj[i], gradient, 1);
      signals.store_line(dx, out.d_x, b, 3 * c + i);
    }
  }
  if (!out.d_weights_proj) return;
  for (int i = 0; i < 3; ++i) proj[i].store_sums(out.d_weights_proj, 3 * c + i);
  mixer.store_sums(out.d_weights_mixer, c);
  host::put(out.d_skip_bias, mixer.sums[mixer.width - 1], c);
}

template <class O, int SignalCount>
Decision configure(const Problem& problem) {
  const conv::B2bSizes s = conv::b2b_sizes_of(problem.inputs<O>());
  const int threads = problem.device.processors;
  const int64_t bytes = Signals::bytes(s.tokens, SignalCount);
  const auto run = [=](const Call& call) {
    const auto in = call.inputs<O>();
    const auto out = call.outputs<O>();
    parallel_for(s.channels, threads, [&](int64_t c, int thread) {
      [[maybe_unused]] const FlushDenormals flush;
      run_channel(in, out, c, Signals(call.workspace() + thread * bytes, s.tokens));
    });
  };
  return Launch{
      .run = run, .workspace_bytes = std::min<int64_t>(threads, s.channels) * bytes, .detail = std::string(kIsaName)};
}

}  // namespace

void add_b2b_causal_conv1d(std::vector<Kernel>& kernels) {
  using Backward = B2bCausalConv1dBackward;
  kernels.push_back(
      {"b2b_causal_conv1d", {B2bCausalConv1d::kName}, configure<B2bCausalConv1d, Intermediates::kSignals>});
  kernels.push_back(
      {"b2b_causal_conv1d_backward", {Backward::kName}, configure<Backward, Intermediates::kSignals + 4>});
}

}  // namespace verglas::cpu::VERGLAS_ISA
