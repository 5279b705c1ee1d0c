// The ops and engines that come with Verglas, and the devices of this machine.
#pragma once

#include "verglas/engine.h"

namespace verglas {

std::string_view version();

/// Every op, with default options.
std::span<const Op> builtin_ops();
/// The one called `name`. Throws `InvalidArgument` if there is none.
const Op& builtin_op(std::string_view name);

/// `blackwell`, `hopper`, `cuda`, `cpu` and `reference`, in order of preference. All are listed in every build. The
/// first and the last run only when they are named.
std::span<const Engine> builtin_engines();

/// Throws `NotSupported`, with the reason, if the device cannot be used.
DeviceInfo query_device(Device device);

/// The GPUs that can be used, then the CPU.
std::vector<DeviceInfo> devices();

struct EngineStatus {
  std::string name;
  /// The devices of this machine that it serves.
  std::vector<Device> devices;
  /// Why there are none.
  std::string reason;
};

/// What each built-in engine can do on this machine.
std::vector<EngineStatus> engine_status();

}  // namespace verglas
