#include "runtime/residuals/collector.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "collectives/device/residual.hpp"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

// Under the 64 KiB that MPI sends with no handshake, and quick to add under the driver's lock.
constexpr std::size_t kChunkElements = 14 << 10;
constexpr std::size_t kChunksOnTheirWay = 32;
constexpr Duration kAlertFor = 50ms;

}  // namespace

void ResidualCollector::Question::write(WireWriter& writer) const {
  writer.choice(asker);
  writer.number(id);
  writer.text(prefix);
  writer.number(moment.joins);
  writer.number(moment.commits);
  writer.choice(moment.replaced);
}

ResidualCollector::Question ResidualCollector::Question::read(WireReader& reader, int ranks) {
  Question question{reader.choice(ranks - 1),
                    reader.number(),
                    std::string(reader.text()),
                    {reader.number(), reader.number(), reader.choice(true)}};
  WireReader::require(question.prefix.ends_with('/'));
  return question;
}

std::size_t ResidualCollector::Chunk::count() const {
  return std::min(kChunkElements, elements - offset);
}

ResidualCollector::Chunk ResidualCollector::read_chunk(WireReader& reader) {
  Chunk chunk{std::string(reader.text()), reader.number(), reader.number()};
  WireReader::require(chunk.offset < chunk.elements);
  WireReader::require(reader.rest().empty() ||
                      reader.rest().size() == chunk.count() * sizeof(float));
  return chunk;
}

WireWriter ResidualCollector::message(Kind kind, const Question& question) const {
  WireWriter writer = ServiceHost::message(channel_);
  writer.fixed(kMark);
  writer.choice(kind);
  question.write(writer);
  return writer;
}

void ResidualCollector::post(int position, WireWriter message) {
  host_.post(job_ranks_[static_cast<std::size_t>(position)], std::move(message));
}

std::shared_ptr<Collection> ResidualCollector::collect(const std::string& prefix,
                                                       bool from_others) {
  if (left_ && from_others) {
    throw StateError("this rank has shut down, or removed the group, and can ask no other");
  }
  Inquiry& inquiry =
      inquiries_.emplace_back(Inquiry{.question = {rank_, next_id_++, prefix, table_.now(prefix)},
                                      .collection = std::make_shared<Collection>(),
                                      .last_progress = host_.now()});
  if (from_others) inquiry.unanswered = RankSet::all(size()) - RankSet::only(rank_);
  for (const int peer : inquiry.unanswered.ranks()) {
    post(peer, message(Kind::kQuestion, inquiry.question));
  }
  const std::shared_ptr<Collection> collection = inquiry.collection;
  step();
  return collection;
}

void ResidualCollector::close(const std::string& prefix) {
  table_.close(prefix);
  if (left_) return;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) post(peer, message(Kind::kClosed, {rank_, 0, prefix, {}}));
  }
  note_closed(rank_, prefix);
}

void ResidualCollector::note_closed(int position, const std::string& prefix) {
  RankSet& ranks = closed_by_[prefix];
  ranks.insert(position);
  if (ranks.count() < size()) return;
  table_.erase(prefix);
  closed_by_.erase(prefix);
}

void ResidualCollector::on_message(int source, ConstBytes body) {
  const auto sender = std::ranges::find(job_ranks_, source);
  WireReader::require(sender != job_ranks_.end());
  const auto position = static_cast<int>(sender - job_ranks_.begin());
  WireReader reader(body);
  const Kind kind = reader.choice(Kind::kClosed);
  Question question = Question::read(reader, size());
  if (kind == Kind::kClosed) return note_closed(position, question.prefix);

  alert_until_ = host_.now() + kAlertFor;
  if (question.asker == rank_) {
    const auto inquiry = std::ranges::find(inquiries_, question.id,
                                           [](const Inquiry& one) { return one.question.id; });
    // One that has failed may still get replies.
    if (inquiry != inquiries_.end()) on_reply(kind, position, *inquiry, reader);
  } else if (kind == Kind::kQuestion) {
    questions_.push_back(std::move(question));
  } else {
    WireReader::require(kind == Kind::kChunk);
    const Chunk chunk = read_chunk(reader);
    pass_on(question, chunk, reader.rest());
  }
}

bool ResidualCollector::answer(const Question& question) {
  const std::string& prefix = question.prefix;
  // The asker may have left the join a moment sooner than this rank.
  const bool commits_no_more =
      left_ || (joined_ && table_.now(prefix).joins == question.moment.joins);
  if (!commits_no_more && !table_.has_reached(prefix, question.moment)) return false;
  if (table_.lags_behind(prefix, question.moment)) return false;

  const auto arrays = table_.at(prefix, question.moment);
  WireWriter reply = message(arrays ? Kind::kAnswer : Kind::kGone, question);
  for (const auto& [name, values] : arrays.value_or(ResidualTable::Arrays{})) {
    reply.text(name);
    reply.number(values.count());
  }
  post(question.asker, std::move(reply));
  return true;
}

// `sum` is empty until some rank has had something to add.
void ResidualCollector::pass_on(const Question& question, const Chunk& chunk, ConstBytes sum) {
  const Residual::Values* own = nullptr;
  if (question.asker != rank_) {
    own = table_.at(question.prefix, chunk.name, question.moment);
    if (own == nullptr) return post(question.asker, message(Kind::kGone, question));
  }
  WireWriter next = message(Kind::kChunk, question);
  next.text(chunk.name);
  next.number(chunk.elements);
  next.number(chunk.offset);
  // One of another size is of a rank that had joined when the tensor changed, and counts as zero.
  if (own != nullptr && own->has_value() && (*own)->count() == chunk.elements) {
    std::vector<float> total(chunk.count());
    gpu::read_residual(**own, chunk.offset, total, host_.gpu());
    for (std::size_t i = 0; i < sum.size() / sizeof(float); ++i) {
      float earlier = 0;
      std::memcpy(&earlier, &sum[i * sizeof(float)], sizeof(float));
      total[i] += earlier;
    }
    next.raw(std::as_bytes(std::span(total)));
  } else {
    next.raw(sum);
  }
  post((rank_ + 1) % size(), std::move(next));
}

void ResidualCollector::on_reply(Kind kind, int position, Inquiry& inquiry, WireReader& reader) {
  if (inquiry.collection->done()) return;
  inquiry.last_progress = host_.now();
  if (kind == Kind::kGone) return give_up(inquiry, position);
  if (kind == Kind::kAnswer) {
    WireReader::require(inquiry.unanswered.contains(position));
    inquiry.unanswered = inquiry.unanswered - RankSet::only(position);
    while (!reader.rest().empty()) {
      std::string name(reader.text());
      if (const std::size_t elements = reader.number(); elements > 0) {
        inquiry.wanted.emplace(std::move(name), elements);
      }
    }
    return;
  }
  WireReader::require(kind == Kind::kChunk);
  const Chunk chunk = read_chunk(reader);
  WireReader::require(!inquiry.on_their_way.empty() && chunk == inquiry.on_their_way.front() &&
                      !reader.rest().empty());
  inquiry.on_their_way.pop_front();
  std::vector<float>& sum = inquiry.collection->others[chunk.name];
  if (inquiry.collection->own.contains(chunk.name)) sum.reserve(chunk.elements);
  sum.resize(chunk.offset + chunk.count());
  std::memcpy(&sum[chunk.offset], reader.rest().data(), reader.rest().size());
}

void ResidualCollector::give_up(Inquiry& inquiry, int position) {
  host_.finish(*inquiry.collection,
               std::make_exception_ptr(StateError(fmt::format(
                   "rank {} no longer has the residuals of {} as of step {}: every rank must take "
                   "the same steps, and the one that saves must not train meanwhile",
                   job_ranks_[static_cast<std::size_t>(position)],
                   quote_name(inquiry.question.prefix), inquiry.question.moment.commits))));
}

void ResidualCollector::send_for_chunks(Inquiry& inquiry) {
  const ResidualTable::Arrays& own = inquiry.collection->own;
  while (!inquiry.wanted.empty() && inquiry.on_their_way.size() < kChunksOnTheirWay) {
    const auto& [name, elements] = *inquiry.wanted.begin();
    // Where the ranks differ on a size, this rank's counts, or else the largest.
    const auto next = std::next(inquiry.wanted.begin());
    const bool counts = own.contains(name) ? own.at(name).count() == elements
                                           : next == inquiry.wanted.end() || next->first != name;
    if (counts) {
      const Chunk& chunk =
          inquiry.on_their_way.emplace_back(Chunk{name, elements, inquiry.next_offset});
      pass_on(inquiry.question, chunk, {});
      inquiry.next_offset += chunk.count();
      if (inquiry.next_offset < elements) continue;
    }
    inquiry.next_offset = 0;
    inquiry.wanted.erase(inquiry.wanted.begin());
  }
}

// Returns whether it has ended.
bool ResidualCollector::advance(Inquiry& inquiry) {
  const Question& question = inquiry.question;
  if (!inquiry.has_own && !table_.lags_behind(question.prefix, question.moment)) {
    inquiry.has_own = true;
    if (auto own = table_.at(question.prefix, question.moment)) {
      inquiry.collection->own = *std::move(own);
    } else {
      give_up(inquiry, rank_);
    }
  }
  if (inquiry.collection->done()) return true;
  if (!inquiry.has_own || !inquiry.unanswered.empty()) return false;
  send_for_chunks(inquiry);
  if (inquiry.on_their_way.empty()) host_.finish(*inquiry.collection, nullptr);
  return inquiry.collection->done();
}

bool ResidualCollector::step() {
  return questions_.remove_if([&](const Question& question) { return answer(question); }) +
             inquiries_.remove_if([&](Inquiry& inquiry) { return advance(inquiry); }) >
         0;
}

PollHint ResidualCollector::poll_hint() const {
  if (inquiries_.empty() && questions_.empty() && host_.now() >= alert_until_) return {};
  return {PollHint::kWaiting};
}

std::optional<TimePoint> ResidualCollector::waiting_since() const {
  if (inquiries_.empty()) return std::nullopt;
  return std::ranges::min_element(inquiries_, {}, &Inquiry::last_progress)->last_progress;
}

std::string ResidualCollector::describe_wait() const {
  const Inquiry& inquiry = inquiries_.front();
  const std::string saving = "saving the residuals of " + quote_name(inquiry.question.prefix);
  if (inquiry.unanswered.empty()) return saving + " is in transfer";
  RankSet late;
  for (const int position : inquiry.unanswered.ranks()) {
    late.insert(job_ranks_[static_cast<std::size_t>(position)]);
  }
  return fmt::format("{} waits for {} to take step {}", saving, to_string(late),
                     inquiry.question.moment.commits);
}

void ResidualCollector::leave() {
  left_ = true;
  if (inquiries_.empty()) return;
  fail(std::make_exception_ptr(StateError("this rank shut down while it was saving residuals")));
}

void ResidualCollector::fail(const std::exception_ptr& error) {
  left_ = true;
  for (const Inquiry& inquiry : std::exchange(inquiries_, {})) {
    host_.finish(*inquiry.collection, error);
  }
}

}  // namespace gradwire
