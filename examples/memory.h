// Memory for the examples, on the CPU or a GPU. Verglas itself never allocates a tensor.
#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "verglas/verglas.h"

#if WITH_CUDA
#include <cuda_runtime.h>

inline void check(cudaError_t status) {
  verglas::require<verglas::DeviceError>(status == cudaSuccess, cudaGetErrorString(status));
}
#endif

/// The first device that an engine serves, and that this program can allocate on.
inline verglas::Device best_device() {
#if WITH_CUDA
  for (const verglas::EngineStatus& engine : verglas::engine_status()) {
    if (!engine.devices.empty()) return engine.devices.front();
  }
#endif
  return verglas::Device::cpu();
}

class Buffer {
 public:
  Buffer(int64_t bytes, verglas::Device device) : bytes_(bytes), on_gpu_(device.type == verglas::DeviceType::cuda) {
    if (!on_gpu_) memory_ = std::shared_ptr<std::byte[]>(new std::byte[bytes]);
#if WITH_CUDA
    if (on_gpu_) {
      void* address = nullptr;
      check(cudaMalloc(&address, bytes));
      memory_ = {address, cudaFree};
    }
#endif
  }

  template <class T>
  Buffer(const std::vector<T>& values, verglas::Device device) : Buffer(values.size() * sizeof(T), device) {
    write(values);
  }

  void* data() const { return memory_.get(); }

  /// `values` must fill the buffer.
  template <class T>
  void write(const std::vector<T>& values) const {
    copy(data(), values.data());
  }

  template <class T>
  std::vector<T> read() const {
    std::vector<T> values(bytes_ / sizeof(T));
    copy(values.data(), data());
    return values;
  }

  /// Waits for the work that has been enqueued on this buffer's device.
  void wait() const {
#if WITH_CUDA
    if (on_gpu_) check(cudaDeviceSynchronize());
#endif
  }

 private:
  void copy(void* to, const void* from) const {
    if (!on_gpu_) std::memcpy(to, from, bytes_);
#if WITH_CUDA
    if (on_gpu_) check(cudaMemcpy(to, from, bytes_, cudaMemcpyDefault));
#endif
  }

  int64_t bytes_;
  bool on_gpu_;
  std::shared_ptr<void> memory_;
};
