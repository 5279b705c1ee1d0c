// RMS norm for rows of whole 16-byte vectors: y = x rsqrt(mean(x^2) + eps) w, with the gate where `Order` says. With
// `Adds`, x + residual replaces x and is also stored. Each row is read once, and stays in registers while it is
// reduced. row_loop.cuh has the loop over rows, and formulas.cuh the arithmetic of both passes. Below, p numbers a
// thread's vectors of a row, and i a vector's elements.
#include "device/sum_parts.h"
#include "engines/cuda/norm/row_loop.cuh"

namespace verglas::cuda_engine::norms {
namespace {

// For each SM, which sets the registers of a thread.
constexpr int kForwardBlocks = 2, kBackwardBlocks = 1;

// `inputs` lists those that are present: x, in backward dy, then the gate, then the residual or the sum's gradient.
struct Arguments {
  Formula formula;
  Schedule schedule;
  Rows inputs[4], outputs[2];
  /// Backward: partial sums of dweight, which `sum_parts` adds up. See `store_part`.
  float* parts;

  Arguments(const Formula& of_op, const Schedule& chosen, std::initializer_list<TensorView> from,
            const TensorView& first, const TensorView& second, float* workspace)
      : formula(of_op),
        schedule(chosen),
        inputs{},
        outputs{chosen.rows.rows_of(first), chosen.rows.rows_of(second)},
        parts(workspace) {
    Rows* next = inputs;
    for (const TensorView& x : from) {
      if (x) *next++ = schedule.rows.rows_of(x);
    }
  }
};

template <class T, Gate Order, bool Adds>
__global__ void __launch_bounds__(kMostThreads, kForwardBlocks) rms_forward(const __grid_constant__ Arguments a) {
  constexpr bool kGated = Order != Gate::none;
  constexpr int kSize = Vector<T>::kSize, kX = 0, kGate = 1, kResidual = 1 + kGated;
  const Rows &y = a.outputs[0], &sum = a.outputs[1];
  RowLoop<T, 1 + kGated + Adds> rows(a.schedule, a.inputs);
  Group row_threads(a.schedule.row_threads);
  float w[kVectors][kSize];
  rows.load_weights(w, a.formula);
  rows.for_each_row([&] {
    Vector<T> x[kVectors];
    float squares[1] = {}, gated[kVectors][kSize];
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      x[p] = rows.read(kX, p);
      if (Adds) {
        const Vector<T> residual = rows.read(kResidual, p);
        x[p] = Vector<T>::of([&](int i) { return x[p][i] + residual[i]; });
        rows.write(sum, p, x[p]);
      }
      const Vector<T> z = Order == Gate::before ? rows.read(kGate, p) : Vector<T>{};
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        gated[p][i] = Order == Gate::before ? x[p][i] * a.formula.open(z[i]).value : x[p][i];
        squares[0] = fmaf(gated[p][i], gated[p][i], squares[0]);
      }
    }
    row_threads.sum(squares);
    const float r = a.formula.scale(squares[0]);
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      const Vector<T> z = Order == Gate::after ? rows.read(kGate, p) : Vector<T>{};
      const auto result = [&](int i) {
        return gated[p][i] * r * w[p][i] * (Order == Gate::after ? a.formula.open(z[i]).value : 1);
      };
      rows.write(y, p, Vector<T>::of(result));
    }
  });
}

// Stores the block's partial sum of dweight. The rows that it takes at a time are added up in the shared memory that
// the pipeline has finished with. With a `group_size` they have different weights, so each is stored as a part of its
// own.
template <class T, int Inputs, int Stages>
__device__ void store_part(const Arguments& a, const RowLoop<T, Inputs, Stages>& rows,
                           const float (&dweight)[kVectors][Vector<T>::kSize]) {
  extern __shared__ __align__(gpu::kVectorBytes) float of_rows[];
  const int width = a.schedule.vectors * Vector<T>::kSize, block_rows = blockDim.x / a.schedule.row_threads;
  const bool has_groups = a.formula.groups > 1;
  float* own =
      has_groups ? a.parts + int64_t{rows.first_row()} * width : of_rows + threadIdx.x / a.schedule.row_threads * width;
  __syncthreads();
#pragma unroll
  for (int p = 0; p < kVectors; ++p) {
    if (!rows.has_column(p)) continue;
#pragma unroll
    for (int first = 0; first < Vector<T>::kSize; first += Vector<float>::kSize) {
      Vector<float>::of([&](int i) { return dweight[p][first + i]; }).store(own + rows.column(p) + first);
    }
  }
  if (has_groups) return;
  __syncthreads();
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    float sum = 0;
#pragma unroll 4
    for (int row = 0; row < block_rows; ++row) sum += of_rows[row * width + column];
    a.parts[int64_t{blockIdx.x} * width + column] = sum;
  }
}

template <class T, Gate Order, bool Adds>
__global__ void __launch_bounds__(kMostThreads, kBackwardBlocks) rms_backward(const __grid_constant__ Arguments a) {
  constexpr bool kGated = Order != Gate::none;
  constexpr int kSize = Vector<T>::kSize, kX = 0, kDy = 1, kGate = 2, kDsum = 2 + kGated;
  const Rows &dx = a.outputs[0], &dgate = a.outputs[1];
  RowLoop<T, 2 + kGated + Adds, kGated ? kGatedBackwardStages : kStages> rows(a.schedule, a.inputs);
  Group row_threads(a.schedule.row_threads);
  float w[kVectors][kSize], dweight[kVectors][kSize] = {};
  rows.load_weights(w, a.formula);
  rows.for_each_row([&] {
    Terms terms[kVectors][kSize];
    // The row's sums of u^2 and of u dunit (see `Terms`).
    float sums[2] = {};
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      const Vector<T> x = rows.read(kX, p), dy = rows.read(kDy, p), z = kGated ? rows.read(kGate, p) : Vector<T>{};
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        terms[p][i] = a.formula.terms(Order, x[i], dy[i], w[p][i], z[i]);
        sums[0] = fmaf(terms[p][i].u, terms[p][i].u, sums[0]);
        sums[1] = fmaf(terms[p][i].u, terms[p][i].dunit, sums[1]);
      }
    }
    row_threads.sum(sums);
    const float r = a.formula.scale(sums[0]);
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      if (!rows.has(p)) continue;
      const Vector<T> dsum = Adds ? rows.read(kDsum, p) : Vector<T>{};
      const auto found = [&](int i) { return a.formula.gradients(Order, terms[p][i], r, sums[1]); };
      rows.write(dx, p, Vector<T>::of([&](int i) { return Adds ? found(i).dx + dsum[i] : found(i).dx; }));
      if (kGated) rows.write(dgate, p, Vector<T>::of([&](int i) { return found(i).dgate; }));
#pragma unroll
      for (int i = 0; i < kSize; ++i) dweight[p][i] = fmaf(terms[p][i].u * r, terms[p][i].dweighted, dweight[p][i]);
    }
  });
  if (a.formula.weight) store_part(a, rows, dweight);
}

using Function = void (*)(Arguments);

template <Gate Order, bool Adds>
Function function_of(DType dtype, bool backward) {
  return gpu::with_float_type(
      dtype, [&]<class T>(T) { return backward ? rms_backward<T, Order, Adds> : rms_forward<T, Order, Adds>; });
}

Function function_for(const Operand& x, Gate gate, const Operand& addend, bool backward) {
  return with_gate(gate, [&]<Gate Order>(std::integral_constant<Gate, Order>) {
    return (addend ? function_of<Order, true> : function_of<Order, false>)(x.dtype, backward);
  });
}

Pace backward_pace(const RmsNormBackward::Inputs<Operand>& in) {
  constexpr int kThreadsPerSm = 256, kNarrow = 256, kNarrowThreadsPerSm = 2048;
  if (!in.gate) return {kStages, kThreadsPerSm, rms::weight_groups(in)};
  // The partial sums of narrow rows cost little, and several waves of blocks end more evenly than one.
  return {kGatedBackwardStages, in.x.shape[-1] <= kNarrow ? kNarrowThreadsPerSm : kThreadsPerSm,
          rms::weight_groups(in)};
}

std::string describe(const Schedule& schedule) { return concat(schedule.row_threads, " threads for each row"); }

}  // namespace

Decision configure_vectorised_forward(const Problem& problem) {
  const auto [in, out] = operands_of(problem.op<RmsNorm>(), problem);
  const auto found = schedule_rows({in.x, in.gate, in.residual}, {out.y, out.sum}, problem.device,
                                   {.weight_groups = rms::weight_groups(in)});
  if (const auto* refusal = std::get_if<Refusal>(&found)) return *refusal;
  const Schedule schedule = std::get<Schedule>(found);
  const Function function = function_for(in.x, gate_of(problem.op<RmsNorm>(), in), in.residual, false);
  const auto run = [=, op = problem.op<RmsNorm>()](const Call& call) {
    const auto [from, to] = operands_of(op, call);
    gpu::launch(function, schedule.grid, call,
                Arguments({op, from}, schedule, {from.x, from.gate, from.residual}, to.y, to.sum, nullptr));
  };
  return Launch{.run = run, .detail = describe(schedule)};
}

Decision configure_vectorised_backward(const Problem& problem) {
  const auto [in, out] = operands_of(problem.op<RmsNormBackward>(), problem);
  const auto found =
      schedule_rows({in.x, in.d_y, in.gate, in.d_sum}, {out.d_x, out.d_gate}, problem.device, backward_pace(in));
  if (const auto* refusal = std::get_if<Refusal>(&found)) return *refusal;
  const Schedule schedule = std::get<Schedule>(found);
  const Function function = function_for(in.x, gate_of(problem.op<RmsNormBackward>(), in), in.d_sum, true);
  const int64_t groups = rms::weight_groups(in), width = in.x.shape[-1];
  const int64_t rows =
      int64_t{schedule.grid.blocks.x} * (groups > 1 ? schedule.grid.threads / schedule.row_threads : 1);
  const auto run = [=, op = problem.op<RmsNormBackward>()](const Call& call) {
    const auto [from, to] = operands_of(op, call);
    auto* parts = reinterpret_cast<float*>(call.workspace());
    gpu::launch(function, schedule.grid, call,
                Arguments({op, from}, schedule, {from.x, from.d_y, from.gate, from.d_sum}, to.d_x, to.d_gate, parts));
    gpu::sum_parts(call, parts, rows / groups, groups * width, {to.d_weight});
  };
  return Launch{.run = run,
                .workspace_bytes = in.weight ? rows * width * size_of(DType::float32) : 0,
                .detail = describe(schedule)};
}

}  // namespace verglas::cuda_engine::norms
