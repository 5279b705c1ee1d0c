// RMS norm for any width and strides: a block takes one row at a time, and reads it twice.
#include "device/sum_parts.h"
#include "engines/cuda/engine.h"
#include "engines/cuda/norm/formulas.cuh"

namespace verglas::cuda_engine {
namespace norms {
namespace {

using Tensor = gpu::Tensor<Dims::kMaxRank>;

struct Shape {
  int64_t sizes[Dims::kMaxRank], rows, width;
  int last;

  explicit Shape(const TensorSpec& x) : sizes{}, rows(rms::row_count(x)), width(x.shape[-1]), last(x.rank() - 1) {
    std::ranges::copy(x.shape, sizes);
  }

  /// A block stays with one of the `groups`.
  gpu::Grid grid(const DeviceInfo& device, int64_t groups) const {
    constexpr int64_t kElementsPerThread = 4, kThreadsPerSm = 1024;
    const int64_t threads = 32 * std::clamp<int64_t>(width / (32 * kElementsPerThread), 1, 16);
    return {.blocks = dim3(std::min(rows, gpu::ceil_div(device.processors * kThreadsPerSm / threads, groups) * groups)),
            .threads = static_cast<int>(threads)};
  }
};

struct Row {
  const Tensor& tensor;
  int64_t start = 0, stride;

  __device__ Row(const Tensor& x, const Shape& shape, int64_t row) : tensor(x), stride(x.strides[shape.last]) {
    for (int axis = shape.last - 1; x && axis >= 0; --axis) {
      start += row % shape.sizes[axis] * x.strides[axis];
      row /= shape.sizes[axis];
    }
  }
  __device__ explicit operator bool() const { return static_cast<bool>(tensor); }
  __device__ float operator[](int64_t i) const { return tensor.load(start + i * stride); }
  __device__ void put(int64_t i, float value) const { tensor.store(start + i * stride, value); }
};

struct Forward {
  Formula formula;
  Gate order;
  Shape shape;
  Tensor x, gate, residual, y, sum;
};

struct Backward {
  Formula formula;
  Gate order;
  Shape shape;
  Tensor x, gate, dy, dsum, dx, dgate;
  /// [blocks, width], if there is a weight.
  float* parts;
};

__global__ void rms_forward(const __grid_constant__ Forward a) {
  Group row_threads(blockDim.x);
  for (int64_t row = blockIdx.x; row < a.shape.rows; row += gridDim.x) {
    const auto of = [&](const Tensor& x) { return Row(x, a.shape, row); };
    const Row x = of(a.x), gate = of(a.gate), residual = of(a.residual), y = of(a.y), sum = of(a.sum);
    const auto opening = [&](Gate order, int64_t i) { return a.order == order ? a.formula.open(gate[i]).value : 1; };
    const auto normalised = [&](int64_t i) { return (residual ? sum[i] : x[i]) * opening(Gate::before, i); };
    const int64_t first = row % a.formula.groups * a.shape.width;
    float squares[1] = {};
    for (int64_t i = threadIdx.x; i < a.shape.width; i += blockDim.x) {
      if (residual) sum.put(i, x[i] + residual[i]);
      const float value = normalised(i);
      squares[0] = fmaf(value, value, squares[0]);
    }
    row_threads.sum(squares);
    const float r = a.formula.scale(squares[0]);
    for (int64_t i = threadIdx.x; i < a.shape.width; i += blockDim.x) {
      y.put(i, normalised(i) * r * a.formula.weight_at(first + i) * opening(Gate::after, i));
    }
  }
}

__global__ void rms_backward(const __grid_constant__ Backward a) {
  Group row_threads(blockDim.x);
  for (int64_t row = blockIdx.x; row < a.shape.rows; row += gridDim.x) {
    const auto of = [&](const Tensor& x) { return Row(x, a.shape, row); };
    const Row x = of(a.x), gate = of(a.gate), dy = of(a.dy), dsum = of(a.dsum), dx = of(a.dx), dgate = of(a.dgate);
    const int64_t first = row % a.formula.groups * a.shape.width;
    const auto terms_at = [&](int64_t i) {
      return a.formula.terms(a.order, x[i], dy[i], a.formula.weight_at(first + i), gate ? gate[i] : 0);
    };
    float sums[2] = {};
    for (int64_t i = threadIdx.x; i < a.shape.width; i += blockDim.x) {
      const Terms terms = terms_at(i);
      sums[0] = fmaf(terms.u, terms.u, sums[0]);
      sums[1] = fmaf(terms.u, terms.dunit, sums[1]);
    }
    row_threads.sum(sums);
    const float r = a.formula.scale(sums[0]);
    for (int64_t i = threadIdx.x; i < a.shape.width; i += blockDim.x) {
      const Terms terms = terms_at(i);
      const Gradients found = a.formula.gradients(a.order, terms, r, sums[1]);
      dx.put(i, found.dx + (dsum ? dsum[i] : 0));
      if (gate) dgate.put(i, found.dgate);
      if (!a.formula.weight) continue;
      float& dweight = a.parts[blockIdx.x * a.shape.width + i];
      dweight = fmaf(terms.u * r, terms.dweighted, row == blockIdx.x ? 0 : dweight);
    }
  }
}

Decision configure_forward(const Problem& problem) {
  const Shape shape(operands_of(problem.op<RmsNorm>(), problem).first.x);
  return Launch{.run = [=, op = problem.op<RmsNorm>(), grid = shape.grid(problem.device, 1)](const Call& call) {
    const auto [in, out] = operands_of(op, call);
    gpu::launch(rms_forward, grid, call,
                Forward{{op, in},
                        gate_of(op, in),
                        shape,
                        Tensor(in.x),
                        Tensor(in.gate),
                        Tensor(in.residual),
                        Tensor(out.y),
                        Tensor(out.sum)});
  }};
}

Decision configure_backward(const Problem& problem) {
  const auto operands = operands_of(problem.op<RmsNormBackward>(), problem).first;
  const Shape shape(operands.x);
  const int64_t groups = rms::weight_groups(operands);
  const gpu::Grid grid = shape.grid(problem.device, groups);
  const auto run = [=, op = problem.op<RmsNormBackward>()](const Call& call) {
    const auto [in, out] = operands_of(op, call);
    auto* parts = reinterpret_cast<float*>(call.workspace());
    gpu::launch(rms_backward, grid, call,
                Backward{{op, in},
                         gate_of(op, in),
                         shape,
                         Tensor(in.x),
                         Tensor(in.gate),
                         Tensor(in.d_y),
                         Tensor(in.d_sum),
                         Tensor(out.d_x),
                         Tensor(out.d_gate),
                         parts});
    gpu::sum_parts(call, parts, grid.blocks.x / groups, groups * shape.width, {out.d_weight});
  };
  return Launch{.run = run, .workspace_bytes = grid.blocks.x * shape.width * size_of(DType::float32)};
}

}  // namespace
}  // namespace norms

void add_rms_norm(std::vector<Kernel>& kernels) {
  kernels.push_back({"rms_norm_packed", {RmsNorm::kName}, norms::configure_vectorised_forward});
  kernels.push_back({"rms_norm_backward_packed", {RmsNormBackward::kName}, norms::configure_vectorised_backward});
  kernels.push_back({"rms_norm_wide", {RmsNorm::kName}, norms::configure_wide_forward});
  kernels.push_back({"rms_norm_backward_wide", {RmsNormBackward::kName}, norms::configure_wide_backward});
  kernels.push_back({"rms_norm", {RmsNorm::kName}, norms::configure_forward});
  kernels.push_back({"rms_norm_backward", {RmsNormBackward::kName}, norms::configure_backward});
}

}  // namespace verglas::cuda_engine
