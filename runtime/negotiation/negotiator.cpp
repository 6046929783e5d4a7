#include "runtime/negotiation/negotiator.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "common/wire.hpp"
#include "gradwire/error.hpp"

namespace gradwire {
namespace {

bool can_run_without(const Descriptor& descriptor, const RankSet& absent) {
  if (absent.empty()) return true;
  if (descriptor.kind == OpKind::kBroadcast) return !absent.contains(descriptor.root);
  if (descriptor.kind == OpKind::kAlltoall) return false;
  // An absent rank adds the operator's identity, which must still be one after the prescale.
  if (descriptor.op == ReduceOp::kProduct) return descriptor.prescale == 1;
  return descriptor.prescale > 0 || descriptor.op == ReduceOp::kSum ||
         descriptor.op == ReduceOp::kAverage;
}

/// Whether `descriptor` is the rank's only version.
bool describes(const Versions& versions, int rank, const Descriptor& descriptor) {
  const auto of_rank = [rank](const Version& version) { return version.ranks.contains(rank); };
  const auto own = std::find_if(versions.begin(), versions.end(), of_rank);
  return own != versions.end() && own->descriptor == descriptor &&
         std::none_of(own + 1, versions.end(), of_rank);
}

}  // namespace

Negotiator::Negotiator(const std::vector<int>& job_ranks, int rank, std::size_t riding_bytes)
    : job_ranks_(job_ranks),
      rank_(rank),
      everyone_(RankSet::all(static_cast<int>(job_ranks.size()))),
      riders_(rank, riding_bytes) {}

void Negotiator::number(Operation& operation) {
  if (operation.name.empty()) operation.name = unnamed_key(unnamed_++);
}

std::exception_ptr Negotiator::add(const std::shared_ptr<Operation>& operation) {
  if (auto error = error_if_needs_leavers(operation->name)) return error;
  operation->order = submitted_++;
  has_news_ = true;
  riders_.offer(operation);

  const auto is_own = [&](const Version& version) {
    return version.ranks.contains(rank_) && version.descriptor == operation->descriptor;
  };
  const auto slot = cache_.find(operation->name, likely_slot_);
  if (slot) likely_slot_ = *slot + 1;
  if (slot && std::ranges::any_of(*cache_.at(*slot).versions, is_own)) {
    waiting_.put(operation, *slot);
  } else {
    announce(operation);
  }
  return nullptr;
}

void Negotiator::announce(std::shared_ptr<Operation> operation) {
  next_.announcements[operation->name] = {operation->order,
                                          {{operation->descriptor, RankSet::only(rank_)}}};
  riders_.send_again(*operation);
  waiting_.put(std::move(operation));
  has_news_ = true;
}

void Negotiator::announce_all() {
  for_each_slot(waiting_.slots_in_use(),
                [this](std::size_t slot) { announce(waiting_.take(slot)); });
}

// Announcing what is still waiting tells the others that this rank takes part in those after all.
void Negotiator::join() {
  announce_all();
  next_.joined.insert(rank_);
  has_joined_ = has_news_ = true;
}

void Negotiator::leave() {
  announce_all();
  next_.left.insert(rank_);
  has_joined_ = false;
  has_news_ = true;
}

Ballot Negotiator::take_ballot() {
  Ballot ballot = std::exchange(next_, {});
  ballot.abstains = has_joined_;
  ballot.ready = waiting_.slots_in_use();
  riders_.send([&](const std::string& name, std::vector<std::byte> input) {
    const auto announced = ballot.announcements.find(name);
    Inputs& inputs = announced != ballot.announcements.end()
                         ? announced->second.inputs
                         : ballot.inputs[cache_.find(name).value()];
    inputs.emplace(rank_, std::move(input));
  });
  has_news_ = false;
  return ballot;
}

void Negotiator::evict(std::size_t slot) {
  if (auto operation = waiting_.take(slot)) announce(std::move(operation));
  cache_.erase(slot);
  inputs_by_slot_.erase(slot);
}

std::shared_ptr<Operation> Negotiator::take(const std::string& name,
                                            std::optional<std::size_t> slot) {
  std::shared_ptr<Operation> operation = slot ? waiting_.take(*slot) : nullptr;
  if (!operation) {
    // It may have been announced while the vote that settles it was under way.
    next_.announcements.erase(name);
    operation = waiting_.take(name);
  }
  if (operation) riders_.remove(*operation);
  return operation;
}

Verdicts Negotiator::apply(Ballot& merged) {
  Verdicts verdicts;
  left_ |= merged.left;
  joined_ |= merged.joined;
  if (!left_.empty()) joined_ = joined_ - left_;

  std::vector<std::string> changed;
  for (const auto& [name, announcement] : merged.announcements) {
    if (const auto slot = cache_.find(name)) evict(*slot);
    announced_[name].merge(announcement);
    changed.push_back(name);
  }
  for (auto& [slot, inputs] : merged.inputs) {
    if (cache_.holds(slot)) inputs_by_slot_[slot].merge(inputs);
  }
  for_each_slot(merged.ready, [&](std::size_t slot) {
    if (!cache_.holds(slot)) return;  // evicted in this very vote
    cache_.touch(slot);
    auto inputs = inputs_by_slot_.extract(slot);
    judge(cache_.at(slot).name, slot, cache_.at(slot).versions, joined_,
          inputs ? std::move(inputs.mapped()) : Inputs{}, verdicts);
  });

  if (!left_.empty()) refuse_what_needs_leavers(verdicts);
  if (!merged.joined.empty()) {
    changed.clear();
    for (const auto& [name, announcement] : announced_) changed.push_back(name);
  }
  judge_announced(std::move(changed), verdicts);

  if (!merged.joined.empty() && joined_ == everyone_) {
    verdicts.last_to_join = merged.joined.ranks().back();
    joined_ = {};
    has_joined_ = false;
    unnamed_ = 0;  // the ranks made different numbers of calls
  }
  return verdicts;
}

void Negotiator::judge_announced(std::vector<std::string> names, Verdicts& verdicts) {
  std::vector<std::pair<std::string, Announcement>> complete;
  for (std::string& name : names) {
    const auto found = announced_.find(name);
    if (found == announced_.end() || (ranks_in(found->second.versions) | joined_) != everyone_) {
      continue;
    }
    complete.emplace_back(std::move(name), std::move(announced_.extract(found).mapped()));
  }
  std::stable_sort(complete.begin(), complete.end(),
                   [](const auto& a, const auto& b) { return a.second.order < b.second.order; });
  for (auto& [name, announcement] : complete) {
    const auto versions = std::make_shared<const Versions>(std::move(announcement.versions));
    RankSet absent = everyone_ - ranks_in(*versions);
    if (!are_compatible(*versions)) {
      if (!absent.contains(rank_)) {
        verdicts.refused.push_back({take(name), mismatch(name, *versions)});
      }
      continue;
    }
    judge(name, std::nullopt, versions, std::move(absent), std::move(announcement.inputs),
          verdicts);
    if (is_unnamed(name)) continue;
    if (cache_.full()) evict(cache_.least_recently_used());
    cache_.insert(name, versions);
  }
}

void Negotiator::judge(const std::string& name, std::optional<std::size_t> slot,
                       std::shared_ptr<const Versions> versions, RankSet absent, Inputs inputs,
                       Verdicts& verdicts) {
  std::shared_ptr<Operation> operation;
  if (!absent.contains(rank_)) {
    operation = take(name, slot);
    // The agreed description decides what is read of the tensor, so it must be this rank's own.
    WireReader::require(operation && describes(*versions, rank_, operation->descriptor));
  }
  const Descriptor& descriptor = versions->front().descriptor;
  if (inputs.size() < job_ranks_.size() || !absent.empty() || !Riders::can_ride(descriptor))
    inputs.clear();
  if (can_run_without(descriptor, absent)) {
    verdicts.agreed.push_back(
        {name, std::move(versions), std::move(absent), std::move(operation), std::move(inputs)});
  } else if (operation) {
    const PeerError error(fmt::format("{} ({}) cannot run after {} called join", quote_name(name),
                                      to_string(descriptor), name_ranks(absent)));
    verdicts.refused.push_back({std::move(operation), std::make_exception_ptr(error)});
  }
}

std::exception_ptr Negotiator::error_if_needs_leavers(const std::string& name) const {
  if (left_.empty()) return nullptr;
  const auto found = announced_.find(name);
  const RankSet lacking =
      found == announced_.end() ? left_ : left_ - ranks_in(found->second.versions);
  if (lacking.empty()) return nullptr;
  return std::make_exception_ptr(PeerError(
      fmt::format("{} needs {}, which shut down or exited without submitting it. If ranks run "
                  "different numbers of steps, call join after the last",
                  quote_name(name), name_ranks(lacking))));
}

void Negotiator::refuse_what_needs_leavers(Verdicts& verdicts) {
  for (const auto& operation : waiting_.all()) {
    if (auto error = error_if_needs_leavers(operation->name)) {
      verdicts.refused.push_back({take(operation->name, cache_.find(operation->name)), error});
    }
  }
  std::erase_if(announced_, [&](const auto& entry) {
    return !(left_ - ranks_in(entry.second.versions)).empty();
  });
}

std::exception_ptr Negotiator::mismatch(const std::string& name, const Versions& versions) const {
  // Priorities and row counts may differ, so several versions can read alike.
  std::map<std::string, RankSet> accounts;
  for (const Version& version : versions) accounts[to_string(version.descriptor)] |= version.ranks;
  std::map<int, std::string> by_rank;
  for (const auto& [text, ranks] : accounts) {
    by_rank[ranks.ranks().front()] = fmt::format("{}: {}", name_ranks(ranks), text);
  }
  std::string message = fmt::format("the ranks describe {} differently", quote_name(name));
  for (const auto& [rank, account] : by_rank) message += "; " + account;
  return std::make_exception_ptr(MismatchError(message));
}

std::string Negotiator::name_ranks(const RankSet& positions) const {
  RankSet in_job;
  for (const int position : positions.ranks()) {
    in_job.insert(job_ranks_[static_cast<std::size_t>(position)]);
  }
  return to_string(in_job);
}

std::optional<TimePoint> Negotiator::waiting_since() const {
  std::optional<TimePoint> oldest;
  for (const auto& operation : waiting_.all()) {
    oldest = std::min(oldest.value_or(TimePoint::max()), operation->submitted_at);
  }
  return oldest;
}

std::vector<std::string> Negotiator::describe_waiting() const {
  std::multimap<std::uint64_t, std::string> lines;
  for (const auto& [name, announcement] : announced_) {
    const RankSet ready = ranks_in(announcement.versions);
    lines.emplace(announcement.order,
                  fmt::format("{} is ready on {} and missing on {}", quote_name(name),
                              name_ranks(ready), name_ranks(everyone_ - ready - joined_)));
  }
  for (const auto& operation : waiting_.all()) {
    if (announced_.contains(operation->name)) continue;
    lines.emplace(operation->order, quote_name(operation->name) + " is not negotiated yet");
  }
  std::vector<std::string> oldest_first;
  for (auto& [order, line] : lines) oldest_first.push_back(std::move(line));
  return oldest_first;
}

}  // namespace gradwire
