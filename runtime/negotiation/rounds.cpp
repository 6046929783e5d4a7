#include "runtime/negotiation/rounds.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace gradwire {

Rounds::Rounds(ServiceHost& host, Channel channel, const std::vector<int>& job_ranks, int rank)
    : host_(host),
      channel_(channel),
      job_ranks_(job_ranks),
      rank_(rank),
      steps_(static_cast<int>(std::bit_width(job_ranks.size() - 1))) {}

void Rounds::send(std::uint64_t round, int step, const Ballot* ballot) {
  WireWriter message = ServiceHost::message(channel_);
  message.fixed(kMark);
  message.number(round);
  message.choice(step);
  if (ballot != nullptr) ballot->write(message);
  host_.stats().negotiation_bytes += message.bytes().size();
  const std::size_t peer = static_cast<std::size_t>(rank_ + (1 << step)) % job_ranks_.size();
  host_.post(job_ranks_[peer], std::move(message));
}

// Step 0 alone would pass the news of a round from each rank to the next, in N hops. Messages with
// no ballot carry it down a binomial tree instead.
void Rounds::call_others(std::uint64_t round, int below_step) {
  if (steps_ <= 2 || round < called_round_) return;
  if (round > std::exchange(called_round_, round)) called_below_step_ = 1;
  for (; called_below_step_ < below_step; ++called_below_step_) {
    send(round, called_below_step_, nullptr);
  }
}

void Rounds::on_message(ConstBytes body) {
  WireReader reader(body);
  const std::uint64_t round = reader.number(round_ + 1);
  const int step = reader.choice(steps_ - 1);
  if (round < round_) return;  // a call that the round has outrun
  if (reader.rest().empty()) {
    call_others(round, step);
  } else {
    arrivals_.push_back({round, step, Ballot::read(reader, static_cast<int>(job_ranks_.size()))});
    reader.finish();
  }
  newest_wanted_round_ = std::max(newest_wanted_round_.value_or(0), round);
  if (!active_since_ && !called_since_) called_since_ = host_.now();
}

void Rounds::enter(Ballot ballot) {
  merged_ = std::move(ballot);
  step_ = 0;
  active_since_ = host_.now();
  if (steps_ > 0) send(round_, 0, &merged_);
  if (!called_since_) call_others(round_, steps_);
  called_since_.reset();
}

std::optional<Ballot> Rounds::advance() {
  if (!active_since_) return std::nullopt;
  while (step_ < steps_) {
    const auto arrival = std::find_if(arrivals_.begin(), arrivals_.end(), [&](const Arrival& one) {
      return one.round == round_ && one.step == step_;
    });
    if (arrival == arrivals_.end()) return std::nullopt;
    merged_.merge(arrival->ballot);
    arrivals_.erase(arrival);
    if (++step_ < steps_) send(round_, step_, &merged_);
  }
  ++round_;
  ++host_.stats().negotiation_rounds;
  active_since_.reset();
  if (newest_wanted_round_ == round_) called_since_ = host_.now();
  return std::move(merged_);
}

}  // namespace gradwire
