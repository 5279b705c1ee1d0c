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

  gpu::Grid grid(const DeviceInfo& device) const {
    constexpr int64_t kElementsPerThread = 4, kThreadsPerSm = 1024;
    const int64_t threads = 32 * std::clamp<int64_t>(width / (32 * kElementsPerThread), 1, 16);
    return {.blocks = dim3(std::min(rows, device.processors * kThreadsPerSm / threads)),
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
  Shape shape;
  Tensor x, gate, residual, y, sum;
};

struct Backward {
  Formula formula;
  Shape shape;
  Tensor x, gate, dy, dsum, dx, dgate;
  /// [blocks, D], if there is a weight.
  float* parts;
};

__global__ void rms_forward(const __grid_constant__ Forward a) {
  Group row_threads(blockDim.x);
  for (int64_t row = blockIdx.x; row < a.shape.rows; row += gridDim.x) {
    const auto of = [&](const Tensor& x) { return Row(x, a.shape, row); };
    const Row x = of(a.x), gate = of(a.gate), residual = of(a.residual), y = of(a.y), sum = of(a.sum);
    float squares[1] = {};
    for (int64_t i = threadIdx.x; i < a.shape.width; i += blockDim.x) {
      if (residual) sum.put(i, x[i] + residual[i]);
      const float value = residual ? sum[i] : x[i];
      squares[0] = fmaf(value, value, squares[0]);
    }
    row_threads.sum(squares);
    const float r = a.formula.scale(squares[0]);
    for (int64_t i = threadIdx.x; i < a.shape.width; i += blockDim.x) {
      y.put(i, (residual ? sum[i] : x[i]) * r * a.formula.weight_at(i) * (gate ? a.formula.open(gate[i]).value : 1));
    }
  }
}

__global__ void rms_backward(const __grid_constant__ Backward a) {
  Group row_threads(blockDim.x);
  for (int64_t row = blockIdx.x; row < a.shape.rows; row += gridDim.x) {
    const auto of = [&](const Tensor& x) { return Row(x, a.shape, row); };
    const Row x = of(a.x), gate = of(a.gate), dy = of(a.dy), dsum = of(a.dsum), dx = of(a.dx), dgate = of(a.dgate);
    const auto terms_at = [&](int64_t i) {
      return Formula::terms(dy[i], a.formula.weight_at(i), gate ? a.formula.open(gate[i]) : Opening{});
    };
    float sums[2] = {};
    for (int64_t i = threadIdx.x; i < a.shape.width; i += blockDim.x) {
      sums[0] = fmaf(x[i], x[i], sums[0]);
      sums[1] = fmaf(x[i], terms_at(i).dunit, sums[1]);
    }
    row_threads.sum(sums);
    const float r = a.formula.scale(sums[0]);
    for (int64_t i = threadIdx.x; i < a.shape.width; i += blockDim.x) {
      const float value = x[i];
      const Terms terms = terms_at(i);
      dx.put(i, a.formula.dx(value, terms.dunit, r, sums[1]) + (dsum ? dsum[i] : 0));
      if (gate) dgate.put(i, value * r * terms.dgated);
      if (!a.formula.weight) continue;
      float& dweight = a.parts[blockIdx.x * a.shape.width + i];
      dweight = fmaf(value * r, terms.dweighted, row == blockIdx.x ? 0 : dweight);
    }
  }
}

Decision configure_forward(const Problem& problem) {
  const Shape shape(problem.inputs<RmsNorm>().x);
  return Launch{.run = [=, op = problem.op<RmsNorm>(), grid = shape.grid(problem.device)](const Call& call) {
    const auto in = call.inputs<RmsNorm>();
    const auto out = call.outputs<RmsNorm>();
    gpu::launch(
        rms_forward, grid, call,
        Forward{{op, in}, shape, Tensor(in.x), Tensor(in.gate), Tensor(in.residual), Tensor(out.y), Tensor(out.sum)});
  }};
}

Decision configure_backward(const Problem& problem) {
  const Shape shape(problem.inputs<RmsNormBackward>().x);
  const gpu::Grid grid = shape.grid(problem.device);
  const auto run = [=, op = problem.op<RmsNormBackward>()](const Call& call) {
    const auto in = call.inputs<RmsNormBackward>();
    const auto out = call.outputs<RmsNormBackward>();
    auto* parts = reinterpret_cast<float*>(call.workspace());
    gpu::launch(rms_backward, grid, call,
                Backward{{op, in},
                         shape,
                         Tensor(in.x),
                         Tensor(in.gate),
                         Tensor(in.d_y),
                         Tensor(in.d_sum),
                         Tensor(out.d_x),
                         Tensor(out.d_gate),
                         parts});
    gpu::sum_parts(call, parts, grid.blocks.x, shape.width, {out.d_weight});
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
