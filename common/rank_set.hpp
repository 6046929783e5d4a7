// A set of ranks, held as runs. Ranks mostly agree, so a set stays small however large the job is.
#pragma once

#include <string>
#include <vector>

namespace gradwire {

class WireReader;
class WireWriter;

class RankSet {
 public:
  /// The ranks from 0 up to `size`.
  static RankSet all(int size);
  static RankSet only(int rank);

  void insert(int rank) { *this |= only(rank); }
  RankSet& operator|=(const RankSet& other);
  [[nodiscard]] RankSet operator|(const RankSet& other) const { return RankSet(*this) |= other; }
  [[nodiscard]] RankSet operator-(const RankSet& other) const;
  bool operator==(const RankSet&) const = default;

  [[nodiscard]] bool empty() const { return runs_.empty(); }
  [[nodiscard]] bool contains(int rank) const;
  [[nodiscard]] int count() const;
  /// Ascending.
  [[nodiscard]] std::vector<int> ranks() const;

  void write(WireWriter& writer) const;
  /// Refuses a rank of `size` or more.
  static RankSet read(WireReader& reader, int size);

  /// "rank 3" or "ranks 0-2, 5".
  friend std::string to_string(const RankSet& set);

 private:
  struct Run {
    int begin;
    int end;
    bool operator==(const Run&) const = default;
  };
  std::vector<Run> runs_;  // ascending, with a gap between any two
};

}  // namespace gradwire
