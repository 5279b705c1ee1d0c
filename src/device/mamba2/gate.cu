// Takes the gradient of y back through the gate z. A block takes one span of one head.
#include "device/mamba2/kernels.cuh"
#include "device/vector.cuh"

namespace verglas::gpu::mamba2 {
namespace {

constexpr int kThreads = 256;

struct Params {
  Prepared prepared;
  Tensor<4> z, d_y, gated, slopes;
};

// One element of any dtype, with the interface of `Vector`.
struct Scalar {
  static constexpr int kSize = 1;
  float value;

  template <class Value>
  __device__ static Scalar of(const Value& value) {
    return {value(0)};
  }
  __device__ float operator[](int /*i*/) const { return value; }
};

__device__ void load(Scalar& to, const Tensor<4>& x, int64_t offset) { to.value = x.load(offset); }
__device__ void store(const Scalar& from, const Tensor<4>& x, int64_t offset) { x.store(offset, from.value); }

template <class T>
__device__ void load(Vector<T>& to, const Tensor<4>& x, int64_t offset) {
  to = Vector<T>::load(x.as<T>() + offset);
}
template <class T>
__device__ void store(const Vector<T>& from, const Tensor<4>& x, int64_t offset) {
  from.store(x.as<T>() + offset);
}

template <class Item>
__global__ void __launch_bounds__(kThreads) mamba2_gate(const __grid_constant__ Params a) {
  const Extents& sizes = a.prepared.sizes;
  await_previous_kernel();
  const Span span = a.prepared.spans[blockIdx.x / sizes.heads];
  const int head = blockIdx.x % sizes.heads, width = sizes.head_size / Item::kSize;
  for (int i = threadIdx.x; span.sequence >= 0 && i < span.size * width; i += kThreads) {
    const auto offset = [&](const Tensor<4>& x) {
      return x.offset(span.batch, span.begin + i / width, head, i % width * Item::kSize);
    };
    Item z, d_y;
    load(z, a.z, offset(a.z));
    load(d_y, a.d_y, offset(a.d_y));
    store(Item::of([&](int e) { return d_y[e] * silu(z[e]); }), a.gated, offset(a.gated));
    if (a.slopes) store(Item::of([&](int e) { return d_y[e] * silu_slope(z[e]); }), a.slopes, offset(a.slopes));
  }
}

}  // namespace

void differentiate_gate(const Call& call, const Prepared& prepared, const TensorView& z, const TensorView& d_y,
                        const TensorView& gated, const TensorView& slopes) {
  const bool is_vectorised = is_in_vectors(z) && is_in_vectors(d_y) && is_in_vectors(gated) && is_in_vectors(slopes);
  const auto kernel =
      is_vectorised ? with_float_type(z.dtype, []<class T>(T) { return mamba2_gate<Vector<T>>; }) : mamba2_gate<Scalar>;
  launch(kernel,
         {.blocks = dim3(prepared.sizes.spans * prepared.sizes.heads), .threads = kThreads, .starts_early = true}, call,
         Params{prepared, Tensor<4>(z), Tensor<4>(d_y), Tensor<4>(gated), Tensor<4>(slopes)});
}

}  // namespace verglas::gpu::mamba2
