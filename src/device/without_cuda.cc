#include "device/runtime.h"

namespace verglas::gpu {

const Census& census() {
  static const Census none{0, "Verglas was built without CUDA"};
  return none;
}

DeviceInfo query_device(int index) { throw NotSupported(concat("cuda:", index, " cannot be used: ", census().reason)); }

void read_back(void* /*host*/, const void* /*source*/, int64_t /*bytes*/, Device /*device*/, Stream /*stream*/) {
  throw NotSupported(census().reason);
}

void write(void* /*target*/, const void* /*host*/, int64_t /*bytes*/, Device /*device*/, Stream /*stream*/) {
  throw NotSupported(census().reason);
}

double microseconds_of(const std::function<void()>& /*enqueue*/, Device /*device*/, Stream /*stream*/) {
  throw NotSupported(census().reason);
}

Engine with_index_checks(Engine engine) { return engine; }

void raise_earlier_fault(Device /*device*/) {}

// NVTX comes with the CUDA toolkit.
void run_in_range(const Launch& launch, const Call& call, const std::string& /*name*/) { launch.run(call); }

}  // namespace verglas::gpu
