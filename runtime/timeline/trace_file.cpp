#include "runtime/timeline/trace_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <system_error>

#include "gradwire/error.hpp"

namespace gradwire {
namespace {

constexpr std::string_view kEnding = "\n]\n";

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

TraceFile::TraceFile(const std::string& path, int ranks) : file_(path, std::ios::binary) {
  for (int rank = 0; rank < ranks; ++rank) {
    unwritten_ +=
        fmt::format(R"({}{{"ph":"M","pid":{},"name":"process_name","args":{{"name":"rank {}"}}}})",
                    rank == 0 ? "[\n" : ",\n", rank, rank);
  }
  if (!flush()) {
    throw InvalidArgument(fmt::format("cannot write the timeline to '{}': {}", path,
                                      std::generic_category().message(errno)));
  }
}

void TraceFile::begin(int rank, std::uint64_t track, std::string_view name, Duration time,
                      std::string_view detail) {
  add('b', rank, track, name, time, detail);
}

void TraceFile::end(int rank, std::uint64_t track, std::string_view name, Duration time) {
  add('e', rank, track, name, time, {});
}

void TraceFile::add(char phase, int rank, std::uint64_t track, std::string_view name, Duration time,
                    std::string_view detail) {
  unwritten_ += ",\n";
  unwritten_ += fmt::format(
      R"({{"ph":"{}","cat":"gradwire","pid":{},"id2":{{"local":"{:#x}"}},"ts":{:.3f},"name":{})",
      phase, rank, track, to_seconds(std::max(time, Duration{})) * 1e6, json_string(name));
  if (!detail.empty()) unwritten_ += fmt::format(R"(,"args":{{"detail":{}}})", json_string(detail));
  unwritten_ += '}';
}

bool TraceFile::flush() {
  if (unwritten_.empty()) return file_.good();
  unwritten_ += kEnding;
  file_ << unwritten_ << std::flush;
  file_.seekp(-std::ssize(kEnding), std::ios::cur);
  unwritten_.clear();
  return file_.good();
}

}  // namespace gradwire
