// A run uses the caller's CUDA context and leaves it current, and creates none that it does not need.
#if VERGLAS_HAS_CUDA
#include <cuda.h>
#include <gmock/gmock.h>

#include <numeric>
#include <thread>

#include "device/launch.cuh"
#include "support/targets.h"

// Calls the driver, which the tests do not link.
#define DRIVER(function, ...) \
  EXPECT_EQ(entry_point<decltype(function)>(#function)(__VA_ARGS__), CUDA_SUCCESS) << #function

namespace verglas::test {
namespace {

template <class Function>
Function* entry_point(const char* name) {
  void* found = nullptr;
  gpu::check(cudaGetDriverEntryPointByVersion(name, &found, CUDA_VERSION, cudaEnableDefault), name);
  return reinterpret_cast<Function*>(found);
}

CUcontext current_context() {
  CUcontext context = nullptr;
  DRIVER(cuCtxGetCurrent, &context);
  return context;
}

// The header of CUDA 12 declares an older signature than the one that its version finds.
CUcontext create_context() {
  CUcontext context = nullptr;
  const auto create = entry_point<CUresult(CUcontext*, CUctxCreateParams*, unsigned, CUdevice)>("cuCtxCreate");
  EXPECT_EQ(create(&context, nullptr, 0, 0), CUDA_SUCCESS);
  return context;
}

int active_primary_contexts() {
  int count = 0;
  for (const DeviceInfo& info : devices()) {
    unsigned flags = 0;
    int is_active = 0;
    if (info.device.type != DeviceType::cuda) continue;
    DRIVER(cuDevicePrimaryCtxGetState, info.device.index, &flags, &is_active);
    count += is_active;
  }
  return count;
}

// A grouped product of ones, in the memory of the current context. It needs much shared memory and, on sm_90, TMA.
class Product {
 public:
  static constexpr int64_t kSize = 256;

  Product() {
    const std::vector<uint16_t> ones(2 * kSize * kSize, 0x3F80);
    const auto spec = [](DType dtype, const Dims& shape) {
      return TensorSpec::contiguous(dtype, shape, Device::cuda());
    };
    const auto input = [&](std::string_view name, const TensorSpec& x) {
      bindings_.push_back({name, {allocate(x.elements() * size_of(x.dtype), ones.data()), x}});
      return graph_.input(name, x);
    };
    const Value y =
        graph_.add(GroupedMatmul{.out_dtype = DType::float32},
                   {input("x", spec(DType::bfloat16, {kSize, kSize})),
                    input("w", spec(DType::bfloat16, {2, kSize, kSize})), input("offsets", spec(DType::int32, {2}))});
    graph_.output("y", y);
    bindings_.push_back({"y", {allocate(4 * kSize * kSize, nullptr), graph_.spec(y)}});
    workspace_.bytes = graph_.plan().workspace_bytes();
    workspace_.data = allocate(workspace_.bytes, nullptr);
  }

  void set_offsets(std::array<int32_t, 2> offsets) const {
    copy(bindings_[2].view.data, offsets.data(), sizeof(offsets));
  }
  void run() const { graph_.plan().run(bindings_, workspace_); }

  double mean() const {
    std::vector<float> y(kSize * kSize);
    copy(y.data(), bindings_[3].view.data, 4 * y.size());
    return std::accumulate(y.begin(), y.end(), 0.0) / (kSize * kSize);
  }

 private:
  static void copy(void* to, const void* from, size_t bytes) {
    gpu::check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copying");
    gpu::check(cudaStreamSynchronize(nullptr), "copying");
  }

  void* allocate(int64_t bytes, const void* contents) {
    void* memory = nullptr;
    gpu::check(cudaMalloc(&memory, bytes), "allocating");
    if (contents != nullptr) copy(memory, contents, bytes);
    return owned_.emplace_back(memory, cudaFree).get();
  }

  Graph graph_;
  std::vector<Binding> bindings_;
  Workspace workspace_;
  std::vector<std::shared_ptr<void>> owned_;
};

void expect_runs_in(CUcontext context) {
  const Product product;
  product.set_offsets({100, 7});
  product.run();
  EXPECT_EQ(current_context(), context);
  EXPECT_TRUE(std::isnan(product.mean()));
  product.set_offsets({100, Product::kSize});
  EXPECT_THAT([&] { product.run(); }, testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr("offsets[1] is 7")));
  product.run();
  EXPECT_EQ(current_context(), context);
  EXPECT_EQ(product.mean(), Product::kSize);
}

class Contexts : public testing::Test {
 protected:
  void SetUp() override { skip_if_unavailable(targets_of({"cuda"}).front()); }
};

TEST_F(Contexts, AGreenOneStaysCurrent) {
  gpu::check(cudaSetDevice(0), "setting the device");
  CUdevResource all{}, part{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  CUcontext context = nullptr;
  unsigned groups = 1;
  DRIVER(cuDeviceGetDevResource, 0, &all, CU_DEV_RESOURCE_TYPE_SM);
  DRIVER(cuDevSmResourceSplitByCount, &part, &groups, &all, nullptr, 0, 16);
  DRIVER(cuDevResourceGenerateDesc, &description, &part, 1);
  DRIVER(cuGreenCtxCreate, &green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
  DRIVER(cuCtxFromGreenCtx, &context, green);
  DRIVER(cuCtxPushCurrent, context);
  expect_runs_in(context);
  DRIVER(cuCtxPopCurrent, &context);
  DRIVER(cuGreenCtxDestroy, green);
  expect_runs_in(current_context());
}

TEST_F(Contexts, AThreadThatHasNoneGetsNone) {
  gpu::check(cudaSetDevice(0), "setting the device");
  const Product product;
  product.set_offsets({100, Product::kSize});
  std::jthread([&] {
    product.run();
    EXPECT_EQ(current_context(), nullptr);
  }).join();
  EXPECT_EQ(product.mean(), Product::kSize);
}

// The second context may get the first one's address, and has none of its state.
void run_in_private_contexts() {
  engine_status();
  EXPECT_EQ(current_context(), nullptr);
  for (int turn = 0; turn < 2; ++turn) {
    CUcontext context = create_context();
    expect_runs_in(context);
    DRIVER(cuCtxDestroy, context);
  }
  EXPECT_EQ(active_primary_contexts(), 0);
  std::_Exit(testing::Test::HasFailure() ? 1 : 0);
}

TEST_F(Contexts, QueriesAndRunsInAPrivateOneCreateNoPrimaryOne) {
  // This style starts a new process.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(run_in_private_contexts(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace verglas::test
#endif
