// The exchange behind the store's collective calls: every rank says one thing, and hears all the
// others. Unlike a group's allgather it knows of workers that have closed, and fails at once for
// them.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/store/service/wire/protocol.hpp"
#include "runtime/store/service/wire/roster.hpp"

namespace gradwire::store {

struct Allgather {
  /// The call, for messages.
  std::string topic;
  std::string said;
  /// By rank, once it has ended well.
  std::vector<std::string> heard{};
  std::shared_ptr<Completion> completion = std::make_shared<Completion>();
};

class Allgathers {
 public:
  Allgathers(ServiceHost& host, const Roster& roster, Outbox& outbox)
      : host_(host), roster_(roster), outbox_(outbox) {}

  /// One at a time.
  void contribute(std::shared_ptr<Allgather> allgather, std::uint64_t epoch);
  void on_word(int rank, WireReader& reader);
  /// Ends the allgather if all have come, or if somebody never will.
  void check();
  void fail(const std::exception_ptr& error);

  [[nodiscard]] std::optional<TimePoint> waiting_since() const;
  [[nodiscard]] std::string describe_wait() const;

 private:
  /// Counting afresh in each epoch keeps the ranks in step after a call that met a joined rank.
  using Number = std::pair<std::uint64_t, std::uint64_t>;

  [[nodiscard]] RankSet missing() const;

  ServiceHost& host_;
  const Roster& roster_;
  Outbox& outbox_;
  std::map<Number, std::map<int, std::string>> words_;
  Number number_{};
  std::shared_ptr<Allgather> current_;
  TimePoint since_{};
};

}  // namespace gradwire::store
