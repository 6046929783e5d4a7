#include "collectives/transport/communicator.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <thread>
#include <tuple>

#include "collectives/transport/mpi_check.hpp"
#include "collectives/transport/mpi_process.hpp"

namespace gradwire {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

Communicator::Communicator(std::optional<int> handle, Duration timeout) : timeout_(timeout) {
  MPI_Comm original = handle ? MPI_Comm_f2c(*handle) : MPI_COMM_WORLD;
  if (original == MPI_COMM_NULL || original == MPI_Comm{}) {
    throw InvalidArgument("the communicator is null: call init only on the ranks that are in it");
  }
  check_mpi(MPI_Comm_rank(original, &rank_), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(original, &size_), "MPI_Comm_size");
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Comm_idup(original, &comm_, &request), "MPI_Comm_idup");
  wait(request, "starting");
  check_mpi(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
}

void Communicator::release() {
  if (!timed_out_ && comm_ != MPI_COMM_NULL) MPI_Comm_free(&comm_);
}

void Communicator::wait_until(const std::function<bool()>& done, std::string_view doing) {
  const TimePoint start = Clock::now();
  while (!done()) {
    const Duration waited = Clock::now() - start;
    if (timeout_ > 0s && waited > timeout_) {
      timed_out_ = true;
      std::ignore = new auto(lent_);  // for as long as the process lives
      mpi_process::mark_failed();
      throw TimeoutError(
          fmt::format("rank {} waited {:g} s for the other ranks while {}: check that every rank "
                      "calls init and shutdown, and that the hosts can reach each other",
                      rank_, to_seconds(timeout_), doing));
    }
    if (waited < 2ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Duration>(waited / 16, 5ms));
    }
  }
}

void Communicator::wait(MPI_Request& request, std::string_view doing) {
  wait_until(
      [&] {
        int done = 0;
        check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
        return done != 0;
      },
      doing);
}

std::vector<std::string> Communicator::gather(const std::string& text) {
  const auto ranks = static_cast<std::size_t>(size_);
  const int& length = lend(mpi_count(text.size()));
  auto& lengths = lend(std::vector<int>(ranks));
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, comm_, &request),
            "MPI_Iallgather");
  wait(request, "starting");

  auto& offsets = lend(std::vector<int>(ranks + 1));
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  auto& joined = lend(std::string(static_cast<std::size_t>(offsets.back()), '\0'));
  check_mpi(MPI_Iallgatherv(lend(text).data(), length, MPI_CHAR, joined.data(), lengths.data(),
                            offsets.data(), MPI_CHAR, comm_, &request),
            "MPI_Iallgatherv");
  wait(request, "starting");

  std::vector<std::string> texts;
  texts.reserve(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    texts.emplace_back(joined.begin() + offsets[rank], joined.begin() + offsets[rank + 1]);
  }
  return texts;
}

int Communicator::host_leader() {
  // MPI has no non-blocking split. Every rank has just answered the constructor, so it is here.
  MPI_Comm host = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host),
            "MPI_Comm_split_type");
  int& leader = lend(rank_);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibcast(&leader, 1, MPI_INT, 0, host, &request), "MPI_Ibcast");
  wait(request, "starting");
  MPI_Comm_free(&host);
  return leader;
}

Duration Communicator::measure_latency() {
  if (size_ == 1) return {};
  const auto hops = static_cast<int>(std::bit_width(static_cast<unsigned>(size_ - 1)));
  Duration fastest = Duration::max();
  const auto measure_twice = [&] {
    MPI_Request request = MPI_REQUEST_NULL;
    for (int attempt = 0; attempt < 2; ++attempt) {
      const TimePoint start = Clock::now();
      // One barrier can end at once for the last rank to enter it; two in a row cannot.
      for (int barrier = 0; barrier < 2; ++barrier) {
        check_mpi(MPI_Ibarrier(comm_, &request), "MPI_Ibarrier");
        wait(request, "starting");
      }
      fastest = std::min<Duration>(fastest, Clock::now() - start);
    }
    std::int64_t& nanoseconds = lend(std::int64_t{fastest.count()});
    check_mpi(MPI_Iallreduce(MPI_IN_PLACE, &nanoseconds, 1, MPI_INT64_T, MPI_MAX, comm_, &request),
              "MPI_Iallreduce");
    wait(request, "starting");
    return Duration(nanoseconds);
  };
  // A short time may be mostly noise, and is cheap to take again. All ranks decide by one figure.
  const Duration first = measure_twice();
  return (first < 20ms ? measure_twice() : first) / (2 * hops);
}

}  // namespace gradwire
