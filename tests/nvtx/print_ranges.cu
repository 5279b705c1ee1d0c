// NVTX loads this as it would a profiler. It prints each domain, and each range between brackets.
#include <nvtx3/nvToolsExt.h>

#include <cstdio>

namespace {

nvtxDomainHandle_t create_domain(const char* name) {
  std::printf("domain %s\n", name);
  return nullptr;
}

int push(nvtxDomainHandle_t /*domain*/, const nvtxEventAttributes_t* range) {
  std::printf("[%s", range->message.ascii);
  return 0;
}

int pop(nvtxDomainHandle_t /*domain*/) {
  std::puts("]");
  return 0;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): NVTX looks for this name
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  NvtxFunctionTable slots = nullptr;
  unsigned count = 0;
  static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &slots, &count);
  *slots[NVTX_CBID_CORE2_DomainCreateA] = reinterpret_cast<NvtxFunctionPointer>(create_domain);
  *slots[NVTX_CBID_CORE2_DomainRangePushEx] = reinterpret_cast<NvtxFunctionPointer>(push);
  *slots[NVTX_CBID_CORE2_DomainRangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}
