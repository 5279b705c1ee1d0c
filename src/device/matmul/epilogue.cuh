// The epilogue ops: GLU or its backward, Hadamard, quantisation. They work on a run, which is a lane's adjacent values
// of one row. Both engines' GEMM kernels and the standalone kernels all call `run_epilogue`, each with its own source
// of runs.
#pragma once

#include "device/matmul/block_scale.cuh"
#include "device/matmul/epilogue_config.cuh"

namespace verglas::matmul {

/// dprob is summed over this many columns at a time, and a second kernel adds up those sums in order.
constexpr int kDprobColumns = 128;

struct Epilogue : EpilogueOps {
  gpu::Tensor<1> prob, signs;
  /// [rows, ceil(width / kDprobColumns)], or null.
  float* dprob_parts;
  bool accumulates;
  uint32_t config;

  Epilogue(const Work& work, float* parts)
      : EpilogueOps(work.epilogue),
        prob(work.prob),
        signs(work.signs),
        dprob_parts(parts),
        accumulates(work.gemm && work.gemm->accumulates),
        config(config_code(work)) {}
};

/// True of an absent matrix too.
inline bool is_dense(const Matrix& m) { return !m || (m.dense_rows && !m.has_pointers); }

/// Whether every matrix of the epilogue allows `Dense` runs of `width` values.
inline bool has_dense_runs(const EpilogueOps& s, int width) {
  return s.width % width == 0 &&
         std::ranges::all_of(std::array{s.source, s.copy, s.activated, s.c, s.dc, s.rotated, s.quantized}, is_dense);
}

/// One lane's run of the last result.
template <int W>
struct Site {
  int64_t batch, row = 0, column;
  /// Whether the run exists, and whether its row also belongs to an expert. One that is not live is computed all the
  /// same, from zeros and with a `prob` of zero.
  bool inside = false, live = false;
  float prob = 1, norm;
  /// Bit i is set if value i changes sign before the Hadamard transform.
  uint32_t flips = 0;
  /// For the backward pass: the bits of its two runs of c, if they were fetched ahead.
  bool holds_c = false;
  uint4 c[2] = {};

  __device__ Site(const Epilogue& e, int64_t b, int64_t first) : batch(b), column(first), norm(e.quantized.norm(b)) {
    if (!e.signs) return;
#pragma unroll 1
    for (int i = 0; i < W; ++i) flips |= (e.signs.at((first + i) & (e.hadamard - 1)) < 0 ? 1U : 0U) << i;
  }

  __device__ Span span(const EpilogueOps& s) const { return {batch, row, column, s.width}; }
};

/// The two runs of c that hold the gates and values of one run of the result.
template <int W>
struct GluSpans {
  Span first, second;

  __device__ GluSpans(const GluOptions& options, Span at) : first(at), second(at) {
    first.column = options.gate_column(at.column);
    second.column = first.column + (options.layout == GluLayout::interleaved ? W : options.value_distance(at.end));
    second.end = 2 * at.end;
    if (options.is_gated() && options.layout != GluLayout::halves) first.end = second.end;
  }
};

/// From alternating gates and values to a run of each, or back.
template <bool Back, int W>
__device__ __forceinline__ void deinterleave(const GluOptions& options, Run<W>& first, Run<W>& second) {
  if (options.layout != GluLayout::interleaved || !options.is_gated()) return;
  const Run<W> old[2] = {first, second};
  unrolled<2 * W>([&](int i) {
    const int apart = i % 2 * W + i / 2, from = Back ? apart : i, to = Back ? i : apart;
    (to < W ? first : second)[to % W] = old[from / W][from % W];
  });
}

/// What the activations' formulas are made of.
struct FastMath {
  __device__ static float reciprocal(float x) { return fast_reciprocal(x); }
  __device__ static float exp(float x) { return gpu::fast_exp2(gpu::kLog2E * x); }
  __device__ static float sigmoid(float z) { return reciprocal(1 + gpu::fast_exp2(-gpu::kLog2E * z)); }
};

/// Calls `use(i, activated)` for each value.
template <class Known = RuntimeConfig, int W, class Use>
__device__ __forceinline__ void activate_run(const GluOptions& options, const Run<W>& gates, const Run<W>& values,
                                             Use use) {
  Known::with_formula(options, [&]<class Formula>(Formula) VERGLAS_INLINED {
    unrolled<W>([&](int i) VERGLAS_INLINED { use(i, Formula::template of<FastMath>(options, gates[i], values[i])); });
  });
}

template <int W, bool Dense, class Known>
__device__ __forceinline__ void glu_backward(const Epilogue& e, const Site<W>& site, const Run<W>& dy) {
  const GluSpans<W> spans(e.options, site.span(e));
  const bool gated = e.options.is_gated();
  const auto read = [&](const uint4& held, const Span& at) VERGLAS_INLINED {
    if (site.holds_c) return unpack_run<W>(e.dtype, [&](int /*i*/) { return held; });
    return site.live ? load_run<W, Dense>(e.c, at) : Run<W>{};
  };
  Run<W> gates = read(site.c[0], spans.first), values, y;
  if (gated) values = read(site.c[1], spans.second);
  float dprob = 0;
  deinterleave<false>(e.options, gates, values);
  activate_run<Known>(e.options, gates, values, [&](int i, const Activated<float>& a) {
    dprob += dy[i] * a.y;
    y[i] = site.prob * a.y;
    gates[i] = site.prob * dy[i] * a.by_gate;
    values[i] = site.prob * dy[i] * a.by_value;
  });
  deinterleave<true>(e.options, gates, values);
  store_run<W, Dense>(e.dc, spans.first, gates, site.inside);
  if (gated) store_run<W, Dense>(e.dc, spans.second, values, site.inside);
  if (e.activated) store_run<W, Dense>(e.activated, site.span(e), y, site.inside);

  dprob = gpu::lane_sum<kDprobColumns / W>(dprob);
  const auto part = site.row * blocks_of(e.width, kDprobColumns) + site.column / kDprobColumns;
  const bool writes = site.inside && e.dprob_parts != nullptr && site.column % kDprobColumns == 0;
  gpu::store_if(writes, e.dprob_parts + part, dprob);
}

/// Butterflies at strides 1, 2, 4 and so on: first within the run, then between lanes.
template <int W>
__device__ __forceinline__ void rotate(const Epilogue& e, uint32_t flips, Run<W>& x) {
  if (e.signs) unrolled<W>([&](int i) { x[i] = float_of(bits_of(x[i]) ^ (flips >> i << 31)); });
#pragma unroll
  for (int stride = 1; stride < W; stride *= 2) {
    unrolled<W>([&](int i) {
      if ((i & stride) != 0) return;
      const float a = x[i], b = x[i + stride];
      x[i] = a + b;
      x[i + stride] = a - b;
    });
  }
#pragma unroll
  for (int distance = 1; distance * W < 128; distance *= 2) {
    if (distance * W >= e.hadamard) break;
    const float sign = (threadIdx.x & distance) != 0 ? -1.0F : 1.0F;
    unrolled<W>([&](int i) { x[i] = fmaf(sign, x[i], __shfl_xor_sync(gpu::kAllLanes, x[i], distance)); });
  }
  unrolled<W>([&](int i) { x[i] *= e.hadamard_factor; });
}

template <int W, bool Dense, class Known = RuntimeConfig>
__device__ __forceinline__ void quantize(const Epilogue& e, const Site<W>& site, const Run<W>& x) {
  const float amax = block_amax(x, e.quantized.encoding.block() / W);
  constexpr bool kHalvesToFp8 = Known::kConfig.result == Format::fp8_block;
  if (site.inside) store_scaled_run<W, Dense, kHalvesToFp8>(e.quantized, site.span(e), x, amax, site.norm);
}

/// `source(k, span)` gives the first (k = 0) or second run that the site needs, already rounded to the chain's dtype,
/// or zeros if the site is not live. All lanes of a warp call this together. Unless `Full`, there is no GLU and no
/// accumulation.
template <int W, bool Dense, class Known = RuntimeConfig, bool Full = true, class Source>
__device__ __forceinline__ void run_epilogue(const Epilogue& e, const Site<W>& site, Source source) {
  const auto store = [&](const Matrix& m, const Span& at, const Run<W>& run) {
    if (m) store_run<W, Dense>(m, at, run, site.inside);
  };
  Run<W> x;
  if (Full && Known::kMayActivate && e.glu == GluPass::forward) {
    const GluSpans<W> spans(e.options, site.span(e));
    Run<W> values;
    x = source(0, spans.first);
    if (e.options.is_gated()) values = source(1, spans.second);
    store(e.copy, spans.first, x);
    if (e.options.is_gated()) store(e.copy, spans.second, values);
    deinterleave<false>(e.options, x, values);
    activate_run<Known>(e.options, x, values, [&](int i, const Activated<float>& a) { x[i] = site.prob * a.y; });
    store(e.activated, site.span(e), x);
    if (e.hadamard != 0 || e.quantized) round_run(e.dtype, x);
  } else {
    x = source(0, site.span(e));
    if (Full && !Known::kIsKnown && e.accumulates && site.inside) {
      const Run<W> old = load_run<W, Dense>(e.copy, site.span(e));
      unrolled<W>([&](int i) { x[i] += old[i]; });
    }
    store(e.copy, site.span(e), x);
    if (Full && Known::kMayDifferentiate && e.glu == GluPass::backward)
      return glu_backward<W, Dense, Known>(e, site, x);
  }
  if (Known::kMayRotate && e.hadamard != 0) {
    rotate(e, site.flips, x);
    store(e.rotated, site.span(e), x);
    if (e.quantized) round_run(e.dtype, x);
  }
  if (Known::kMayQuantize && e.quantized) quantize<W, Dense, Known>(e, site, x);
}

}  // namespace verglas::matmul
