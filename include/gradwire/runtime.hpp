// One rank's gradwire: it joins the job, runs the background coordinator and owns all state.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/group.hpp"
#include "gradwire/options.hpp"

namespace gradwire {

/// This rank's counters since start-up.
struct Stats {
  /// Everything handed to other ranks, through MPI or shared memory, negotiation included.
  std::uint64_t bytes_sent = 0;
  /// The part of bytes_sent that went to other hosts.
  std::uint64_t bytes_sent_between_hosts = 0;
  /// The size of the gradients given to a codec, and of what it made of them.
  std::uint64_t bytes_before_compression = 0;
  std::uint64_t bytes_after_compression = 0;
  std::uint64_t operations = 0;
  std::uint64_t slices = 0;
  std::uint64_t negotiation_rounds = 0;
  std::uint64_t negotiation_bytes = 0;
  /// Time that callers spent waiting for operations.
  double seconds_blocked = 0;
  /// Time in which slices of collectives were in flight, which no late rank adds to.
  double seconds_in_transfer = 0;
  /// The part of that in which this host's processor ran their codecs.
  double seconds_in_codecs = 0;
  /// As last measured: this rank's share of the link to other hosts, and the longest round trip.
  double link_bytes_per_second = 0;
  double round_trip_seconds = 0;
  /// For each rank of the job, the operations and store rounds that it was the last to submit to.
  std::vector<std::uint64_t> times_last{};

  /// The rank with the most times_last, or -1 while there are none.
  [[nodiscard]] int most_often_last() const {
    const auto most = std::max_element(times_last.begin(), times_last.end());
    return most == times_last.end() || *most == 0 ? -1
                                                  : static_cast<int>(most - times_last.begin());
  }
};

/// What a job runs on, for people to read.
struct Info {
  std::string version;
  std::string mpi_library;
  std::string simd;
  /// The host of each rank.
  std::vector<std::string> hosts;
  /// Each way of moving bytes, and whether or why not it is in use.
  std::vector<std::pair<std::string, std::string>> backends;
  /// The settings in force, by their names in Options.
  std::map<std::string, std::string> settings;
};

class Runtime : public Group {
 public:
  /// Collective. Initialises MPI unless the program has. With no launcher, a job of one rank.
  explicit Runtime(const Options& options = {});
  /// Calls shutdown(), or abort() while an exception unwinds the stack.
  ~Runtime();
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;

  /// This rank's position on its host, and the number of ranks there.
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] int local_size() const;
  /// The same among the ranks, one on each host, that share this local_rank().
  [[nodiscard]] int cross_rank() const;
  [[nodiscard]] int cross_size() const;

  /// Collective over the whole job, with the same `ranks` everywhere. Groups negotiate and
  /// schedule on their own, so a slow one holds up no other. Add and remove them from one thread.
  Group new_group(std::vector<int> ranks);
  /// Collective over the whole job. Waits for the group's pending operations, then frees it.
  void remove_group(const Group& group);

  /// Collective. Rank 0 writes a trace of every rank's operations to `path`, for Perfetto, until
  /// stop_timeline, the next start_timeline or shutdown.
  void start_timeline(const std::string& path);
  /// Collective. The trace is complete when this returns on rank 0.
  void stop_timeline();

  [[nodiscard]] Stats stats() const;
  /// That of stats(), without waiting for the lock that it takes.
  [[nodiscard]] double seconds_blocked() const;
  [[nodiscard]] Info info() const;
  /// Adds a plugin's line to this rank's log, at the level `info`.
  void log(const std::string& line) const;

  /// Leaves the job, and blocks until the other ranks have too, for as long as they answer. What
  /// this rank has submitted may still finish; other operations that need it fail with PeerError.
  /// Calling it again does nothing.
  void shutdown();

  /// Ends the job: every pending and later call fails on every rank, with `reason`. The process
  /// will exit non-zero without waiting for its peers.
  void abort(const std::string& reason);

 private:
  explicit Runtime(const std::shared_ptr<Driver>& driver);

  /// Collective over the job: gives `group` its lane, with a shared ring if it can have one.
  void open(Group& group);
  /// Collective over the job: every rank's `text`.
  std::vector<std::string> gather_text(const std::string& name, const std::string& text);

  int exceptions_at_start_;
  /// The channel of the group that uses each block of MPI tags.
  std::map<int, std::uint64_t> tag_blocks_;
  std::string shared_memory_status_;
  std::uint64_t timeline_channel_ = 0;
};

}  // namespace gradwire
