#include <nvtx3/nvtx3.hpp>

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

void copy_and_wait(void* to, const void* from, int64_t bytes, cudaStream_t queue) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue), "copying memory");
  check(cudaStreamSynchronize(queue), "copying memory");
}

using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

Event new_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "making an event");
  return {event, cudaEventDestroy};
}

struct Domain {
  static constexpr const char* name = "verglas";  // NOLINT(readability-identifier-naming): NVTX reads it
};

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
  require(capture == cudaStreamCaptureStatusNone,
          "the stream is being captured, so VERGLAS_VALIDATE=1 and autotune cannot read memory");
  copy_and_wait(host, source, bytes, queue);
}

void write(void* target, const void* host, int64_t bytes, Device device, Stream stream) {
  const DeviceGuard guard(device);
  copy_and_wait(target, host, bytes, static_cast<cudaStream_t>(stream));
}

double microseconds_of(const std::function<void()>& enqueue, Device device, Stream stream) {
  const DeviceGuard guard(device);
  const auto queue = static_cast<cudaStream_t>(stream);
  const Event start = new_event(), stop = new_event();
  check(cudaEventRecord(start.get(), queue), "timing a plan");
  enqueue();
  check(cudaEventRecord(stop.get(), queue), "timing a plan");
  check(cudaEventSynchronize(stop.get()), "timing a plan");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "timing a plan");
  return 1e3 * milliseconds;
}

void run_in_range(const Launch& launch, const Call& call, const std::string& name) {
  const nvtx3::scoped_range_in<Domain> range(name.c_str());
  launch.run(call);
}

}  // namespace verglas::gpu
