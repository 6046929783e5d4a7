// Runtime's methods that start and stop the trace.

#include "runtime/timeline/timeline.hpp"

#include "common/text.hpp"
#include "gradwire/runtime.hpp"
#include "runtime/driver.hpp"
#include "runtime/timeline/trace_file.hpp"

namespace gradwire {

void Runtime::start_timeline(const std::string& path) {
  check_path(path);
  stop_timeline();
  std::shared_ptr<TraceFile> file;
  const auto open_timeline = [&](Coordinator& coordinator) {
    coordinator.open_timeline(timeline_channel_, file, std::chrono::steady_clock::now);
  };
  driver_->with_coordinator(
      [&](Coordinator& coordinator) { timeline_channel_ = coordinator.reserve_channel(); });

  // Rank 0 opens first, because the others begin by asking it the time.
  std::string problem;
  try {
    if (rank() == 0) file = std::make_shared<TraceFile>(path, size());
    if (file) driver_->with_coordinator(open_timeline);
  } catch (const InvalidArgument& error) {
    problem = error.what();
  }
  problem = gather_text("gradwire.start_timeline", problem).front();
  if (!problem.empty()) throw InvalidArgument(problem);
  if (rank() != 0) driver_->with_coordinator(open_timeline);
}

void Runtime::stop_timeline() {
  // A barrier first puts the wait for a late rank under the timeout.
  gather_text("gradwire.stop_timeline", {});
  driver_->close(timeline_channel_);
}

}  // namespace gradwire
