// Where the store's benchmarks put their checkpoints.
#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <filesystem>
#include <string>

#include "bench/harness/job.hpp"
#include "gradwire/error.hpp"

namespace gradwire::bench {

/// A new folder with one name on all ranks, which rank 0 removes again.
class ScratchFolder {
 public:
  ScratchFolder(const Job& job, const std::filesystem::path& parent)
      : removes_(job.rank() == 0),
        path_(parent / fmt::format("gradwire-bench-{:.0f}", job.sum(removes_ ? getpid() : 0))) {
    if (job.sum(std::filesystem::exists(path_) ? 1 : 0) > 0) {
      throw InvalidArgument(fmt::format("{} is in the way: choose another --folder", path()));
    }
  }
  ~ScratchFolder() {
    std::error_code ignored;
    if (removes_) std::filesystem::remove_all(path_, ignored);
  }
  [[nodiscard]] std::string path() const { return path_; }

 private:
  bool removes_;
  std::filesystem::path path_;
};

}  // namespace gradwire::bench
