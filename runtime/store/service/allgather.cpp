#include "runtime/store/service/allgather.hpp"

#include <fmt/format.h>

namespace gradwire::store {

void Allgathers::contribute(std::shared_ptr<Allgather> allgather, std::uint64_t epoch) {
  number_ = {epoch, epoch == number_.first ? number_.second + 1 : 1};
  words_.erase(words_.begin(), words_.try_emplace(number_).first);
  current_ = std::move(allgather);
  since_ = host_.now();
  for (int rank = 0; rank < roster_.size(); ++rank) {
    WireWriter& writer = outbox_.notice(rank, Record::kAllgather);
    writer.number(number_.first);
    writer.number(number_.second);
    writer.text(current_->said);
  }
}

void Allgathers::on_word(int rank, WireReader& reader) {
  const Number number{reader.number(), reader.number()};
  auto& words = words_[number];
  words[rank] = reader.text();
  // A rank's own word always comes, so this finds those that had left before the allgather began.
  if (rank == host_.rank() || words.size() == static_cast<std::size_t>(roster_.size())) check();
}

void Allgathers::check() {
  if (!current_) return;
  const RankSet absent = missing();
  for (const int rank : absent.ranks()) {
    const WorkerState& worker_state = roster_[rank];
    if (worker_state.state == WorkerState::kWorking && worker_state.epoch <= number_.first)
      continue;
    const char* how = worker_state.state == WorkerState::kClosed ? "closed the store"
                      : worker_state.state == WorkerState::kLost ? "left"
                                                                 : "called join";
    return fail(std::make_exception_ptr(
        PeerError(fmt::format("the store's {} is collective, but rank {} has {} without calling it",
                              current_->topic, rank, how))));
  }
  if (!absent.empty()) return;
  for (auto& [rank, word] : words_.at(number_)) current_->heard.push_back(std::move(word));
  host_.finish(*std::exchange(current_, nullptr)->completion, nullptr);
}

void Allgathers::fail(const std::exception_ptr& error) {
  if (current_) host_.finish(*std::exchange(current_, nullptr)->completion, error);
}

std::optional<TimePoint> Allgathers::waiting_since() const {
  return current_ ? std::optional(since_) : std::nullopt;
}

std::string Allgathers::describe_wait() const {
  return fmt::format("the store's {} waits for {}", current_->topic, to_string(missing()));
}

RankSet Allgathers::missing() const {
  const auto& words = words_.at(number_);
  RankSet absent;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (!words.contains(rank)) absent.insert(rank);
  }
  return absent;
}

}  // namespace gradwire::store
