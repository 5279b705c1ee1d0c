// What the rest of the library asks of the CUDA runtime, with no CUDA header. A build without CUDA has no GPUs.
#pragma once

#include "verglas/engine.h"

namespace verglas::gpu {

struct Census {
  int count = 0;
  /// Why there are none.
  std::string reason;
};

const Census& census();

/// Throws `NotSupported` if there is no such GPU.
DeviceInfo query_device(int index);

void read_back(void* host, const void* source, int64_t bytes, Device device, Stream stream);
/// The other way, and it also waits.
void write(void* target, const void* host, int64_t bytes, Device device, Stream stream);

/// How long the stream takes over the work that `enqueue` gives it.
double microseconds_of(const std::function<void()>& enqueue, Device device, Stream stream);

/// Makes every kernel of the engine check the values of its index operands on the GPU.
Engine with_index_checks(Engine engine);
/// Throws `InvalidArgument`, once, if such a check has failed on the device. It does not wait for the GPU.
void raise_earlier_fault(Device device);

/// Runs `launch` inside an NVTX range.
void run_in_range(const Launch& launch, const Call& call, const std::string& name);

}  // namespace verglas::gpu
