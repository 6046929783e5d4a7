// This rank's ties to the rest of the job: settings agreed, hosts found, MPI and shared memory set
// up. Everything here happens once, at start-up.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "collectives/transport/mpi_transport.hpp"
#include "runtime/coordinator.hpp"

namespace gradwire {

struct Connection {
  SettingTexts setting_texts;
  Settings settings;
  Log log;
  Placement placement;
  std::vector<std::string> host_names;
  /// Holds the doorbells of this host's ranks.
  std::shared_ptr<void> doorbell_memory;
  Doorbell* doorbell = nullptr;
  std::unique_ptr<MpiTransport> transport;
};

/// Collective. A bad or conflicting setting on any rank throws InvalidArgument on all.
Connection connect(const Options& options);

}  // namespace gradwire
