#include "runtime/store/service/server/occupancies.hpp"

namespace gradwire::store {
namespace {

constexpr std::uint64_t kMostRows = std::uint64_t{1} << 48;

void write(WireWriter& writer, const Occupancy& occupancy) {
  writer.number(occupancy.held);
  writer.number(occupancy.pushed);
  writer.number(occupancy.has_more ? 1 : 0);
  writer.number(occupancy.oldest.size());
  for (const RowAge& row : occupancy.oldest) {
    writer.signed_number(row.round);
    writer.fixed(row.id);
  }
}

Occupancy read_occupancy(WireReader& reader) {
  Occupancy occupancy{.held = reader.number(kMostRows), .pushed = reader.number(kMostRows)};
  occupancy.has_more = reader.number(1) == 1;
  occupancy.oldest.resize(reader.length());
  for (RowAge& row : occupancy.oldest) row = {reader.signed_number(), reader.fixed<std::int64_t>()};
  return occupancy;
}

}  // namespace

Occupancies::Occupancies(Outbox& outbox, int rank, int ranks, StoreMode mode)
    : outbox_(outbox),
      rank_(rank),
      ranks_(ranks),
      first_(mode == StoreMode::kSync ? 0 : rank),
      count_(mode == StoreMode::kSync ? ranks : 1) {}

void Occupancies::report(std::size_t key, const Occupancy& own) {
  for (int shard = first_; shard < first_ + count_; ++shard) {
    WireWriter& writer = outbox_.notice(shard, Record::kOccupancy);
    writer.number(key);
    write(writer, own);
  }
}

std::optional<Eviction> Occupancies::on_report(std::size_t key, int shard, WireReader& reader,
                                               std::size_t max_rows) {
  WireReader::require(shard >= first_ && shard < first_ + count_);
  auto& by_shard = heard_[key];
  by_shard[shard].push_back(read_occupancy(reader));
  if (std::ssize(by_shard) < count_) return std::nullopt;
  std::vector<Occupancy> all;
  for (auto& [rank, reports] : by_shard) {
    all.push_back(std::move(reports.front()));
    reports.pop_front();
  }
  std::erase_if(by_shard, [](const auto& entry) { return entry.second.empty(); });
  return choose_eviction(all, rank_ - first_, count_ == ranks_ ? max_rows : share_of(max_rows));
}

std::size_t Occupancies::share_of(std::size_t max_rows) const {
  return (max_rows + ranks_ - 1 - rank_) / ranks_;
}

}  // namespace gradwire::store
