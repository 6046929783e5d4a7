// Finds libgradwire_nccl.so beside libgradwire.
#include <dlfcn.h>

#include <filesystem>

#include "collectives/device/cuda.hpp"
#include "collectives/nccl/library.hpp"

namespace gradwire::gpu {
namespace {

LoadedNccl load() {
  if (nccl_built() == 0) return {nullptr, "was built without NCCL"};
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load), &self);
  const auto path = std::filesystem::path(self.dli_fname).replace_filename("libgradwire_nccl.so");
  void* const module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = module == nullptr ? nullptr : dlsym(module, "gradwire_nccl_library");
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread
  if (entry == nullptr) return {nullptr, std::string("cannot load NCCL: ") + dlerror()};
  return {reinterpret_cast<decltype(&gradwire_nccl_library)>(entry)(), {}};
}

}  // namespace

int nccl_built() { return GRADWIRE_NCCL_VERSION; }

const LoadedNccl& load_nccl() {
  static const LoadedNccl kLoaded = load();
  return kLoaded;
}

}  // namespace gradwire::gpu
