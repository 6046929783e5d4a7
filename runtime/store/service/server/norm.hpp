// Adds up the norm that clip_norm needs. A push call's pieces lie on many shards; each reports to
// the call's tallier, which tells them the total once all have.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "runtime/store/service/wire/protocol.hpp"

namespace gradwire::store {

/// With no norm, the round of some piece of the call has failed, and so the call has.
struct CallNorm {
  std::uint64_t call = 0;
  std::optional<double> norm{};

  static CallNorm read(WireReader& reader);
};

class NormTally {
 public:
  NormTally(Outbox& outbox, int ranks) : outbox_(outbox), ranks_(ranks) {}

  /// Reports one piece's sum of squares, or with none that its round has failed.
  void report(const PushCall& call, std::optional<double> squares);
  void on_squares(int shard, WireReader& reader);

 private:
  struct Tally {
    std::vector<double> squares;
    RankSet shards;
    bool failed = false;
  };

  Outbox& outbox_;
  int ranks_;
  std::unordered_map<std::uint64_t, Tally> tallies_;
};

}  // namespace gradwire::store
