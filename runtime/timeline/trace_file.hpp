// Writes spans as a trace that Perfetto opens. The file is whole JSON after every flush, so the
// trace of a job that failed opens too.
#pragma once

#include <cstdint>
#include <fstream>
#include <string>
#include <string_view>

#include "common/time.hpp"

namespace gradwire {

class TraceFile {
 public:
  /// Throws InvalidArgument if `path` cannot be written.
  TraceFile(const std::string& path, int ranks);

  /// Spans of one `track` nest, and the first names it. Times count from the start of the trace,
  /// and earlier ones are moved up to it, since Perfetto would drop them.
  void begin(int rank, std::uint64_t track, std::string_view name, Duration time,
             std::string_view detail = {});
  void end(int rank, std::uint64_t track, std::string_view name, Duration time);

  /// Returns whether everything so far has been written.
  bool flush();

 private:
  void add(char phase, int rank, std::uint64_t track, std::string_view name, Duration time,
           std::string_view detail);

  std::ofstream file_;
  std::string unwritten_;
};

}  // namespace gradwire
