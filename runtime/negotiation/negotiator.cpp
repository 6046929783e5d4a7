#include "runtime/negotiation/negotiator.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "common/wire.hpp"
#include "gradwire/error.hpp"

namespace gradwire {
namespace {

constexpr std::size_t kWordBits = 64;

std::uint64_t bit_of(std::size_t slot) { return std::uint64_t{1} << (slot % kWordBits); }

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

std::vector<std::shared_ptr<Operation>> operations_in(const Verdicts& verdicts) {
  std::vector<std::shared_ptr<Operation>> operations;
  operations.reserve(verdicts.agreed.size() + verdicts.refused.size());
  for (const Agreement& agreement : verdicts.agreed) operations.push_back(agreement.operation);
  for (const Refusal& refusal : verdicts.refused) operations.push_back(refusal.operation);
  std::erase(operations, nullptr);
  return operations;
}

}  // namespace

Negotiator::Negotiator(const std::vector<int>& job_ranks, int rank)
    : job_ranks_(job_ranks),
      rank_(rank),
      everyone_(RankSet::all(static_cast<int>(job_ranks.size()))) {}

void Negotiator::number(Operation& operation) {
  if (operation.name.empty()) operation.name = unnamed_key(unnamed_++);
}

std::exception_ptr Negotiator::add(const std::shared_ptr<Operation>& operation) {
  number(*operation);
  if (auto error = error_if_needs_leavers(operation->name)) return error;
  operation->order = submitted_++;
  Waiting& waiting = waiting_[operation->name] = {operation, std::nullopt};
  has_news_ = true;

  if (const auto slot = cache_.find(operation->name)) {
    for (const Version& version : *cache_.at(*slot).versions) {
      if (!version.ranks.contains(rank_) || version.descriptor != operation->descriptor) continue;
      waiting.slot = slot;
      ready_bits_.resize(std::max(ready_bits_.size(), *slot / kWordBits + 1));
      ready_bits_[*slot / kWordBits] |= bit_of(*slot);
      return nullptr;
    }
  }
  announce(waiting);
  return nullptr;
}

void Negotiator::announce(Waiting& waiting) {
  if (const auto slot = std::exchange(waiting.slot, std::nullopt)) {
    ready_bits_[*slot / kWordBits] &= ~bit_of(*slot);
  }
  const Operation& operation = *waiting.operation;
  next_.announcements[operation.name] = {operation.order,
                                         {{operation.descriptor, RankSet::only(rank_)}}};
  has_news_ = true;
}

void Negotiator::announce_all() {
  for (auto& [name, waiting] : waiting_) {
    if (waiting.slot) announce(waiting);
  }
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
  for (std::size_t index = 0; index < ready_bits_.size(); ++index) {
    if (ready_bits_[index] != 0) ballot.ready.push_back({index, ready_bits_[index]});
  }
  has_news_ = false;
  return ballot;
}

void Negotiator::evict(std::size_t slot) {
  const auto waiting = waiting_.find(cache_.at(slot).name);
  if (waiting != waiting_.end() && waiting->second.slot) announce(waiting->second);
  cache_.erase(slot);
}

std::shared_ptr<Operation> Negotiator::take(const std::string& name) {
  auto node = waiting_.extract(name);
  if (node.empty()) return nullptr;
  if (const auto slot = node.mapped().slot) ready_bits_[*slot / kWordBits] &= ~bit_of(*slot);
  // It may have been announced while the round that settles it was under way.
  next_.announcements.erase(name);
  return std::move(node.mapped().operation);
}

Verdicts Negotiator::apply(const Ballot& merged) {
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
  agree_on_bits(merged.ready, verdicts);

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

void Negotiator::agree_on_bits(const std::vector<SlotWord>& ready, Verdicts& verdicts) {
  for (const SlotWord word : ready) {
    for (std::uint64_t bits = word.bits; bits != 0; bits &= bits - 1) {
      const std::size_t slot =
          word.index * kWordBits + static_cast<std::size_t>(std::countr_zero(bits));
      if (!cache_.holds(slot)) continue;  // evicted in this very round
      cache_.touch(slot);
      judge(cache_.at(slot).name, cache_.at(slot).versions, joined_, verdicts);
    }
  }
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
    judge(name, versions, std::move(absent), verdicts);
    if (is_unnamed(name)) continue;
    if (cache_.full()) evict(cache_.least_recently_used());
    cache_.insert(name, versions);
  }
}

void Negotiator::judge(const std::string& name, std::shared_ptr<const Versions> versions,
                       RankSet absent, Verdicts& verdicts) {
  if (!absent.contains(rank_)) {
    // The agreed description decides what is read of the tensor, so it must be this rank's own.
    const auto waiting = waiting_.find(name);
    const bool is_own = waiting != waiting_.end() &&
                        describes(*versions, rank_, waiting->second.operation->descriptor);
    if (!is_own) {  // the job fails, and abandon must find what this round has taken so far
      for (const auto& operation : operations_in(verdicts))
        waiting_[operation->name] = {operation, std::nullopt};
    }
    WireReader::require(is_own);
  }
  std::shared_ptr<Operation> operation = absent.contains(rank_) ? nullptr : take(name);
  const Descriptor& descriptor = versions->front().descriptor;
  if (can_run_without(descriptor, absent)) {
    verdicts.agreed.push_back({std::move(versions), std::move(absent), std::move(operation)});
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
  std::vector<Refusal> doomed;
  for (const auto& [name, waiting] : waiting_) {
    if (auto error = error_if_needs_leavers(name)) doomed.push_back({waiting.operation, error});
  }
  for (Refusal& refusal : doomed) {
    take(refusal.operation->name);
    verdicts.refused.push_back(std::move(refusal));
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
  for (const auto& [name, waiting] : waiting_) {
    oldest = std::min(oldest.value_or(TimePoint::max()), waiting.operation->submitted_at);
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
  for (const auto& [name, waiting] : waiting_) {
    if (announced_.contains(name)) continue;
    lines.emplace(waiting.operation->order, quote_name(name) + " is not negotiated yet");
  }
  std::vector<std::string> oldest_first;
  for (auto& [order, line] : lines) oldest_first.push_back(std::move(line));
  return oldest_first;
}

std::vector<std::shared_ptr<Operation>> Negotiator::abandon() {
  std::vector<std::shared_ptr<Operation>> operations;
  for (auto& [name, waiting] : std::exchange(waiting_, {})) {
    operations.push_back(std::move(waiting.operation));
  }
  return operations;
}

}  // namespace gradwire
