#include "runtime/timeline/trace_file.hpp"

#include <fmt/compile.h>
#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "gradwire/error.hpp"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kEnding = "\n]\n";
constexpr std::size_t kMostWaitingBytes = std::size_t{64} << 20;
constexpr Duration kLongestDrain = 2s;

void append_string(std::string& json, std::string_view text) {
  const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (std::all_of(text.begin(), text.end(), is_plain)) {
    json.append("\"").append(text).append("\"");
  } else {
    json += nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }
}

std::string to_json(const std::vector<TraceFile::Batch>& batches) {
  std::string json;
  for (const TraceFile::Batch& batch : batches) {
    for (const TraceFile::Event& event : batch.events) {
      const auto nanoseconds = std::max(event.time, 0ns).count();
      json += ",\n";
      json += fmt::format(
          FMT_COMPILE(
              R"({{"ph":"{}","cat":"gradwire","pid":{},"id2":{{"local":"{:#x}"}},"ts":{}.{:03},"name":)"),
          event.begins ? 'b' : 'e', batch.rank, event.track, nanoseconds / 1000,
          nanoseconds % 1000);
      append_string(json, event.name);
      if (!event.detail.empty()) {
        append_string(json += R"(,"args":{"detail":)", event.detail);
        json += '}';
      }
      json += '}';
    }
  }
  return json;
}

/// A job that is started again must not cut the trace which shows why it failed.
void move_earlier_trace_aside(const std::filesystem::path& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::path file = fs::canonical(path, error);
  if (error || !fs::is_regular_file(file, error) || fs::is_empty(file, error)) return;
  fs::path aside = file;
  for (int number = 1; fs::exists(aside, error); ++number) {
    aside.replace_filename(
        fmt::format("{}.{}{}", file.stem().string(), number, file.extension().string()));
  }
  if (!error) fs::rename(file, aside, error);
  if (error) {
    throw InvalidArgument(fmt::format("cannot move the earlier timeline '{}' aside: {}",
                                      path.string(), error.message()));
  }
}

}  // namespace

TraceFile::TraceFile(const std::string& path, int ranks) {
  move_earlier_trace_aside(path);
  file_.open(path, std::ios::binary);
  std::string json;
  for (int rank = 0; rank < ranks; ++rank) {
    json +=
        fmt::format(R"({}{{"ph":"M","pid":{},"name":"process_name","args":{{"name":"rank {}"}}}})",
                    rank == 0 ? "[\n" : ",\n", rank, rank);
  }
  if (!write(std::move(json))) {
    throw InvalidArgument(fmt::format("cannot write the timeline to '{}': {}", path,
                                      std::generic_category().message(errno)));
  }
}

void TraceFile::add(Batch batch) {
  waiting_bytes_ += batch.bytes.size();
  failed_ = failed_ || waiting_bytes_ > kMostWaitingBytes;
  if (!failed_ && !batch.events.empty()) waiting_.push_back(std::move(batch));
}

void TraceFile::poll() {
  if (writing_.valid()) {
    if (writing_.wait_for(0s) != std::future_status::ready) return;
    if (!writing_.get()) failed_ = true;
  }
  waiting_bytes_ = 0;
  if (failed_) waiting_.clear();
  if (waiting_.empty()) return;
  writing_ = std::async(std::launch::async, [this, batches = std::exchange(waiting_, {})] {
    return write(to_json(batches));
  });
}

void TraceFile::drain() {
  const TimePoint deadline = std::chrono::steady_clock::now() + kLongestDrain;
  for (poll(); !idle() && writing_.wait_until(deadline) == std::future_status::ready;) poll();
}

bool TraceFile::write(std::string text) {
  text += kEnding;
  file_ << text << std::flush;
  file_.seekp(-std::ssize(kEnding), std::ios::cur);
  return file_.good();
}

}  // namespace gradwire
