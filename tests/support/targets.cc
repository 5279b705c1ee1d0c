#include "support/targets.h"

#include "engines/cpu/engine.h"

namespace verglas::test {
namespace {

const Engine& builtin(std::string_view name) { return *std::ranges::find(builtin_engines(), name, &Engine::name); }

Target gpu_target(std::vector<Engine> engines) {
  const std::vector<EngineStatus> statuses = engine_status();
  const EngineStatus& status = *std::ranges::find(statuses, engines.front().name, &EngineStatus::name);
  return {status.name, std::move(engines), status.devices.empty() ? Device::cuda() : status.devices[0], status.reason};
}

}  // namespace

const Target& reference() {
  static const Target target = [] {
    Engine engine = builtin("reference");
    engine.automatic = true;
    return Target{"reference", {engine}, Device::cpu(), ""};
  }();
  return target;
}

std::vector<Target> all_targets() {
  std::vector<Target> targets;
  const std::vector<Engine> cpus = cpu::engines();
  targets.reserve(cpus.size() + 2);
  const std::array names{"cpu_baseline", "cpu_avx2", "cpu_avx512"};
  // They share their source, so the sanitizers need only the one whose vectors reach furthest past the end of a row.
  for (size_t i = VERGLAS_SANITIZE ? cpus.size() - 1 : 0; i < cpus.size(); ++i)
    targets.push_back({names.at(i), {cpus[cpus.size() - 1 - i]}, Device::cpu(), ""});
  targets.push_back(gpu_target({builtin("cuda")}));
  targets.push_back(gpu_target({builtin("hopper"), builtin("cuda")}));
  return targets;
}

std::vector<Target> targets_of(std::initializer_list<std::string_view> engines) {
  std::vector<Target> targets = all_targets();
  std::erase_if(targets,
                [&](const Target& target) { return std::ranges::count(engines, target.engines[0].name) == 0; });
  return targets;
}

DeviceInfo made_up_gpu(int compute_capability) {
  const int64_t kibibytes = compute_capability == 80                               ? 163
                            : compute_capability < 90 || compute_capability >= 120 ? 99
                                                                                   : 227;
  return {.device = Device::cuda(),
          .name = concat("made-up sm_", compute_capability),
          .compute_capability = compute_capability,
          .processors = compute_capability == 80 ? 108 : 132,
          .shared_memory_per_block = kibibytes * 1024,
          .l2_bytes = int64_t{50} << 20};
}

void skip_if_unavailable(const Target& target) {
  if (target.unavailable.empty()) return;
  const char* required = std::getenv("VERGLAS_REQUIRE_GPU");
  if (required != nullptr && std::string_view(required) == "1") FAIL() << target.unavailable;
  GTEST_SKIP() << target.unavailable;
}

}  // namespace verglas::test
