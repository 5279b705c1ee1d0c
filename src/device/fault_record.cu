#include <sys/mman.h>

#include <atomic>
#include <mutex>

#include "device/context.h"
#include "device/fault_record.h"
#include "device/launch.cuh"
#include "device/runtime.h"

namespace verglas::gpu {
namespace {

// A mapping ends with its context, so each context has its own. None is ever freed: captured graphs hold the address.
struct Mapping {
  uint64_t context;
  Device device;
  FaultRecord *on_host, *on_device;
  const Mapping* next;
};

std::atomic<const Mapping*> newest_mapping = nullptr;

const Mapping* find_mapping(uint64_t context) {
  const Mapping* mapping = newest_mapping.load(std::memory_order_acquire);
  while (mapping != nullptr && mapping->context != context) mapping = mapping->next;
  return mapping;
}

// A capture refuses calls that it cannot record, unless the thread declares that they are no part of it.
FaultRecord* map_to_device(FaultRecord* record) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "setting the capture mode");
  void* address = nullptr;
  cudaError_t status = cudaHostRegister(record, sizeof(*record), cudaHostRegisterMapped | cudaHostRegisterPortable);
  if (status == cudaSuccess) status = cudaHostGetDevicePointer(&address, record, 0);
  check(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture mode");
  check(status, "mapping the record of bad indices");
  return static_cast<FaultRecord*>(address);
}

const Mapping* add_mapping(uint64_t context, Device device) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (const Mapping* known = find_mapping(context)) return known;
  // Memory from cudaHostAlloc would vanish with the context, under the host's reads.
  void* page = mmap(nullptr, sizeof(FaultRecord), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw std::bad_alloc();
  auto* record = new (page) FaultRecord;
  const auto* mapping = new Mapping{context, device, record, map_to_device(record), newest_mapping.load()};
  newest_mapping.store(mapping, std::memory_order_release);
  return mapping;
}

void raise_if_full(FaultRecord& record) {
  const std::atomic_ref<uint32_t> state(record.state);
  uint32_t seen = state.load(std::memory_order_relaxed);
  if (seen != FaultRecord::kFull || !state.compare_exchange_strong(seen, FaultRecord::kBusy)) return;
  const std::string_view op = record.op;
  const rules::Fault fault = record.fault;
  state.store(FaultRecord::kEmpty);
  throw InvalidArgument(concat(op, ": ", describe(fault)));
}

}  // namespace

FaultRecord* fault_record(Device device) {
  const DeviceGuard guard(device);
  const uint64_t context = current_context_id();
  const Mapping* known = find_mapping(context);
  return (known != nullptr ? known : add_mapping(context, device))->on_device;
}

void raise_earlier_fault(Device device) {
  for (const Mapping* at = newest_mapping.load(std::memory_order_acquire); at != nullptr; at = at->next) {
    if (at->device == device) raise_if_full(*at->on_host);
  }
}

}  // namespace verglas::gpu
