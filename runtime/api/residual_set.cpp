#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <utility>

#include "gradwire/residuals.hpp"
#include "runtime/api/access.hpp"
#include "runtime/api/residual_states.hpp"
#include "runtime/driver.hpp"
#include "runtime/lane/lane.hpp"

namespace gradwire {
namespace {

constexpr std::size_t kMaxKindBytes = 64;

/// Runs `change` after the operations submitted so far have been handed to the lane. Only a
/// peer that saves can be waiting for it, which is worth no wake-up in every step.
template <class Change>
void enqueue(const Group& group, Change change) {
  GroupAccess::driver(group)->enqueue(
      [lane = GroupAccess::lane(group), change = std::move(change)] { change(*lane); },
      /*wake=*/false);
}

}  // namespace

ResidualSet::ResidualSet(const Group& group, const std::string& kind) : group_(group) {
  const auto is_letter = [](unsigned char c) { return std::isalpha(c) != 0 || c == '_'; };
  if (kind.empty() || kind.size() > kMaxKindBytes || !std::ranges::all_of(kind, is_letter)) {
    throw InvalidArgument(
        fmt::format("the kind of a ResidualSet is 1 to {} letters or underscores, not {}",
                    kMaxKindBytes, quote_name(kind)));
  }
  Driver& driver = *GroupAccess::driver(group_);
  driver.require_running();
  driver.with_coordinator(
      [&](Coordinator&) { prefix_ = GroupAccess::lane(group_)->residuals().open(kind); });
}

ResidualSet::~ResidualSet() { close(); }

void ResidualSet::require_open() const {
  if (closed_) throw StateError("this ResidualSet has been closed");
}

void ResidualSet::commit(double weight) {
  require_open();
  if (std::isnan(weight) || weight < 0 || weight > 1) {
    throw InvalidArgument(fmt::format("the weight of a commit is from 0 to 1, not {}", weight));
  }
  enqueue(group_, [prefix = prefix_, weight](Lane& lane) {
    lane.residuals().commit(prefix, static_cast<float>(weight));
  });
}

void ResidualSet::drop(Names names) {
  require_open();
  enqueue(group_, [prefix = prefix_, names = std::move(names)](Lane& lane) {
    lane.residuals().drop(prefix, names);
  });
}

void ResidualSet::release(Names names) {
  require_open();
  enqueue(group_, [prefix = prefix_, names = std::move(names)](Lane& lane) {
    if (names) return lane.residuals().release(prefix, *names);
    lane.residuals().load(prefix, {}, std::make_shared<CompressionState>());
  });
}

void ResidualSet::close() {
  if (closed_.exchange(true)) return;
  try {
    enqueue(group_, [prefix = prefix_](Lane& lane) { lane.collector().close(prefix); });
  } catch (const std::exception&) {
    return;  // the job has ended, and the memory goes with the runtime
  }
}

SavedResiduals ResidualSet::save(bool whole) const {
  require_open();
  const std::shared_ptr<Driver>& driver = GroupAccess::driver(group_);
  std::shared_ptr<const CompressionState> loaded;
  std::shared_ptr<Collection> collection;
  driver->with_coordinator([&](Coordinator& coordinator) {
    Lane& lane = *GroupAccess::lane(group_);
    // Just after a load the other ranks may not have made theirs, and perhaps wait for this one.
    loaded = lane.residuals().others(prefix_);
    const bool asks = whole && !loaded && group_.size() > 1;
    if (asks && coordinator.failure()) std::rethrow_exception(coordinator.failure());
    collection = lane.collector().collect(prefix_, asks);
  });
  Handle(collection, driver).wait();
  SavedResiduals saved{group_.rank(), group_.size(), copy_out(collection->own, *driver)};
  if (whole && loaded) saved.others = *loaded;
  if (whole && !loaded) saved.others = std::move(collection->others);
  return saved;
}

void ResidualSet::install(CompressionState own, std::optional<CompressionState> others) {
  require_open();
  ResidualTable::Arrays arrays = as_arrays(std::move(own));
  std::shared_ptr<const CompressionState> known;
  if (others) {
    require_finite(*others);
    known = std::make_shared<CompressionState>(*std::move(others));
  }
  GroupAccess::driver(group_)->with_coordinator([&](Coordinator&) {
    GroupAccess::lane(group_)->residuals().load(prefix_, std::exchange(arrays, {}), known);
  });
}

void ResidualSet::load(const SavedResiduals& saved) {
  if (saved.rank < 0 || saved.rank >= saved.size) {
    throw InvalidArgument(
        fmt::format("residuals cannot have been saved by rank {} of {}", saved.rank, saved.size));
  }
  const int size = group_.size();
  if (saved.size == size && saved.rank == group_.rank()) return install(saved.own, saved.others);

  const CompressionState none;
  const CompressionState* const others = saved.others ? &*saved.others : &none;
  const double of_own = saved.size == size ? 0 : 1.0 / size;
  const double of_others = saved.size == size ? 1.0 / (size - 1) : of_own;
  std::optional<CompressionState> rest;
  if (saved.others) rest = weighted_sum({{&saved.own, 1 - of_own}, {others, 1 - of_others}});
  install(weighted_sum({{&saved.own, of_own}, {others, of_others}}), std::move(rest));
}

std::vector<CompressionState> ResidualSet::gather(std::optional<int> root) {
  return gather_states(group_, save(/*whole=*/false).own, root);
}

void ResidualSet::load_gathered(const std::vector<CompressionState>& states) {
  const int size = group_.size();
  std::vector<WeightedState> rest;
  for (int rank = 0; rank < std::ssize(states); ++rank) {
    const double taken = std::ssize(states) != size ? 1.0 / size : rank == group_.rank() ? 1 : 0;
    rest.push_back({&states[static_cast<std::size_t>(rank)], 1 - taken});
  }
  install(share_of_gathered(states, group_.rank(), size), weighted_sum(rest));
}

}  // namespace gradwire
