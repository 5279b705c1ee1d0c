#include "engines/cpu/engine.h"

#include <omp.h>
#include <pthread.h>

namespace verglas::cpu {

// Everything in the folders below this one is compiled once for each of these namespaces.
namespace baseline {
std::vector<Kernel> kernels();
}
namespace avx2 {
std::vector<Kernel> kernels();
}
namespace avx512 {
std::vector<Kernel> kernels();
}

namespace {

// libgomp keeps a pool of workers for each thread that has run a parallel region. The child of a `fork` would inherit
// the pool without its workers, and wait for them for ever. So the forking thread ends its own first, and parent and
// child each start new ones on demand. The same goes for any other user of this libgomp, such as PyTorch.
void end_workers() { omp_pause_resource_all(omp_pause_soft); }

}  // namespace

std::vector<Engine> engines() {
  [[maybe_unused]] static const int registered = pthread_atfork(end_workers, nullptr, nullptr);
  std::vector<Engine> found;
  const auto add = [&](std::vector<Kernel> kernels) {
    found.push_back({.name = "cpu", .device_type = DeviceType::cpu, .kernels = std::move(kernels)});
  };
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    add(avx512::kernels());
  }
  if (has_avx2) add(avx2::kernels());
#endif
  add(baseline::kernels());
  return found;
}

DeviceInfo query_device() {
  const int threads = omp_get_max_threads();
  return {
      .device = Device::cpu(), .name = concat(threads, threads == 1 ? " thread" : " threads"), .processors = threads};
}

}  // namespace verglas::cpu
