#include "gradwire/runtime.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "collectives/device/cuda.hpp"
#include "collectives/device/link.hpp"
#include "collectives/shm/shared_memory.hpp"
#include "runtime/driver.hpp"
#include "runtime/lane/lane.hpp"

namespace gradwire {
namespace {

std::vector<int> all_ranks(const Driver& driver) {
  std::vector<int> ranks(static_cast<std::size_t>(driver.topology().size()));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

// The same on every rank. Inside one host a small ring stays in the cache; between hosts a slice
// keeps its place while it crosses the network, so the ring must hold the window.
std::size_t ring_bytes_for(const Topology& placement, const Connection& connection) {
  if (placement.hosts() == 1) return round_up(2 * host_slice_bytes(placement.size()), 4096);
  constexpr std::size_t kMiB = std::size_t{1} << 20;
  if (connection.placement.latency >= 10 * kLongDelay) return 64 * kMiB;
  const std::size_t wanted = connection.settings.pace.slice_bytes.value_or(
      static_cast<std::size_t>(placement.size()) * (32 << 10));
  return round_up(std::clamp(4 * wanted, 8 * kMiB, 32 * kMiB), 4096);
}

// Inside one host a slice streams through the ring. It may be long, and is cheaper for that.
void fit_slices_to_ring(PlanRules& rules, const Topology& placement, const PaceSettings& pace,
                        std::size_t ring_bytes) {
  if (placement.hosts() > 1) {
    rules.max_dense_slice_bytes = ring_bytes / 4;
  } else if (!pace.slice_bytes) {
    const std::size_t slice_bytes = host_slice_bytes(placement.size());
    rules.dense_limits = {8 * slice_bytes, pace.limits(slice_bytes).fusion_bytes};
  }
}

// The number of hosts, among the first `hosts`, that have a rank with this one's local rank.
int hosts_with_peer(const Topology& topology, int hosts) {
  int count = 0;
  for (int host = 0; host < hosts; ++host) {
    if (std::ssize(topology.members(host)) > topology.index_of(topology.rank())) ++count;
  }
  return count;
}

}  // namespace

Runtime::Runtime(const Options& options) : Runtime(std::make_shared<Driver>(options)) {}

Runtime::Runtime(const std::shared_ptr<Driver>& driver)
    : Group(driver, all_ranks(*driver)), exceptions_at_start_(std::uncaught_exceptions()) {
  open(*this);
  if (const std::string& path = driver_->connection().settings.timeline; !path.empty()) {
    try {
      start_timeline(path);
    } catch (const InvalidArgument&) {
      shutdown();  // every rank is here, and may try again with another path
      throw;
    }
  }
  const Topology& topology = driver_->topology();
  driver_->connection().log(Severity::kInfo,
                            fmt::format("started: {} ranks on {} hosts; shared memory {}", size(),
                                        topology.hosts(), shared_memory_status_));
}

Runtime::~Runtime() {
  try {
    if (std::uncaught_exceptions() > exceptions_at_start_) abort("an exception ended it");
    shutdown();
  } catch (...) {
    mpi_process::mark_failed();  // exiting non-zero is then what ends the other ranks
  }
}

int Runtime::local_rank() const { return driver_->topology().index_of(rank()); }

int Runtime::local_size() const {
  return static_cast<int>(driver_->topology().neighbours().size());
}

int Runtime::cross_rank() const {
  return hosts_with_peer(driver_->topology(), driver_->topology().host());
}

int Runtime::cross_size() const {
  return hosts_with_peer(driver_->topology(), driver_->topology().hosts());
}

std::vector<std::string> Runtime::gather_text(const std::string& name, const std::string& text) {
  const TensorView own = allocate(DType::kUInt8, {std::ssize(text) + 1});
  std::copy_n(text.c_str(), text.size() + 1, static_cast<char*>(own.data));
  const Handle handle = allgather_async(own, {.name = name});
  const char* next = static_cast<const char*>(handle.wait().data);
  std::vector<std::string> texts;
  for (const std::int64_t length : handle.received_splits()) {
    if (length == 0) throw PeerError(name + " needs every rank, and one has called join");
    texts.emplace_back(std::exchange(next, next + length));
  }
  return texts;
}

void Runtime::open(Group& group) {
  const Connection& connection = driver_->connection();
  int block = 0;
  while (tag_blocks_.contains(block)) ++block;
  if (block >= connection.transport->max_tag() / tags_per_group(*connection.transport)) {
    throw InvalidArgument(fmt::format("this MPI has tags for {} groups: remove one first", block));
  }
  driver_->with_coordinator([&](Coordinator& coordinator) {
    group.channel_ = coordinator.reserve_channel();
    if (group.rank_ >= 0) group.lane_ = coordinator.open_lane(group.channel_, group.ranks_, block);
  });
  tag_blocks_[block] = group.channel_;

  std::optional<SharedMemory> segment;
  const Topology* placement = group.lane_ ? &group.lane_->fabric().placement : nullptr;
  const bool wanted = placement != nullptr && connection.settings.shared_memory &&
                      placement->hosts() < placement->size();
  const std::size_t ring_bytes = wanted ? ring_bytes_for(*placement, connection) : 0;
  const int neighbours = wanted ? static_cast<int>(placement->neighbours().size()) : 1;
  const std::size_t segment_bytes = SharedRing::mapping_bytes(neighbours, ring_bytes);
  const int creator =
      neighbours > 1 ? group.ranks_[static_cast<std::size_t>(placement->neighbours().front())] : -1;
  if (creator == rank()) segment.emplace(segment_bytes);
  // Once this returns, every member has opened its lane.
  const auto keys = gather_text("gradwire.open_group", segment ? segment->key() : "");
  if (creator >= 0 && !segment)
    segment.emplace(segment_bytes, keys[static_cast<std::size_t>(creator)]);

  const auto problems = gather_text("gradwire.attach", segment ? segment->problem() : "");
  const auto problem = std::find_if(problems.begin(), problems.end(),
                                    [](const std::string& text) { return !text.empty(); });
  std::string status = wanted                              ? "in use"
                       : connection.settings.shared_memory ? "not needed: one rank a host"
                                                           : "turned off";
  if (problem != problems.end()) {
    status = fmt::format(
        "not in use, so the ranks of a host reduce through MPI, more slowly: "
        "rank {} {}",
        problem - problems.begin(), *problem);
    if (group.rank_ == 0) connection.log(Severity::kWarning, "shared memory is " + status);
  } else if (wanted) {
    driver_->with_coordinator([&](Coordinator&) {
      fit_slices_to_ring(group.lane_->rules(), *placement, connection.settings.pace, ring_bytes);
      group.lane_->fabric().rings_in_use = true;
      if (!segment) return;
      group.lane_->fabric().ring.emplace(segment->mapping(), neighbours,
                                         placement->index_of(group.rank_), ring_bytes);
    });
  }
  if (&group == this) shared_memory_status_ = std::move(status);
}

Group Runtime::new_group(std::vector<int> ranks) {
  if (std::ssize(ranks) > size()) {
    throw InvalidArgument(fmt::format("a group cannot have more than the job's {} ranks", size()));
  }
  std::sort(ranks.begin(), ranks.end());
  const std::string listed = fmt::format("[{}]", fmt::join(ranks, ", "));
  if (ranks.empty() || ranks.front() < 0 || ranks.back() >= size() ||
      std::adjacent_find(ranks.begin(), ranks.end()) != ranks.end()) {
    throw InvalidArgument(fmt::format(
        "a group needs one or more distinct ranks from 0 to {}, not {}", size() - 1, listed));
  }
  const std::vector<std::string> lists = gather_text("gradwire.new_group", listed);
  const auto other = std::adjacent_find(lists.begin(), lists.end(), std::not_equal_to());
  if (other != lists.end()) {
    const auto first = other - lists.begin();
    throw MismatchError(
        fmt::format("new_group needs the same ranks everywhere; rank {}: {}; rank {}: {}", first,
                    other[0], first + 1, other[1]));
  }
  Group group(driver_, std::move(ranks));
  open(group);
  return group;
}

void Runtime::remove_group(const Group& group) {
  const auto block = std::find_if(tag_blocks_.begin(), tag_blocks_.end(), [&](const auto& entry) {
    return entry.second == group.channel_;
  });
  if (group.driver_ != driver_ || group.channel_ == channel_ || block == tag_blocks_.end()) {
    throw InvalidArgument("only a live group from this runtime's new_group can be removed");
  }
  const auto channels = gather_text("gradwire.remove_group", std::to_string(group.channel_));
  if (std::adjacent_find(channels.begin(), channels.end(), std::not_equal_to()) != channels.end()) {
    throw MismatchError("remove_group needs the same group on every rank");
  }
  if (group.lane_) {
    driver_->close(group.channel_);
    driver_->with_coordinator([&](Coordinator&) {
      group.lane_->residuals().clear();
      group.lane_->fabric().ring.reset();
      group.lane_->fabric().pool = {};
    });
  }
  tag_blocks_.erase(block);
}

Stats Runtime::stats() const {
  Stats stats;
  driver_->with_coordinator([&](Coordinator& coordinator) {
    stats = coordinator.stats();
    if (coordinator.shape().hosts == 1) return;
    stats.link_bytes_per_second = coordinator.window().pacer().link_rate();
    stats.round_trip_seconds = 2 * to_seconds(coordinator.longest_delay());
  });
  stats.seconds_blocked = seconds_blocked();
  return stats;
}

double Runtime::seconds_blocked() const { return driver_->seconds_blocked(); }

void Runtime::log(const std::string& line) const {
  driver_->connection().log(Severity::kInfo, line);
}

Info Runtime::info() const {
  const Connection& connection = driver_->connection();
  const gpu::CudaStatus cuda = gpu::cuda_status();
  std::string gpu_route;
  driver_->with_coordinator([&](Coordinator&) { gpu_route = lane().link().status(); });
  return {.version = GRADWIRE_VERSION,
          .mpi_library = mpi_process::library_version(),
          .simd = std::string(simd_level()),
          .hosts = connection.host_names,
          .backends = {{"mpi", "in use"},
                       {"shared memory", shared_memory_status_},
                       {"cuda", cuda.cuda},
                       {"nccl", cuda.nccl},
                       {"gpu route", gpu_route}},
          .settings = with_defaults(connection.setting_texts)};
}

void Runtime::shutdown() { driver_->shutdown(); }

void Runtime::abort(const std::string& reason) { driver_->abort(reason); }

}  // namespace gradwire
