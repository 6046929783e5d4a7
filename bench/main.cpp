// gradwire-bench: picks the subcommand, and turns its outcome into messages and an exit status.
#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fstream>

#include "bench/commands/command.hpp"
#include "gradwire/error.hpp"

namespace gradwire::bench {
namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;

struct Entry {
  std::string_view name;
  std::string_view summary;
  std::unique_ptr<Command> (*make)();
};

template <Collective Kind>
std::unique_ptr<Command> collective() {
  return make_collective_command(Kind);
}

constexpr Entry kCommands[] = {
    {"allreduce", "beside MPI_Allreduce", collective<Collective::kAllreduce>},
    {"broadcast", "beside MPI_Bcast, in place", collective<Collective::kBroadcast>},
    {"allgather", "beside MPI_Allgather", collective<Collective::kAllgather>},
    {"reduce-scatter", "beside MPI_Reduce_scatter_block", collective<Collective::kReduceScatter>},
    {"alltoall", "beside MPI_Alltoall", collective<Collective::kAlltoall>},
    {"send", "from one rank to the next, beside MPI's", collective<Collective::kSend>},
    {"codec", "encoding and decoding alone, beside memcpy", make_codec_command},
    {"urgent", "how soon a small tensor overtakes a large one", make_urgent_command},
    {"replay", "a model's training step, beside the ideal schedule", make_replay_command},
    {"store", "the parameter server: dense keys, replays, rows and memory", make_store_command},
    {"pending", "the cost of a tensor among few pending ones, and among many",
     make_pending_command},
    {"tracing", "what the timeline adds to a model's training step", make_tracing_command},
    {"info", "ranks, hosts, back ends, settings and the cost of idling", make_info_command},
};

std::string overview() {
  std::string text = "Usage: [mpirun -np N] gradwire-bench COMMAND [options]\n\n";
  for (const Entry& entry : kCommands) {
    text += fmt::format("  {:<16}{}\n", entry.name, entry.summary);
  }
  return text + "\ngradwire-bench COMMAND --help lists a command's options.\n";
}

/// What the command line asks for: a command to run, or else a help text.
struct Request {
  std::unique_ptr<Command> command;
  std::string json_path;
  std::string help;
};

void write_file(const std::string& path, std::string_view text, std::ios::openmode mode) {
  std::ofstream file(path, mode);
  if (!(file << text << std::flush)) {
    throw InvalidArgument(fmt::format("--json: cannot write '{}': {}", path, std::strerror(errno)));
  }
}

Request understand(const Job& job, const std::vector<std::string>& arguments) {
  if (arguments.empty()) throw InvalidArgument("a command is missing\n\n" + overview());
  Request request;
  if (arguments[0] == "--help" || arguments[0] == "-h") {
    request.help = overview();
    return request;
  }
  const auto* entry = std::find_if(std::begin(kCommands), std::end(kCommands),
                                   [&](const Entry& each) { return each.name == arguments[0]; });
  if (entry == std::end(kCommands)) {
    throw InvalidArgument(fmt::format("unknown command '{}'\n\n{}", arguments[0], overview()));
  }

  auto command = entry->make();
  bool wants_help = false;
  Flags flags;
  command->declare(flags);
  flags.text("json", "a file that receives the results", request.json_path);
  flags.toggle("help,h", "show this", wants_help);
  flags.parse({arguments.begin() + 1, arguments.end()});
  if (wants_help) {
    request.help =
        fmt::format("gradwire-bench {}: {}\n\n{}", entry->name, entry->summary, flags.help());
    return request;
  }
  command->prepare(job);
  // Better to learn of a bad path now than after the run; appending spares an earlier result.
  if (job.rank() == 0 && !request.json_path.empty()) {
    write_file(request.json_path, "", std::ios::app);
  }
  request.command = std::move(command);
  return request;
}

int execute(const Job& job, const Request& request, const std::vector<std::string>& arguments) {
  if (!request.command) {
    if (job.rank() == 0) fmt::print("{}", request.help);
    return 0;
  }
  Report report(arguments, job.rank() == 0);
  const std::size_t wrong = request.command->run(job, report);
  if (job.rank() == 0) {
    if (!request.json_path.empty()) write_file(request.json_path, report.json(), std::ios::trunc);
    if (wrong > 0) fmt::print(stderr, "gradwire-bench: {} values were wrong\n", wrong);
  }
  return wrong > 0 ? kFailed : 0;
}

int run(const std::vector<std::string>& arguments) {
  const Job job;
  const std::string speaker =
      job.rank() == 0 ? "gradwire-bench" : fmt::format("gradwire-bench, rank {}", job.rank());
  try {
    Request request;
    std::string complaint;
    try {
      request = understand(job, arguments);
    } catch (const InvalidArgument& error) {
      complaint = error.what();
    }
    // Usually every rank has the same complaint, so only the first of them speaks.
    const double first = -job.max(complaint.empty() ? -job.size() : -job.rank());
    if (first == job.rank()) fmt::print(stderr, "{}: {}\n", speaker, complaint);
    return first < job.size() ? kMisused : execute(job, request, arguments);
  } catch (const std::bad_alloc&) {
    fmt::print(stderr, "{}: out of memory; try smaller sizes\n", speaker);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}: {}\n", speaker, error.what());
  }
  job.abort(kFailed);  // the other ranks may be inside a plain MPI call, which never gives up
}

}  // namespace
}  // namespace gradwire::bench

int main(int argc, char** argv) try {
  return gradwire::bench::run({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "gradwire-bench: %s\n", error.what());
  return gradwire::bench::kFailed;
}
