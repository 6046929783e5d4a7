#include "runtime/negotiation/voting.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace gradwire {
namespace {

constexpr int kMostRanksInOneStep = 32;

int fan_for(int ranks, Duration latency) {
  return latency >= kLongDelay && ranks <= kMostRanksInOneStep ? std::max(ranks - 1, 1) : 1;
}

}  // namespace

Voting::Voting(ServiceHost& host, Channel channel, const std::vector<int>& job_ranks, int rank)
    : host_(host),
      channel_(channel),
      job_ranks_(job_ranks),
      rank_(rank),
      fan_(fan_for(static_cast<int>(job_ranks.size()), host.shape().latency)),
      steps_(fan_ > 1 ? 1 : static_cast<int>(std::bit_width(job_ranks.size() - 1))) {}

void Voting::send(std::uint64_t vote, int step, const Ballot* ballot) {
  WireWriter message = ServiceHost::message(channel_);
  message.fixed(kMark);
  message.number(vote);
  message.choice(step);
  if (ballot != nullptr) ballot->write(message);
  host_.stats().negotiation_bytes += message.bytes().size() * static_cast<std::size_t>(fan_);
  const auto ahead = [&](int distance) {
    return job_ranks_[static_cast<std::size_t>(rank_ + distance) % job_ranks_.size()];
  };
  for (int distance = 2; distance <= fan_; ++distance) host_.post(ahead(distance), message);
  host_.post(ahead(1 << step), std::move(message));
}

// Step 0 alone would pass the news of a vote from each rank to the next, in N hops. Messages with
// no ballot carry it down a binomial tree instead.
void Voting::call_others(std::uint64_t vote, int below_step) {
  if (steps_ <= 2 || vote < called_vote_) return;
  if (vote > std::exchange(called_vote_, vote)) called_below_step_ = 1;
  for (; called_below_step_ < below_step; ++called_below_step_) {
    send(vote, called_below_step_, nullptr);
  }
}

void Voting::on_message(ConstBytes body) {
  WireReader reader(body);
  const std::uint64_t vote = reader.number(vote_ + 1);
  const int step = reader.choice(steps_ - 1);
  if (vote < vote_) return;  // a call that the vote has outrun
  if (reader.rest().empty()) {
    call_others(vote, step);
  } else {
    arrivals_.push_back({vote, step, Ballot::read(reader, static_cast<int>(job_ranks_.size()))});
    reader.finish();
  }
  newest_wanted_vote_ = std::max(newest_wanted_vote_.value_or(0), vote);
  if (!active_since_ && !called_since_) called_since_ = host_.now();
}

void Voting::enter(Ballot ballot) {
  merged_ = std::move(ballot);
  step_ = 0;
  active_since_ = host_.now();
  if (steps_ > 0) send(vote_, 0, &merged_);
  if (!called_since_) call_others(vote_, steps_);
  called_since_.reset();
}

std::optional<Ballot> Voting::advance() {
  if (!active_since_) return std::nullopt;
  while (step_ < steps_) {
    const auto arrival = std::find_if(arrivals_.begin(), arrivals_.end(), [&](const Arrival& one) {
      return one.vote == vote_ && one.step == step_;
    });
    if (arrival == arrivals_.end()) return std::nullopt;
    merged_.merge(arrival->ballot);
    arrivals_.erase(arrival);
    if (++heard_in_step_ < fan_) continue;
    heard_in_step_ = 0;
    if (++step_ < steps_) send(vote_, step_, &merged_);
  }
  ++vote_;
  ++host_.stats().negotiation_rounds;
  active_since_.reset();
  if (newest_wanted_vote_ == vote_) called_since_ = host_.now();
  return std::move(merged_);
}

}  // namespace gradwire
