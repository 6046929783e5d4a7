// What libgradwire_nccl.so offers. It is a module of its own, loaded on first use, because a
// process gets one libnccl.so.2: linked at start-up, ours could displace the newer one that PyTorch
// needs.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "collectives/device/backend.hpp"

namespace gradwire::gpu {

class NcclLibrary {
 public:
  /// Runs its argument with the rank's GPU current. Any thread may call it, at any time.
  using OnDevice = std::function<void(const std::function<void()>&)>;

  [[nodiscard]] virtual NcclId new_id() const = 0;
  [[nodiscard]] virtual std::unique_ptr<NcclCommunicator> start(const NcclMember& member,
                                                                Stream stream,
                                                                OnDevice on_device) const = 0;

 protected:
  ~NcclLibrary() = default;
};

struct LoadedNccl {
  const NcclLibrary* library = nullptr;
  /// Why there is none, as Backend::nccl_problem words it.
  std::string problem;
};

/// Loads the module, once.
const LoadedNccl& load_nccl();

}  // namespace gradwire::gpu

extern "C" const gradwire::gpu::NcclLibrary* gradwire_nccl_library();
