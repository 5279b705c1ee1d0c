// RMS norm for rows of whole vectors that are too long for registers. A block takes one row at a time and reads it
// twice, the second time from the cache.
#include "device/cp_async.cuh"
#include "device/sum_parts.h"
#include "device/unroll.cuh"
#include "engines/cuda/norm/row_grid.cuh"

namespace verglas::cuda_engine::norms {
namespace {

using gpu::ceil_div, gpu::Vector, gpu::unrolled;

constexpr int kMostForwardThreads = 512, kBackwardThreadsPerSm = 1024;
// The vectors of each input that a thread loads before it uses the first.
constexpr int kForwardLoads = 2;

struct Params {
  Formula formula;
  Gate order;
  RowGrid grid;
  int vectors;
  bool has_dense_weight;
  /// `addend` is the residual, or in backward the sum's gradient.
  Rows x, gate, addend, dy;
  /// y and the sum, or dx and dgate.
  Rows outputs[2];
  /// Backward with a weight: [blocks, width].
  float* parts;
  /// Whether a block adds up its part in shared memory first.
  bool sums_in_shared;
};

// One row of a tensor that may be absent.
template <class T>
class Line {
 public:
  __device__ Line(const Rows& rows, const Place& row) : data_(rows.at<uint4>(row)) {}

  __device__ Vector<T> load(int vector) const { return Vector<T>::load(data_ + vector); }
  __device__ void prefetch(int vector) const { gpu::prefetch_to_l2(data_ + vector); }
  __device__ void store(int vector, const Vector<T>& values) const { values.store(data_ + vector); }

 private:
  uint4* data_;
};

template <int Size>
__device__ void load_weights(float (&w)[Size], const Params& a, int64_t vector) {
  const Formula& formula = a.formula;
  if (!a.has_dense_weight) return unrolled<Size>([&](int i) { w[i] = formula.weight_at(vector * Size + i); });
  gpu::with_float_type(formula.weight.dtype, [&]<class W>(W) {
    struct alignas(std::min<size_t>(Size * sizeof(W), gpu::kVectorBytes)) Weights {
      W values[Size];
    };
    const Weights loaded = formula.weight.as<Weights>()[vector];
    unrolled<Size>([&](int i) { w[i] = static_cast<float>(loaded.values[i]) + formula.weight_offset; });
  });
}

// The first of the weight's vectors for this block, whose rows are all in one group.
__device__ int64_t first_weight(const Params& a) {
  return int64_t{blockIdx.x % static_cast<unsigned>(a.formula.groups)} * a.vectors;
}

// Calls `use(vector, first, second)` with each of this thread's vectors of two lines, of which the second may be
// absent.
template <class T, class Use>
__device__ void for_each_vector(int vectors, const Line<T>& first, const Line<T>& second, bool has_second,
                                const Use& use) {
#pragma unroll 1
  for (int begin = threadIdx.x; begin < vectors; begin += kForwardLoads * blockDim.x) {
    Vector<T> loaded[kForwardLoads][2] = {};
    unrolled<kForwardLoads>([&](int n) {
      const int vector = begin + n * blockDim.x;
      if (vector < vectors) loaded[n][0] = first.load(vector);
      if (vector < vectors && has_second) loaded[n][1] = second.load(vector);
    });
    unrolled<kForwardLoads>([&](int n) {
      if (const int vector = begin + n * blockDim.x; vector < vectors) use(vector, loaded[n][0], loaded[n][1]);
    });
  }
}

// Block m takes row m.
template <class T>
__global__ void __launch_bounds__(kMostForwardThreads, 2) rms_forward_wide(const __grid_constant__ Params a) {
  constexpr int kSize = Vector<T>::kSize;
  const bool gated = a.gate.data != nullptr, adds = a.addend.data != nullptr;
  const auto line = [place = a.grid.place_of(blockIdx.x)](const Rows& rows) { return Line<T>(rows, place); };
  float squares[1] = {};
  for_each_vector(a.vectors, line(a.x), line(a.addend), adds, [&](int vector, Vector<T> x, const Vector<T>& residual) {
    if (adds) {
      x = Vector<T>::of([&](int i) { return x[i] + residual[i]; });
      line(a.outputs[1]).store(vector, x);
    }
    float u[kSize];
    unrolled<kSize>([&](int i) { u[i] = x[i]; });
    if (a.order == Gate::before)
      unrolled<kSize>([&, z = line(a.gate).load(vector)](int i) { u[i] *= a.formula.open(z[i]).value; });
    unrolled<kSize>([&](int i) { squares[0] = fmaf(u[i], u[i], squares[0]); });
  });
  Group(blockDim.x).sum(squares);
  const float r = a.formula.scale(squares[0]);
  const Line<T> normalised = line(adds ? a.outputs[1] : a.x);
  for_each_vector(a.vectors, normalised, line(a.gate), gated, [&](int vector, const Vector<T>& x, const Vector<T>& z) {
    float y[kSize];
    load_weights(y, a, first_weight(a) + vector);
    unrolled<kSize>([&](int i) { y[i] *= x[i] * r; });
    if (gated) unrolled<kSize>([&](int i) { y[i] *= a.formula.open(z[i]).value; });
    line(a.outputs[0]).store(vector, Vector<T>::of([&](int i) { return y[i]; }));
  });
}

// A block's part of the weight's gradient. Each thread reads and writes only the columns of its own vectors, in quads.
template <int Size>
class WeightSums {
 public:
  __device__ explicit WeightSums(const Params& a) : a_(a) {
    for_each_own_quad([&](int vector, int quad) {
      Vector<float>{}.store(a.sums_in_shared ? shared(vector, quad) : global(vector, quad));
    });
  }

  /// Adds `term(i)` to column i of the vector.
  template <class Term>
  __device__ void add(int vector, const Term& term) const {
    const auto add_at = [&](const auto& address) {
      unrolled<kQuads>([&](int quad) {
        const auto before = Vector<float>::load(address(quad));
        Vector<float>::of([&](int i) { return before[i] + term(4 * quad + i); }).store(address(quad));
      });
    };
    if (a_.sums_in_shared) return add_at([&](int quad) { return shared(vector, quad); });
    if (a_.formula.weight) add_at([&](int quad) { return global(vector, quad); });
  }

  /// Leaves the sums in global memory.
  __device__ void finish() const {
    if (a_.sums_in_shared)
      for_each_own_quad([&](int vector, int quad) { *global(vector, quad) = *shared(vector, quad); });
  }

 private:
  static constexpr int kQuads = Size / 4;

  template <class Visit>
  __device__ void for_each_own_quad(const Visit& visit) const {
    if (!a_.formula.weight) return;
#pragma unroll 1
    for (int vector = threadIdx.x; vector < a_.vectors; vector += blockDim.x)
      unrolled<kQuads>([&](int quad) { visit(vector, quad); });
  }

  __device__ uint4* shared(int vector, int quad) const {
    extern __shared__ uint4 shared_sums[];
    return shared_sums + quad * a_.vectors + vector;
  }
  __device__ uint4* global(int vector, int quad) const {
    return reinterpret_cast<uint4*>(a_.parts) + (int64_t{blockIdx.x} * a_.vectors + vector) * kQuads + quad;
  }

  const Params& a_;
};

// A grid-stride loop over rows, which keeps the parts few.
template <class T, Gate Order>
__global__ void __launch_bounds__(kBackwardThreadsPerSm) rms_backward_wide(const __grid_constant__ Params a) {
  constexpr int kSize = Vector<T>::kSize;
  constexpr bool kGated = Order != Gate::none;
  const bool adds = a.addend.data != nullptr;
  const WeightSums<kSize> dweight(a);
  Group row_threads(blockDim.x);
  for (unsigned row = blockIdx.x; row < a.grid.count(); row += gridDim.x) {
    const auto line = [place = a.grid.place_of(row)](const Rows& rows) { return Line<T>(rows, place); };
    const auto load_terms = [&](int vector, Terms(&terms)[kSize]) {
      const Vector<T> x = line(a.x).load(vector), dy = line(a.dy).load(vector),
                      z = kGated ? line(a.gate).load(vector) : Vector<T>{};
      float w[kSize];
      load_weights(w, a, first_weight(a) + vector);
      unrolled<kSize>([&](int i) { terms[i] = a.formula.terms(Order, x[i], dy[i], w[i], z[i]); });
    };
    // The loops below have one vector of each input in flight, which alone would leave memory idle.
#pragma unroll 1
    for (int vector = threadIdx.x + blockDim.x; vector < a.vectors; vector += blockDim.x) {
      line(a.x).prefetch(vector);
      line(a.dy).prefetch(vector);
      if (kGated) line(a.gate).prefetch(vector);
    }
    Terms terms[kSize];
    float sums[2] = {};
#pragma unroll 1
    for (int vector = threadIdx.x; vector < a.vectors; vector += blockDim.x) {
      if (adds) line(a.addend).prefetch(vector);
      load_terms(vector, terms);
      unrolled<kSize>([&](int i) {
        sums[0] = fmaf(terms[i].u, terms[i].u, sums[0]);
        sums[1] = fmaf(terms[i].u, terms[i].dunit, sums[1]);
      });
    }
    row_threads.sum(sums);
    const float r = a.formula.scale(sums[0]);
#pragma unroll 1
    for (int vector = threadIdx.x; vector < a.vectors; vector += blockDim.x) {
      load_terms(vector, terms);
      const auto found = [&](int i) { return a.formula.gradients(Order, terms[i], r, sums[1]); };
      float dx[kSize];
      unrolled<kSize>([&](int i) { dx[i] = found(i).dx; });
      if (adds) unrolled<kSize>([&, dsum = line(a.addend).load(vector)](int i) { dx[i] += dsum[i]; });
      line(a.outputs[0]).store(vector, Vector<T>::of([&](int i) { return dx[i]; }));
      if (kGated) line(a.outputs[1]).store(vector, Vector<T>::of([&](int i) { return found(i).dgate; }));
      dweight.add(vector, [&](int i) { return terms[i].u * r * terms[i].dweighted; });
    }
  }
  dweight.finish();
}

// The fewest threads that cover a row in as few steps as `most` would.
int threads_for(int64_t vectors, int64_t most) {
  return static_cast<int>(32 * ceil_div(ceil_div(vectors, ceil_div(vectors, most)), 32));
}

template <class O>
Params params_of(const O& op, const typename O::template Inputs<TensorView>& in, const RowGrid& grid) {
  return {.formula = {op, in},
          .order = gate_of(op, in),
          .grid = grid,
          .vectors = static_cast<int>(in.x.shape[-1] * size_of(in.x.dtype) / gpu::kVectorBytes),
          .has_dense_weight = in.weight && gpu::starts_on_vectors(in.weight, 0),
          .x = grid.rows_of(in.x),
          .gate = grid.rows_of(in.gate)};
}

std::variant<RowGrid, Refusal> find_wide_rows(std::initializer_list<TensorSpec> inputs,
                                              std::initializer_list<TensorSpec> outputs) {
  if (inputs.begin()->shape[-1] > INT32_MAX) return refuse("it counts the columns of a row in 32 bits");
  return find_row_grid(inputs, outputs);
}

}  // namespace

Decision configure_wide_forward(const Problem& problem) {
  const auto [in, out] = operands_of(problem.op<RmsNorm>(), problem);
  const auto found = find_wide_rows({in.x, in.gate, in.residual}, {out.y, out.sum});
  if (const auto* refusal = std::get_if<Refusal>(&found)) return *refusal;
  const RowGrid rows = std::get<RowGrid>(found);
  const int64_t vectors = in.x.shape[-1] * size_of(in.x.dtype) / gpu::kVectorBytes;
  // Small blocks end at different times, so that some always have loads in flight.
  constexpr int64_t kSteps = 3;
  const int64_t per_step = ceil_div(vectors, kForwardLoads),
                most = std::clamp<int64_t>(ceil_div(per_step, kSteps), 32, kMostForwardThreads);
  const gpu::Grid grid{.blocks = dim3(rows.count()), .threads = threads_for(per_step, most)};
  const auto kernel = gpu::with_float_type(in.x.dtype, []<class T>(T) { return rms_forward_wide<T>; });
  const auto run = [=, op = problem.op<RmsNorm>()](const Call& call) {
    const auto [from, to] = operands_of(op, call);
    Params a = params_of(op, from, rows);
    a.addend = rows.rows_of(from.residual);
    a.outputs[0] = rows.rows_of(to.y);
    a.outputs[1] = rows.rows_of(to.sum);
    gpu::launch(kernel, grid, call, a);
  };
  return Launch{.run = run, .detail = concat(grid.threads, " threads for each row")};
}

Decision configure_wide_backward(const Problem& problem) {
  constexpr int64_t kOtherSharedBytes = 2048;
  const auto [in, out] = operands_of(problem.op<RmsNormBackward>(), problem);
  const auto found = find_wide_rows({in.x, in.d_y, in.gate, in.d_sum}, {out.d_x, out.d_gate});
  if (const auto* refusal = std::get_if<Refusal>(&found)) return *refusal;
  const RowGrid rows = std::get<RowGrid>(found);
  const int64_t width = in.x.shape[-1], part_bytes = in.weight ? width * size_of(DType::float32) : 0;
  const int64_t fitting = problem.device.shared_memory_per_block / (part_bytes + kOtherSharedBytes);
  // Two blocks on an SM hide each other's barriers.
  const int per_sm = fitting >= 2 ? 2 : 1;
  const bool sums_in_shared = in.weight && fitting > 0;
  const int64_t groups = rms::weight_groups(in);
  const gpu::Grid grid{
      .blocks =
          dim3(std::min<int64_t>(rows.count(), ceil_div(int64_t{per_sm} * problem.device.processors, groups) * groups)),
      .threads = threads_for(width * size_of(in.x.dtype) / gpu::kVectorBytes, kBackwardThreadsPerSm / per_sm),
      .shared_bytes = sums_in_shared ? static_cast<int>(part_bytes) : 0};
  const auto kernel =
      with_gate(gate_of(problem.op<RmsNormBackward>(), in),
                [dtype = in.x.dtype]<Gate Order>(std::integral_constant<Gate, Order>) {
                  return gpu::with_float_type(dtype, []<class T>(T) { return rms_backward_wide<T, Order>; });
                });
  const auto run = [=, op = problem.op<RmsNormBackward>()](const Call& call) {
    const auto [from, to] = operands_of(op, call);
    Params a = params_of(op, from, rows);
    a.addend = rows.rows_of(from.d_sum);
    a.dy = rows.rows_of(from.d_y);
    a.outputs[0] = rows.rows_of(to.d_x);
    a.outputs[1] = rows.rows_of(to.d_gate);
    a.parts = reinterpret_cast<float*>(call.workspace());
    a.sums_in_shared = sums_in_shared;
    gpu::launch(kernel, grid, call, a);
    gpu::sum_parts(call, a.parts, grid.blocks.x / groups, groups * width, {to.d_weight});
  };
  return Launch{.run = run,
                .workspace_bytes = grid.blocks.x * part_bytes,
                .detail = concat(grid.threads, " threads for each row")};
}

}  // namespace verglas::cuda_engine::norms
