#include "runtime/store/service/store_service.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace gradwire::store {
namespace {

using namespace std::chrono_literals;

/// Four fit a message that MPI sends over TCP without a handshake.
constexpr std::size_t kFragmentBytesBetweenHosts = 15 * 1024 + 512;
constexpr std::size_t kFragmentBytesInHost = 4 * kFragmentBytesBetweenHosts;
constexpr std::size_t kFragmentBytesInSharedMemory = 8 * kFragmentBytesBetweenHosts;

/// Another rank may ask a shard at any time, so even an idle one looks for messages this often.
constexpr Duration kIdleNap = 3ms;
/// And this often while its own worker waits: each nap delays a reply or an acknowledgement.
constexpr Duration kBusyNap = 1ms;

constexpr std::size_t kWaitsNamed = 5;

}  // namespace

std::size_t fragment_bytes(const PaceSettings& settings, bool may_share_memory, int hosts) {
  const std::size_t in_host =
      may_share_memory ? kFragmentBytesInSharedMemory : kFragmentBytesInHost;
  return settings.slice_bytes.value_or(hosts == 1 ? in_host : kFragmentBytesBetweenHosts);
}

StoreService::StoreService(ServiceHost& host, Channel channel, StoreOptions options)
    : host_(host),
      roster_(host.shape().ranks),
      outbox_(host, channel, host.shape()),
      payloads_(host, outbox_),
      worker_(host, outbox_, payloads_, options.mode),
      server_(host.rank(), options, roster_, outbox_, payloads_, host.stats()),
      allgathers_(host, roster_, outbox_) {}

void StoreService::install(KeyShard key_shard) {
  if (key_shard.info->id == keys_) {
    worker_.add_key(key_shard.info);
    ++keys_;
  }
  server_.install(std::move(key_shard));
}

void StoreService::truncate(std::size_t id) {
  worker_.truncate(id);
  server_.truncate(id);
  keys_ = std::min(keys_, id);
}

void StoreService::submit(std::vector<Transfer> transfers) {
  for (const Transfer& transfer : transfers) host_.begin(transfer.completion);
  if (failure_ || worker_.has_left()) {
    const auto error = failure_ ? failure_ : std::make_exception_ptr(StateError(kClosedMessage));
    for (const Transfer& transfer : transfers) host_.finish(*transfer.completion, error);
  } else if (paused_) {
    paused_->push_back(std::move(transfers));
  } else {
    for (Transfer& transfer : transfers) {
      transfer.is_clipped = pushes(transfer.verb) && server_.key_shard(transfer.key).clips();
    }
    worker_.submit(std::move(transfers));
  }
}

void StoreService::resume() {
  if (auto calls = std::exchange(paused_, std::nullopt)) {
    for (std::vector<Transfer>& call : *calls) submit(std::move(call));
  }
}

void StoreService::contribute(std::shared_ptr<Allgather> allgather) {
  if (worker_.has_left()) throw StateError(kClosedMessage);
  allgathers_.contribute(std::move(allgather), worker_.worker_state().epoch);
}

void StoreService::on_message(int source, ConstBytes body) {
  outbox_.read(source, body, Record::kAnswer,
               [&](Record record, WireReader& reader) { on_record(source, record, reader); });
}

void StoreService::on_record(int source, Record record, WireReader& reader) {
  switch (record) {
    case Record::kRequest:
      return on_request(source, reader);
    case Record::kApplied:
      return worker_.on_applied(reader.number());
    case Record::kFailed:
      return worker_.on_failed(reader);
    case Record::kReply:
      return worker_.on_reply(source, reader);
    case Record::kWorkerState:
      roster_.update(source, WorkerState::read(reader));
      server_.on_roster_change();
      return allgathers_.check();
    case Record::kSquares:
      return server_.on_squares(source, reader);
    case Record::kNorm:
      return server_.on_norm(CallNorm::read(reader));
    case Record::kOccupancy:
      return server_.on_occupancy(source, reader);
    case Record::kAllgather:
      return allgathers_.on_word(source, reader);
    case Record::kInquiry:
      return answer(source);
    case Record::kAnswer:
      return on_answer(source, reader);
  }
}

void StoreService::on_request(int worker, WireReader& reader) {
  Request request = read_request(reader);
  if (request.in_place) {
    WireReader::require(worker == host_.rank());
    worker_.lend_tensors(request);
  } else if (request.has_payload()) {
    Payload payload = payloads_.read(worker, reader);
    request.payload = payload.bytes;
    request.cell = std::move(payload.cell);
  }
  server_.on_request(worker, std::move(request));
}

bool StoreService::step() {
  const bool settled = worker_.step();
  return outbox_.step() || settled;
}

PollHint StoreService::poll_hint() const {
  if (worker_.waits_for_gpu()) return {PollHint::kWaiting, kNapOnDevice};
  const std::optional<Duration> drain = outbox_.nap();
  if (drain > Duration::zero()) return {PollHint::kStreaming, *drain};
  return {PollHint::kWaiting, drain || worker_.busy() ? kBusyNap : kIdleNap};
}

std::optional<TimePoint> StoreService::waiting_since() const {
  std::optional<TimePoint> oldest = allgathers_.waiting_since();
  for (const Worker::Wait& wait : worker_.waits()) {
    oldest = std::min(oldest.value_or(wait.since), wait.since);
  }
  return oldest;
}

// A worker sees only that a shard has not replied. The shard knows whose push it lacks.
void StoreService::investigate() {
  findings_.emplace();
  for (int shard = 0; shard < roster_.size(); ++shard) outbox_.notice(shard, Record::kInquiry);
}

void StoreService::answer(int worker) {
  const auto holdups = server_.holdups(worker);
  const RankSet silent = outbox_.silent_peers();
  WireWriter& writer = outbox_.notice(worker, Record::kAnswer);
  silent.write(writer);
  writer.number(holdups.size());
  for (const auto& [key, ranks] : holdups) {
    writer.number(key);
    ranks.write(writer);
  }
}

void StoreService::on_answer(int shard, WireReader& reader) {
  WireReader::require(findings_.has_value());
  findings_->answered.insert(shard);
  findings_->silent |= RankSet::read(reader, roster_.size());
  for (std::size_t left = reader.length(); left > 0; --left) {
    RankSet& ranks = findings_->holdups[reader.number()];
    ranks |= RankSet::read(reader, roster_.size());
  }
}

std::string StoreService::describe_wait() const {
  std::vector<std::string> clauses;
  if (allgathers_.waiting_since()) clauses.push_back(allgathers_.describe_wait());
  const Findings findings = findings_.value_or(Findings{RankSet::all(roster_.size()), {}, {}});
  std::vector<Worker::Wait> waits = worker_.waits();
  // The others may only be waiting behind these.
  std::stable_partition(waits.begin(), waits.end(), [&](const Worker::Wait& wait) {
    return findings.holdups.contains(wait.key->id);
  });
  for (const Worker::Wait& wait : std::span(waits).first(std::min(waits.size(), kWaitsNamed))) {
    const auto holdup = findings.holdups.find(wait.key->id);
    clauses.push_back(
        fmt::format("the store's {} of {} waits for {}", noun(wait.verb), to_string(wait.key->key),
                    holdup == findings.holdups.end() ? "its shards"
                                                     : "a push from " + to_string(holdup->second)));
  }
  if (waits.size() > kWaitsNamed) {
    clauses.push_back(fmt::format("{} more keys wait", waits.size() - kWaitsNamed));
  }
  const RankSet silent = findings.silent | (RankSet::all(roster_.size()) - findings.answered);
  if (!silent.empty()) clauses.push_back("no answer comes from " + to_string(silent));
  return fmt::format("{}", fmt::join(clauses, "; "));
}

void StoreService::on_join(bool joined) {
  if (joined) worker_.join();
}

void StoreService::leave() {
  resume();  // the service may be gone before a collective call that is under way ends
  worker_.leave(WorkerState::kLost);
}

void StoreService::fail(const std::exception_ptr& error) {
  failure_ = error;
  worker_.fail(error);
  allgathers_.fail(error);
  resume();
}

}  // namespace gradwire::store
