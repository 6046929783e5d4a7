// A subcommand of gradwire-bench. To add one, write a file in this folder, declare its factory
// here, and list it in main.cpp and CMakeLists.txt.
#pragma once

#include <cstddef>
#include <memory>

#include "bench/harness/flags.hpp"
#include "bench/harness/job.hpp"
#include "bench/harness/report.hpp"
#include "bench/workload/workload.hpp"

namespace gradwire::bench {

class Command {
 public:
  virtual ~Command() = default;

  /// Ties flags to the command's fields. --help and --json are there already.
  virtual void declare(Flags& flags) = 0;

  /// Reads files, and throws InvalidArgument for flags that do not fit together. It must not
  /// communicate, since it may fail on some ranks only.
  virtual void prepare(const Job& /*job*/) {}

  /// Collective. Returns the number of wrong values, summed over the ranks.
  virtual std::size_t run(const Job& job, Report& report) = 0;
};

std::unique_ptr<Command> make_codec_command();
std::unique_ptr<Command> make_collective_command(Collective collective);
std::unique_ptr<Command> make_info_command();
std::unique_ptr<Command> make_pending_command();
std::unique_ptr<Command> make_replay_command();
std::unique_ptr<Command> make_store_command();
std::unique_ptr<Command> make_tracing_command();
std::unique_ptr<Command> make_urgent_command();

}  // namespace gradwire::bench
