// Writes spans as a trace that Perfetto opens. The file is whole JSON after every write, so the
// trace of a job that failed opens too. Another thread formats and writes, because a slow disk must
// not stop the coordinator; the methods are for one thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <fstream>
#include <future>
#include <string>
#include <string_view>
#include <vector>

#include "common/time.hpp"

namespace gradwire {

class TraceFile {
 public:
  /// Spans of one `track` nest, and the first names it.
  struct Event {
    bool begins;
    std::uint64_t track;
    /// From the start of the trace. Earlier times are moved up to it: Perfetto would drop them.
    Duration time;
    std::string_view name;
    std::string_view detail{};
  };
  struct Batch {
    int rank = 0;
    /// What the events' texts point into.
    std::vector<std::byte> bytes{};
    std::vector<Event> events{};
  };

  /// A trace.json that is there becomes trace.1.json, or the next that is free. Throws
  /// InvalidArgument if `path` cannot be written.
  TraceFile(const std::string& path, int ranks);

  void add(Batch batch);
  /// Starts on the batches that wait, unless a write is under way.
  void poll();
  /// Waits until idle, for a few seconds at most.
  void drain();

  [[nodiscard]] bool idle() const { return waiting_.empty() && !writing_.valid(); }
  /// Once a write has failed, or the disk has fallen far behind, nothing more is written.
  [[nodiscard]] bool failed() const { return failed_; }

 private:
  bool write(std::string text);

  std::ofstream file_;
  std::vector<Batch> waiting_;
  std::size_t waiting_bytes_ = 0;
  bool failed_ = false;
  /// While it is valid, only its thread touches the file. Last, since destroying it waits for that.
  std::future<bool> writing_;
};

}  // namespace gradwire
