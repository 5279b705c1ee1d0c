#include "device/launch.cuh"
#include "device/runtime.h"

namespace verglas::gpu {
namespace {

DeviceInfo read_properties(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "reading the GPU's properties");
  return {.device = Device::cuda(index),
          .name = properties.name,
          .compute_capability = 10 * properties.major + properties.minor,
          .processors = properties.multiProcessorCount,
          .shared_memory_per_block = static_cast<int64_t>(properties.sharedMemPerBlockOptin),
          .l2_bytes = properties.l2CacheSize};
}

}  // namespace

const Census& census() {
  static const Census found = [] {
    Census result;
    const cudaError_t status = cudaGetDeviceCount(&result.count);
    if (status != cudaSuccess) result = {0, concat("no usable NVIDIA GPU and driver: ", cudaGetErrorString(status))};
    return result;
  }();
  return found;
}

DeviceInfo query_device(int index) {
  static const std::vector<DeviceInfo> all = [] {
    std::vector<DeviceInfo> result;
    result.reserve(census().count);
    for (int i = 0; i < census().count; ++i) result.push_back(read_properties(i));
    return result;
  }();
  require<NotSupported>(!all.empty(), "cuda:", index, " cannot be used: ", census().reason);
  require<NotSupported>(0 <= index && index < census().count, "cuda:", index, " cannot be used: the GPU count is ",
                        census().count);
  return all[index];
}

void read_back(void* host, const void* source, int64_t bytes, Device device, Stream stream) {
  const DeviceGuard guard(device);
  const auto queue = static_cast<cudaStream_t>(stream);
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(queue, &capture), "asking whether the stream is captured");
  require(capture == cudaStreamCaptureStatusNone, "VERGLAS_VALIDATE is 1, but indices cannot be read during a capture");
  check(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, queue), "reading indices");
  check(cudaStreamSynchronize(queue), "reading indices");
}

}  // namespace verglas::gpu
