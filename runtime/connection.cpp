#include "runtime/connection.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <utility>

#include "collectives/shm/shared_memory.hpp"
#include "collectives/transport/mpi_process.hpp"

namespace gradwire {
namespace {

// What each rank tells all others at start-up.
struct Greeting {
  std::string version = GRADWIRE_VERSION;
  std::string host_name;
  int host_leader = 0;
  std::string settings_error;
  SettingTexts settings;

  [[nodiscard]] std::string write() const {
    WireWriter writer;
    writer.text(version);
    writer.text(host_name);
    writer.choice(host_leader);
    writer.text(settings_error);
    writer.number(settings.size());
    for (const auto& [name, value] : settings) {
      writer.text(name);
      writer.text(value);
    }
    return {reinterpret_cast<const char*>(writer.bytes().data()), writer.bytes().size()};
  }

  static Greeting read(const std::string& text, int size) {
    WireReader reader(std::as_bytes(std::span(text)));
    Greeting greeting;
    if (const std::string_view theirs = reader.text(); theirs != greeting.version) {
      throw StateError(fmt::format("this rank runs gradwire {} and another {}: install one version",
                                   greeting.version, theirs));
    }
    greeting.host_name = reader.text();
    greeting.host_leader = reader.choice(size - 1);
    greeting.settings_error = reader.text();
    for (std::size_t count = reader.length(); count > 0; --count) {
      const std::string name(reader.text());
      greeting.settings[name] = reader.text();
    }
    return greeting;
  }
};

Greeting own_greeting(const Options& options, std::vector<std::string>& warnings) {
  Greeting greeting;
  std::array<char, 256> host_name{};
  gethostname(host_name.data(), host_name.size() - 1);
  greeting.host_name = host_name.data();

  std::vector<std::string> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);
  try {
    greeting.settings = read_settings(options, environment, warnings);
  } catch (const InvalidArgument& error) {
    greeting.settings_error = error.what();  // thrown later, so that the others do not wait for us
  }
  return greeting;
}

std::size_t socket_buffer_bytes() {
  const auto most = [](const char* setting) {
    std::size_t bytes = 0;
    std::ifstream(setting) >> bytes >> bytes >> bytes;  // the least, the first and the most
    return bytes;
  };
  // Up to half of a receiver's buffer goes to overhead.
  return std::min(most("/proc/sys/net/ipv4/tcp_wmem"), most("/proc/sys/net/ipv4/tcp_rmem") / 2);
}

// Without shared doorbells the ranks of a host still find each other's messages, after a nap.
std::vector<Doorbell*> hang_doorbells(Connection& connection, Communicator& communicator) {
  const Topology topology(connection.placement.host_ids, communicator.rank());
  const std::vector<int>& neighbours = topology.neighbours();
  std::vector<Doorbell*> doorbells(connection.host_names.size());
  std::optional<SharedMemory> segment;
  const std::size_t bytes = neighbours.size() * sizeof(Doorbell);
  const bool wanted = neighbours.size() > 1 && connection.settings.shared_memory;
  if (wanted && communicator.rank() == neighbours.front()) segment.emplace(bytes);
  const std::vector<std::string> keys = communicator.gather(segment ? segment->key() : "");
  if (wanted && !segment)
    segment.emplace(bytes, keys[static_cast<std::size_t>(neighbours.front())]);
  if (!segment || !segment->mapping()) {
    const auto own = std::make_shared<Doorbell>();
    connection.doorbell_memory = own;
    connection.doorbell = own.get();
    return doorbells;
  }
  connection.doorbell_memory = segment->mapping();
  auto* next = static_cast<Doorbell*>(segment->mapping().get());
  for (const int rank : neighbours) doorbells[static_cast<std::size_t>(rank)] = next++;
  connection.doorbell = doorbells[static_cast<std::size_t>(communicator.rank())];
  return doorbells;
}

}  // namespace

Connection connect(const Options& options) {
  std::vector<std::string> warnings;
  Greeting own = own_greeting(options, warnings);
  if (!mpi_process::start()) {
    warnings.emplace_back(
        "MPI was initialised without MPI_THREAD_MULTIPLE: the program must not call MPI itself "
        "until gradwire has shut down");
  }
  auto communicator =
      std::make_unique<Communicator>(options.communicator, to_settings(own.settings).timeout);
  own.host_leader = communicator->host_leader();

  Connection connection;
  std::vector<SettingTexts> settings;
  for (const std::string& text : communicator->gather(own.write())) {
    Greeting greeting = Greeting::read(text, communicator->size());
    const auto rank = static_cast<int>(settings.size());
    if (!greeting.settings_error.empty()) {
      throw InvalidArgument(fmt::format("{} (on rank {})", greeting.settings_error, rank));
    }
    settings.push_back(std::move(greeting.settings));
    connection.host_names.push_back(std::move(greeting.host_name));
    connection.placement.host_ids.push_back(greeting.host_leader);
  }
  connection.setting_texts = reconcile_settings(settings, communicator->rank());
  connection.settings = to_settings(connection.setting_texts);
  connection.log = make_stderr_log(communicator->rank(), connection.settings.log_level);
  for (const std::string& warning : warnings) connection.log(Severity::kWarning, warning);
  communicator->set_timeout(connection.settings.timeout);

  std::vector<Doorbell*> doorbells = hang_doorbells(connection, *communicator);
  connection.placement.latency = communicator->measure_latency();
  connection.placement.socket_buffer_bytes = socket_buffer_bytes();
  connection.transport =
      std::make_unique<MpiTransport>(std::move(communicator), std::move(doorbells));
  return connection;
}

}  // namespace gradwire
