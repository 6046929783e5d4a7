// What the job runs on and which settings are in force; on request, what an idle runtime costs.
#include <fmt/core.h>

#include "bench/commands/command.hpp"
#include "bench/device/gpu.hpp"
#include "bench/harness/meters.hpp"

namespace gradwire::bench {
namespace {

void print(const Info& info) {
  const auto line = [](std::string_view name, std::string_view value) {
    fmt::print("  {:<24}{}\n", name, value);
  };
  fmt::print("Libraries\n");
  line("MPI", info.mpi_library);
  line("SIMD", info.simd);
  fmt::print("Ranks\n");
  for (std::size_t first = 0, end = 0; first < info.hosts.size(); first = end) {
    while (end < info.hosts.size() && info.hosts[end] == info.hosts[first]) ++end;
    line(end - first > 1 ? fmt::format("{} to {}", first, end - 1) : std::to_string(first),
         info.hosts[first]);
  }
  fmt::print("Back ends\n");
  for (const auto& [name, state] : info.backends) line(name, state);
  fmt::print("Settings\n");
  for (const auto& [name, value] : info.settings) line(name, value);
}

class InfoCommand final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.number("idle", "seconds to stay idle, measuring the busiest rank's use of a core",
                 idle_seconds_);
  }

  std::size_t run(const Job& job, Report& report) override {
    Runtime runtime;
    // The route of GPU tensors is chosen with the first.
    if (job.max(Gpu::exists() ? 0 : 1) == 0) Gpu(job).introduce_to(runtime);
    const Info info = runtime.info();
    report.describe(info);
    if (job.rank() == 0) print(info);
    if (idle_seconds_ > 0) {
      job.barrier();
      const double cpu_start = cpu_seconds();
      const double start = now_seconds();
      sleep_until(start + idle_seconds_);
      const double cores = job.max((cpu_seconds() - cpu_start) / (now_seconds() - start));
      report.add({{"idle_seconds", "idle", "s", idle_seconds_, 1},
                  {"cpu_percent", "cpu", "%", cores * 100, 3}});
    }
    return 0;
  }

 private:
  double idle_seconds_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_info_command() { return std::make_unique<InfoCommand>(); }

}  // namespace gradwire::bench
