// The settings of a Runtime. A field left unset takes its GRADWIRE_* variable, then rank 0's
// value, then the default.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace gradwire {

struct Options {
  /// The size of a slice. By default it follows the job's shape and the observed link.
  std::optional<std::size_t> slice_bytes{};
  /// Small tensors are fused up to this size; 0 turns fusion off. By default, one slice.
  std::optional<std::size_t> fusion_bytes{};
  /// The bytes in flight at once. By default it follows the observed link.
  std::optional<std::size_t> window_bytes{};
  /// "priority" (the default) or "fifo".
  std::optional<std::string> schedule{};
  /// "auto" (the default) for gradwire's algorithms, or "mpi" for the MPI library's allreduce.
  std::optional<std::string> algorithm{};
  /// Whether the ranks of a host reduce through shared memory (the default).
  std::optional<bool> shared_memory{};
  /// How GPU tensors travel: "nccl", "staged" through the host and MPI, or "auto" (the default) for
  /// NCCL wherever it can be used.
  std::optional<std::string> gpu_route{};
  /// 60 by default; 0 for never.
  std::optional<double> stall_warning_seconds{};
  /// 1800 by default; 0 for never.
  std::optional<double> timeout_seconds{};
  /// How long a rank may give no sign of life. 0, the default, for no limit.
  std::optional<double> peer_timeout_seconds{};
  /// A file that receives a trace of every tensor.
  std::optional<std::string> timeline{};
  /// "trace", "debug", "info", "warning" (the default), "error" or "off".
  std::optional<std::string> log_level{};

  /// The job's communicator as MPI_Comm_c2f gives it, which keeps <mpi.h> out of this header.
  /// MPI_COMM_WORLD by default. gradwire works on a duplicate.
  std::optional<int> communicator{};
  /// Called about 20 times a second on a thread that is blocked in gradwire, with no lock held.
  /// What it throws ends the wait, not the operation. Python delivers Ctrl-C through it.
  std::function<void()> while_blocked{};

  /// Sets a field from text, as its variable would: set("slice_bytes", "256K"). Throws
  /// InvalidArgument for an unknown name or a malformed value.
  void set(std::string_view name, std::string_view value);
};

/// Reads "4096", "64K", "1.5MiB", "2gb". Every suffix is a power of 1024, in any case.
std::size_t parse_bytes(std::string_view text);

}  // namespace gradwire
