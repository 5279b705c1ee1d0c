// RMS norm for rows of whole 16-byte vectors: y = x rsqrt(mean(x^2) + eps) w, times the activated gate if `Gated`. With
// `Adds`, x + residual replaces x and is also stored. Each row is read once, and stays in registers while it is
// reduced.
#include "device/sum_parts.h"
#include "engines/cuda/norm/row_loop.cuh"

namespace verglas::cuda_engine::norms {
namespace {

constexpr int kForwardBlocks = 2, kBackwardBlocks = 1;

// `inputs` lists those that are present: x, in backward dy, then the gate, then the residual or the sum's gradient.
struct Arguments {
  Formula formula;
  Schedule schedule;
  Rows inputs[4], outputs[2];
  /// Backward with a weight: [blocks, D].
  float* parts;

  Arguments(const Formula& of_op, const Schedule& chosen, std::initializer_list<TensorView> from,
            const TensorView& first, const TensorView& second, float* sums)
      : formula(of_op),
        schedule(chosen),
        inputs{},
        outputs{chosen.rows.rows_of(first), chosen.rows.rows_of(second)},
        parts(sums) {
    Rows* next = inputs;
    for (const TensorView& x : from) {
      if (x) *next++ = schedule.rows.rows_of(x);
    }
  }
};

template <class T, bool Gated, bool Adds>
__global__ void __launch_bounds__(kMostThreads, kForwardBlocks) rms_forward(const __grid_constant__ Arguments a) {
  constexpr int kSize = Vector<T>::kSize, kX = 0, kGate = 1, kResidual = 1 + Gated;
  const Rows &y = a.outputs[0], &sum = a.outputs[1];
  RowLoop<T, 1 + Gated + Adds> rows(a.schedule, a.inputs);
  Group row_threads(a.schedule.row_threads);
  float w[kVectors][kSize];
  rows.load_weights(w, a.formula);
  rows.for_each_row([&] {
    Vector<T> x[kVectors];
    float squares[1] = {};
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      x[p] = rows.read(kX, p);
      if (Adds) {
        const Vector<T> residual = rows.read(kResidual, p);
        x[p] = Vector<T>::of([&](int i) { return x[p][i] + residual[i]; });
        rows.write(sum, p, x[p]);
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) squares[0] = fmaf(x[p][i], x[p][i], squares[0]);
    }
    row_threads.sum(squares);
    const float r = a.formula.scale(squares[0]);
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      const Vector<T> z = Gated ? rows.read(kGate, p) : Vector<T>{};
      const auto result = [&](int i) { return x[p][i] * r * w[p][i] * (Gated ? a.formula.open(z[i]).value : 1); };
      rows.write(y, p, Vector<T>::of(result));
    }
  });
}

// Adds the groups' sums for each column, in the shared memory that the queue has finished with.
template <class T, int Inputs, int Stages>
__device__ void store_part(const Arguments& a, const RowLoop<T, Inputs, Stages>& rows,
                           const float (&dweight)[kVectors][Vector<T>::kSize]) {
  extern __shared__ __align__(gpu::kVectorBytes) float of_rows[];
  const int width = a.schedule.vectors * Vector<T>::kSize, block_rows = blockDim.x / a.schedule.row_threads;
  float* own = of_rows + threadIdx.x / a.schedule.row_threads * width;
  __syncthreads();
#pragma unroll
  for (int p = 0; p < kVectors; ++p) {
    if (!rows.has_column(p)) continue;
#pragma unroll
    for (int first = 0; first < Vector<T>::kSize; first += Vector<float>::kSize) {
      Vector<float>::of([&](int i) { return dweight[p][first + i]; }).store(own + rows.column(p) + first);
    }
  }
  __syncthreads();
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    float sum = 0;
#pragma unroll 4
    for (int group = 0; group < block_rows; ++group) sum += of_rows[group * width + column];
    a.parts[int64_t{blockIdx.x} * width + column] = sum;
  }
}

template <class T, bool Gated, bool Adds>
__global__ void __launch_bounds__(kMostThreads, kBackwardBlocks) rms_backward(const __grid_constant__ Arguments a) {
  constexpr int kSize = Vector<T>::kSize, kX = 0, kDy = 1, kGate = 2, kDsum = 2 + Gated;
  const Rows &dx = a.outputs[0], &dgate = a.outputs[1];
  RowLoop<T, 2 + Gated + Adds, Gated ? kGatedBackwardStages : kStages> rows(a.schedule, a.inputs);
  Group row_threads(a.schedule.row_threads);
  float w[kVectors][kSize], dweight[kVectors][kSize] = {};
  rows.load_weights(w, a.formula);
  rows.for_each_row([&] {
    Vector<T> x[kVectors];
    Terms terms[kVectors][kSize];
    float sums[2] = {};
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      x[p] = rows.read(kX, p);
      const Vector<T> dy = rows.read(kDy, p), z = Gated ? rows.read(kGate, p) : Vector<T>{};
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        terms[p][i] = Formula::terms(dy[i], w[p][i], Gated ? a.formula.open(z[i]) : Opening{});
        sums[0] = fmaf(x[p][i], x[p][i], sums[0]);
        sums[1] = fmaf(x[p][i], terms[p][i].dunit, sums[1]);
      }
    }
    row_threads.sum(sums);
    const float r = a.formula.scale(sums[0]);
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      if (!rows.has(p)) continue;
      const Vector<T> dsum = Adds ? rows.read(kDsum, p) : Vector<T>{};
      const auto gradient = [&](int i) {
        const float through_norm = a.formula.dx(x[p][i], terms[p][i].dunit, r, sums[1]);
        return Adds ? through_norm + dsum[i] : through_norm;
      };
      rows.write(dx, p, Vector<T>::of(gradient));
      if (Gated) rows.write(dgate, p, Vector<T>::of([&](int i) { return x[p][i] * r * terms[p][i].dgated; }));
#pragma unroll
      for (int i = 0; i < kSize; ++i) dweight[p][i] = fmaf(x[p][i] * r, terms[p][i].dweighted, dweight[p][i]);
    }
  });
  if (a.formula.weight) store_part(a, rows, dweight);
}

using Function = void (*)(Arguments);

template <bool Gated, bool Adds>
Function function_of(DType dtype, bool backward) {
  return gpu::with_float_type(
      dtype, [&]<class T>(T) { return backward ? rms_backward<T, Gated, Adds> : rms_forward<T, Gated, Adds>; });
}

Function function_for(const Operand& x, const Operand& gate, const Operand& addend, bool backward) {
  if (gate) return (addend ? function_of<true, true> : function_of<true, false>)(x.dtype, backward);
  return (addend ? function_of<false, true> : function_of<false, false>)(x.dtype, backward);
}

Pace backward_pace(const RmsNormBackward::Inputs<Operand>& in) {
  constexpr int kThreadsPerSm = 256, kNarrow = 256, kNarrowThreadsPerSm = 2048;
  if (!in.gate) return {kStages, kThreadsPerSm};
  // The partial sums of narrow rows cost little, and several waves of blocks end more evenly than one.
  return {kGatedBackwardStages, in.x.shape[-1] <= kNarrow ? kNarrowThreadsPerSm : kThreadsPerSm};
}

std::string describe(const Schedule& schedule) { return concat(schedule.row_threads, " threads for each row"); }

}  // namespace

Decision configure_vectorised_forward(const Problem& problem) {
  const auto in = problem.inputs<RmsNorm>();
  const auto out = problem.outputs<RmsNorm>();
  const auto found = schedule_rows({in.x, in.gate, in.residual}, {out.y, out.sum}, problem.device, {});
  if (const auto* refusal = std::get_if<Refusal>(&found)) return *refusal;
  const Schedule schedule = std::get<Schedule>(found);
  const Function function = function_for(in.x, in.gate, in.residual, false);
  const auto run = [=, op = problem.op<RmsNorm>()](const Call& call) {
    const auto from = call.inputs<RmsNorm>();
    const auto to = call.outputs<RmsNorm>();
    gpu::launch(function, schedule.grid, call,
                Arguments({op, from}, schedule, {from.x, from.gate, from.residual}, to.y, to.sum, nullptr));
  };
  return Launch{.run = run, .detail = describe(schedule)};
}

Decision configure_vectorised_backward(const Problem& problem) {
  const auto in = problem.inputs<RmsNormBackward>();
  const auto out = problem.outputs<RmsNormBackward>();
  const auto found =
      schedule_rows({in.x, in.d_y, in.gate, in.d_sum}, {out.d_x, out.d_gate}, problem.device, backward_pace(in));
  if (const auto* refusal = std::get_if<Refusal>(&found)) return *refusal;
  const Schedule schedule = std::get<Schedule>(found);
  const Function function = function_for(in.x, in.gate, in.d_sum, true);
  const int64_t blocks = schedule.grid.blocks.x, width = in.x.shape[-1];
  const auto run = [=, op = problem.op<RmsNormBackward>()](const Call& call) {
    const auto from = call.inputs<RmsNormBackward>();
    const auto to = call.outputs<RmsNormBackward>();
    auto* parts = reinterpret_cast<float*>(call.workspace());
    gpu::launch(function, schedule.grid, call,
                Arguments({op, from}, schedule, {from.x, from.d_y, from.gate, from.d_sum}, to.d_x, to.d_gate, parts));
    gpu::sum_parts(call, parts, blocks, width, {to.d_weight});
  };
  return Launch{.run = run,
                .workspace_bytes = in.weight ? blocks * width * size_of(DType::float32) : 0,
                .detail = describe(schedule)};
}

}  // namespace verglas::cuda_engine::norms
