// Stands in for a profiler: NVTX loads it from NVTX_INJECTION64_PATH, and it prints every range.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <atomic>
#include <cinttypes>
#include <cstdio>

namespace {

nvtxRangeId_t begin(const char* text) {
  static std::atomic<nvtxRangeId_t> ranges = 0;
  const nvtxRangeId_t range = ++ranges;
  std::printf("begin %" PRIu64 " %s\n", range, text);
  return range;
}

void end(nvtxRangeId_t range) { std::printf("end %" PRIu64 "\n", range); }

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): the name that NVTX looks for
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size) == 0) return 0;
  *table[NVTX_CBID_CORE_RangeStartA] = reinterpret_cast<NvtxFunctionPointer>(begin);
  *table[NVTX_CBID_CORE_RangeEnd] = reinterpret_cast<NvtxFunctionPointer>(end);
  return 1;
}
