#include "runtime/lane/norm.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "collectives/algorithms/allreduce.hpp"
#include "collectives/reduce/squares.hpp"
#include "common/wire.hpp"
#include "gradwire/error.hpp"
#include "gradwire/limits.hpp"

namespace gradwire {

void SquaresInOrder::add(Range units) {
  constexpr std::size_t kBlockBytes = std::size_t{16} << 10;
  early_[units.offset] = units.count;
  while (!early_.empty() && early_.begin()->first == units_there_) {
    units_there_ += early_.extract(early_.begin()).mapped();
  }
  squares_.is_final = units_there_ == shards_.units();
  const std::size_t there = units_there_ / shards_.size() * size_of(dtype_);
  const std::size_t end = squares_.is_final ? there : there / kBlockBytes * kBlockBytes;
  for (; bytes_squared_ < end; bytes_squared_ += kBlockBytes) {
    for (const ConstBytes run : runs_) {
      if (bytes_squared_ >= run.size()) continue;
      const std::size_t bytes = std::min(kBlockBytes, run.size() - bytes_squared_);
      squares_.on_host += sum_of_squares(&run[bytes_squared_], dtype_, bytes / size_of(dtype_));
    }
  }
}

// It waits only for slices that were issued before it, so it cannot keep them from their places.
Task add_host_squares(Exchange& exchange, std::span<const std::shared_ptr<const Squares>> members,
                      double& sum) {
  exchange.give_up_turn();
  double of_shards = 0;
  bool any_sharded = false;
  for (const std::shared_ptr<const Squares>& member : members) {
    co_await exchange.until([&] { return member->is_final; });
    (member->are_sharded ? of_shards : sum) += member->on_host;
    any_sharded |= member->are_sharded;
  }
  if (!any_sharded) co_return;
  // An exception would free this frame under a transfer.
  std::byte* const bytes = exchange.scratch(sizeof of_shards).data();
  std::memcpy(bytes, &of_shards, sizeof of_shards);
  Task adding = allreduce_dense(exchange, {.dtype = DType::kFloat64}, {{bytes, bytes, 1, true}},
                                /*by_library=*/false);
  co_await adding;
  std::memcpy(&of_shards, bytes, sizeof of_shards);
  sum += of_shards;
}

void NormTable::put(const std::string& name, std::shared_ptr<const Squares> squares) {
  // A program may make up new names for ever.
  if (++clock_ % kMaxNormMembers == 0) {
    std::erase_if(entries_, [this](const auto& entry) {
      return entry.second.used_at + kMaxNormMembers < clock_;
    });
  }
  entries_[name] = {std::move(squares), clock_};
}

std::vector<std::shared_ptr<const Squares>> NormTable::members_of(const Descriptor& norm) {
  std::vector<std::shared_ptr<const Squares>> members;
  members.reserve(norm.members.size());
  for (const std::string& name : norm.members) {
    const auto found = entries_.find(name);
    WireReader::require(found != entries_.end());  // whoever submitted the norm has checked it
    found->second.used_at = clock_;
    members.push_back(found->second.squares);
  }
  return members;
}

std::exception_ptr NormTable::check(const Operation& operation) const {
  for (const std::string& name : operation.descriptor.members) {
    if (entries_.contains(name)) continue;
    return std::make_exception_ptr(InvalidArgument(
        fmt::format("{} is a norm over {}, which has not been reduced with in_norm, or whose last "
                    "allreduce failed",
                    quote_name(operation.name), quote_name(name))));
  }
  return nullptr;
}

}  // namespace gradwire
