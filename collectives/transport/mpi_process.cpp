#include "collectives/transport/mpi_process.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "collectives/transport/mpi_check.hpp"
#include "common/text.hpp"

namespace gradwire::mpi_process {
namespace {

struct State {
  std::mutex mutex;
  bool started = false;
  bool initialised_here = false;
  std::vector<std::weak_ptr<ExitHook>> hooks;
  std::atomic<bool> failed = false;
  std::atomic<bool> forked = false;
};

// Never destroyed, because exit handlers use it.
State& state() {
  static State& instance = *new State;
  return instance;
}

bool finalized() {
  int flag = 0;
  MPI_Finalized(&flag);
  return flag != 0;
}

void wind_up(int status) {
  std::vector<std::weak_ptr<ExitHook>> hooks;
  {
    const std::lock_guard lock(state().mutex);
    hooks.swap(state().hooks);
  }
  for (const auto& weak : hooks) {
    if (const auto hook = weak.lock()) (*hook)(status);
  }
  if (state().failed) {
    std::fflush(nullptr);
    _exit(status != 0 ? status : 1);
  }
}

void at_exit(int status, void* /*argument*/) {
  if (state().forked) return;
  wind_up(status);
  // A rank that exits with an error must not wait for the others: mpirun ends them.
  if (state().initialised_here && status == 0 && !finalized()) MPI_Finalize();
}

// MPI_Finalize begins by deleting MPI_COMM_SELF's attributes, whoever calls it.
int at_finalize(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*extra*/) {
  if (!state().forked) wind_up(0);
  return MPI_SUCCESS;
}

double number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? 0 : parse_number(text).value_or(0);
}

void require_launcher_and_mpi_agree() {
  int size = 0;
  check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size), "MPI_Comm_size");
  if (size > 1 || number_in("OMPI_COMM_WORLD_SIZE") == 1 || number_in("PMI_SIZE") == 1) return;

  constexpr const char* kSlurm = "start the job with `srun --mpi=pmix`, or with mpirun";
  constexpr const char* kForeign = "use the mpirun of the MPI library that gradwire was built with";
  // A batch script sees SLURM_NTASKS too, and may rightly run a single process. So does the shell
  // of salloc, which is a step of one task with a number of its own.
  constexpr double kInteractiveStep = 0xfffffffa;
  const bool is_in_step =
      std::getenv("SLURM_STEP_ID") != nullptr && number_in("SLURM_STEP_ID") != kInteractiveStep;
  const bool slurm_task =
      number_in("SLURM_PROCID") > 0 || (is_in_step && number_in("SLURM_STEP_NUM_TASKS") != 1);
  const std::pair<const char*, const char*> launchers[] = {
      // NOLINT(modernize-avoid-c-arrays)
      {"OMPI_COMM_WORLD_SIZE", kForeign},
      {slurm_task ? "SLURM_NTASKS" : "SLURM_STEP_NUM_TASKS", kSlurm},
      {"PMI_SIZE", kForeign},
      {"WORLD_SIZE", "start the job with `mpirun -np N` instead of torchrun"}};
  for (const auto& [variable, cure] : launchers) {
    if (number_in(variable) <= 1) continue;
    throw StateError(fmt::format(
        "{} announces {} ranks, but MPI sees only this one, so each would train alone: {}",
        variable, number_in(variable), cure));
  }
}

}  // namespace

bool start() {
  const std::lock_guard lock(state().mutex);
  if (state().forked) throw StateError("gradwire cannot start in a forked child of a rank");
  if (state().failed) throw StateError("gradwire cannot start again after the job has failed");
  if (finalized()) throw StateError("gradwire cannot start: MPI has been finalised");

  int level = 0;
  if (!state().started) {
    int initialised = 0;
    MPI_Initialized(&initialised);
    if (initialised == 0) {
      check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
      state().initialised_here = true;
    }
    int key = 0;
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, at_finalize, &key, nullptr),
              "MPI_Comm_create_keyval");
    check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
    on_exit(at_exit, nullptr);
    pthread_atfork(nullptr, nullptr, [] { state().forked = true; });
    state().started = true;
  }
  check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
  if (level < MPI_THREAD_SERIALIZED) {
    throw StateError(
        "gradwire calls MPI from a background thread, which this MPI was not initialised for: "
        "use MPI_Init_thread with MPI_THREAD_MULTIPLE, or let gradwire initialise it");
  }
  require_launcher_and_mpi_agree();
  return level == MPI_THREAD_MULTIPLE;
}

std::string library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  check_mpi(MPI_Get_library_version(text.data(), &length), "MPI_Get_library_version");
  const std::string_view version(text.data());
  return std::string(version.substr(0, version.find_first_of(",\n")));
}

void before_finalize(std::weak_ptr<ExitHook> hook) {
  const std::lock_guard lock(state().mutex);
  std::erase_if(state().hooks, [](const auto& weak) { return weak.expired(); });
  state().hooks.push_back(std::move(hook));
}

void mark_failed() { state().failed = true; }

bool in_forked_child() { return state().forked.load(std::memory_order_relaxed); }

}  // namespace gradwire::mpi_process
