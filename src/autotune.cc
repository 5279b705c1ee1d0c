#include "verglas/autotune.h"

#include <chrono>
#include <cstring>

#include "core/bindings.h"
#include "core/extent.h"
#include "device/runtime.h"

namespace verglas {
namespace {

constexpr int kSamples = 5;
// A short plan is run many times in each sample, so that the clock's grain and one launch's latency do not count.
constexpr double kSampleMicroseconds = 1000;

// A copy of a tensor's bytes on the host.
class Backup {
 public:
  Backup(const TensorView& view, Stream stream)
      : first_(view.as<std::byte>() + extent_of(view).begin),
        bytes_(extent_of(view).bytes()),
        device_(view.device),
        stream_(stream) {
    if (device_.type == DeviceType::cpu) {
      std::memcpy(bytes_.data(), first_, bytes_.size());
    } else {
      gpu::read_back(bytes_.data(), first_, std::ssize(bytes_), device_, stream_);
    }
  }

  void restore() const {
    if (device_.type == DeviceType::cpu) {
      std::memcpy(first_, bytes_.data(), bytes_.size());
    } else {
      gpu::write(first_, bytes_.data(), std::ssize(bytes_), device_, stream_);
    }
  }

 private:
  std::byte* first_;
  std::vector<std::byte> bytes_;
  Device device_;
  Stream stream_;
};

double microseconds_of(const std::function<void()>& work, Device device, Stream stream) {
  if (device.type != DeviceType::cpu) return gpu::microseconds_of(work, device, stream);
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

double median_time(const Plan& plan, std::span<const Binding> bindings, Workspace workspace, Stream stream) {
  int repeats = 1;
  const auto sample = [&] {
    const auto work = [&] {
      for (int i = 0; i < repeats; ++i) plan.run(bindings, workspace, stream);
    };
    return microseconds_of(work, plan.device(), stream) / repeats;
  };
  sample();  // The first run loads the kernels.
  repeats += static_cast<int>(kSampleMicroseconds / std::max(sample(), 1.0));
  std::array<double, kSamples> samples{};
  std::ranges::generate(samples, sample);
  std::ranges::sort(samples);
  return samples[kSamples / 2];
}

}  // namespace

std::vector<Timing> autotune(const Graph& graph, std::span<const Binding> bindings, Workspace workspace, Stream stream,
                             const PlanOptions& options) {
  PlanOptions fitting = options;
  fitting.max_workspace_bytes = std::min(options.max_workspace_bytes.value_or(workspace.bytes), workspace.bytes);
  const Plan preferred = graph.plan(fitting);
  detail::check_bindings(preferred, bindings, workspace);

  std::vector<Backup> backups;
  const std::span<const Port> ports = preferred.ports();
  for (size_t i = 0; i < ports.size(); ++i) {
    if (ports[i].is_written && !ports[i].is_output && ports[i].spec.elements() > 0) {
      backups.emplace_back(detail::bound_view(ports, bindings, i), stream);
    }
  }
  std::vector<Timing> timings;
  for (const Plan& plan : graph.candidates(fitting)) {
    timings.push_back({plan, median_time(plan, bindings, workspace, stream)});
    for (const Backup& backup : backups) backup.restore();
  }
  std::ranges::stable_sort(timings, {}, &Timing::microseconds);
  return timings;
}

}  // namespace verglas
