#include "support/gpu_run.h"

#include <utility>

#if VERGLAS_HAS_CUDA
#include "device/launch.cuh"

namespace verglas::test {

using gpu::check;

GpuRun::GpuRun(Plan plan, Arrays arrays, Array workspace)
    : plan_(std::move(plan)), arrays_(std::move(arrays)), workspace_(std::move(workspace)) {
  check(cudaSetDevice(plan_.device().index), "setting the device");
  const auto mirror = [&](const Storage* storage) {
    if (mirrors_.contains(storage)) return;
    void* memory = nullptr;
    check(cudaMalloc(&memory, std::max<size_t>(storage->all().size(), 1)), "allocating");
    mirrors_[storage] = {memory, cudaFree};
  };
  for (const auto& [name, array] : arrays_) mirror(array.storage.get());
  mirror(workspace_.storage.get());
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream), "creating a stream");
  stream_ = std::shared_ptr<CUstream_st>(stream, cudaStreamDestroy);
}

std::byte* GpuRun::mirror_of(const Array& array, const void* address) const {
  return static_cast<std::byte*>(mirrors_.at(array.storage.get()).get()) +
         (static_cast<const std::byte*>(address) - array.storage->all().data());
}

void GpuRun::copy_all(bool to_device) const {
  const auto copy = [&](const Array& array, std::byte* host, size_t bytes) {
    std::byte* device = mirror_of(array, host);
    check(cudaMemcpy(to_device ? device : host, to_device ? host : device, bytes, cudaMemcpyDefault), "copying");
  };
  const auto copy_storage = [&](const Array& array) {
    copy(array, array.storage->all().data(), array.storage->all().size());
  };
  for (const auto& [name, array] : arrays_) {
    if (!array.storage->sparse()) {
      copy_storage(array);
      continue;
    }
    // Only the dense inner blocks of a sparse array travel.
    TensorSpec blocks = array;
    int64_t block = 1;
    for (int axis = array.rank() - 1; axis >= 0 && array.strides[axis] == block; --axis) {
      block *= std::exchange(blocks.shape[axis], 1);
    }
    for_each_offset(blocks, [&](int64_t at) { copy(array, array.as<std::byte>() + at, block * size_of(array.dtype)); });
  }
  if (!workspace_.storage->sparse()) copy_storage(workspace_);
}

void GpuRun::capture() {
  std::vector<Binding> bindings;
  for (const auto& [name, array] : arrays_) {
    bindings.push_back({name, TensorView(mirror_of(array, array.data), array)});
    bindings.back().view.device = plan_.device();
  }
  auto* stream = static_cast<cudaStream_t>(stream_.get());
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "beginning a capture");
  try {
    plan_.run(bindings, {mirror_of(workspace_, workspace_.data), workspace_.elements()}, stream);
  } catch (...) {
    cudaStreamEndCapture(stream, &graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  const std::shared_ptr<CUgraph_st> owner(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
  graph_ = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy);
}

void GpuRun::run() {
  if (!graph_) capture();
  copy_all(true);
  auto* stream = static_cast<cudaStream_t>(stream_.get());
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph_.get()), stream), "replaying a graph");
  check(cudaStreamSynchronize(stream), "running a plan");
  copy_all(false);
}

}  // namespace verglas::test
#else
namespace verglas::test {

// With no GPU, planning has thrown before either of these is reached.
GpuRun::GpuRun(Plan plan, Arrays /*arrays*/, Array /*workspace*/) : plan_(std::move(plan)) {}
void GpuRun::run() { throw NotSupported("Verglas was built without CUDA"); }

}  // namespace verglas::test
#endif
