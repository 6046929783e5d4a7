#include "common/rank_set.hpp"

#include <algorithm>
#include <iterator>

#include "common/wire.hpp"

namespace gradwire {

RankSet RankSet::all(int size) {
  RankSet set;
  if (size > 0) set.runs_.push_back({0, size});
  return set;
}

RankSet RankSet::only(int rank) {
  RankSet set;
  set.runs_.push_back({rank, rank + 1});
  return set;
}

RankSet& RankSet::operator|=(const RankSet& other) {
  if (other.empty()) return *this;
  std::vector<Run> sorted;
  sorted.reserve(runs_.size() + other.runs_.size());
  std::merge(runs_.begin(), runs_.end(), other.runs_.begin(), other.runs_.end(),
             std::back_inserter(sorted), [](Run a, Run b) { return a.begin < b.begin; });
  runs_.clear();
  for (const Run run : sorted) {
    if (!runs_.empty() && run.begin <= runs_.back().end) {
      runs_.back().end = std::max(runs_.back().end, run.end);
    } else {
      runs_.push_back(run);
    }
  }
  return *this;
}

RankSet RankSet::operator-(const RankSet& other) const {
  RankSet rest;
  for (Run run : runs_) {
    for (const Run cut : other.runs_) {
      if (cut.end <= run.begin || cut.begin >= run.end) continue;
      if (cut.begin > run.begin) rest.runs_.push_back({run.begin, cut.begin});
      run.begin = cut.end;
    }
    if (run.begin < run.end) rest.runs_.push_back(run);
  }
  return rest;
}

bool RankSet::contains(int rank) const {
  return std::any_of(runs_.begin(), runs_.end(),
                     [rank](Run run) { return run.begin <= rank && rank < run.end; });
}

int RankSet::count() const {
  int total = 0;
  for (const Run run : runs_) total += run.end - run.begin;
  return total;
}

std::vector<int> RankSet::ranks() const {
  std::vector<int> members;
  for (const Run run : runs_) {
    for (int rank = run.begin; rank < run.end; ++rank) members.push_back(rank);
  }
  return members;
}

void RankSet::write(WireWriter& writer) const {
  writer.number(runs_.size());
  for (const Run run : runs_) {
    writer.number(static_cast<std::uint64_t>(run.begin));
    writer.number(static_cast<std::uint64_t>(run.end));
  }
}

RankSet RankSet::read(WireReader& reader, int size) {
  RankSet set;
  for (std::size_t left = reader.length(); left > 0; --left) {
    const auto begin = static_cast<int>(reader.number(static_cast<std::uint64_t>(size)));
    const auto end = static_cast<int>(reader.number(static_cast<std::uint64_t>(size)));
    WireReader::require(begin < end && (set.empty() || set.runs_.back().end < begin));
    set.runs_.push_back({begin, end});
  }
  return set;
}

std::string to_string(const RankSet& set) {
  if (set.empty()) return "no rank";
  std::string text = set.count() == 1 ? "rank " : "ranks ";
  for (const RankSet::Run& run : set.runs_) {
    if (&run != set.runs_.data()) text += ", ";
    text += std::to_string(run.begin);
    const int length = run.end - run.begin;
    if (length > 1) text += (length == 2 ? ", " : "-") + std::to_string(run.end - 1);
  }
  return text;
}

}  // namespace gradwire
