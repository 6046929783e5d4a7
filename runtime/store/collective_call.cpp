#include "runtime/store/collective_call.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <new>

namespace gradwire::store {
namespace {

// The first letter of a word says which step sent it, and how that step went.
constexpr char kCall = 'c';
constexpr char kResult = 'r';
constexpr char kCheckpointFailure = 'k';
constexpr char kMismatch = 'm';
constexpr char kNoMemory = 'o';
constexpr char kOtherFailure = 'e';

/// "rank 0 <verb> a; ranks 1-2 <verb> b".
template <class Value>
std::string list_versions(std::string_view verb, const std::vector<Value>& by_rank) {
  std::map<Value, RankSet> ranks;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) ranks[by_rank[rank]].insert(rank);
  std::vector<std::string> clauses;
  for (const Value& value : by_rank) {
    if (const auto node = ranks.extract(value)) {
      clauses.push_back(fmt::format("{} {} {}", to_string(node.mapped()), verb, value));
    }
  }
  return fmt::format("{}", fmt::join(clauses, "; "));
}

template <class Value>
bool all_equal(const std::vector<Value>& values) {
  return std::adjacent_find(values.begin(), values.end(), std::not_equal_to()) == values.end();
}

}  // namespace

CollectiveCall::CollectiveCall(Client& client, std::string name)
    : client_(client), name_(std::move(name)), lock_(client.collective_mutex) {
  client_.with_service([](StoreService& service) { service.pause(); });
}

CollectiveCall::~CollectiveCall() {
  client_.try_with_service([](StoreService& service) { service.resume(); });
}

void CollectiveCall::agree(const std::string& arguments) { compare(arguments, {}); }

void CollectiveCall::agree_and_settle(const std::string& arguments, Rounds rounds) {
  std::vector<std::uint64_t> counts;
  client_.with_service([&](StoreService& service) { counts = service.worker().push_counts(); });
  WireWriter writer;
  for (const std::uint64_t count : counts) writer.number(count);
  const std::vector<std::string> attachments = compare(arguments, as_text(writer));

  if (client_.options.mode == StoreMode::kSync) {
    std::vector<WireReader> readers;
    std::transform(attachments.begin(), attachments.end(), std::back_inserter(readers), reader_of);
    std::vector<std::uint64_t> by_rank(readers.size());
    for (std::size_t id = 0; id < counts.size(); ++id) {
      for (std::size_t rank = 0; rank < readers.size(); ++rank) {
        by_rank[rank] = readers[rank].number();
      }
      counts[id] = *std::min_element(by_rank.begin(), by_rank.end());
      if (rounds == Rounds::kMayBeOpen || all_equal(by_rank)) continue;
      throw MismatchError(fmt::format(
          "the store's {} needs whole rounds, but of the pushes to {}, {}: even them out, or call "
          "join first",
          name_, to_string(client_.catalog.keys()[id]->key), list_versions("made", by_rank)));
    }
  }
  const auto settled = std::make_shared<Completion>();
  client_.with_service([&](StoreService& service) { service.worker().settle(counts, settled); });
  wait(settled);
  together([] {});
  client_.with_service([](StoreService& service) { service.server().apply_overwrites(); });
}

std::vector<std::string> CollectiveCall::gather(const std::function<std::string()>& work) {
  std::string word;
  try {
    word = kResult + work();
  } catch (const CheckpointError& error) {
    word = kCheckpointFailure + std::string(error.what());
  } catch (const MismatchError& error) {
    word = kMismatch + std::string(error.what());
  } catch (const OutOfMemory& error) {
    word = kNoMemory + std::string(error.what());
  } catch (const std::bad_alloc&) {
    word = kOtherFailure + std::string("there is not enough memory");
  } catch (const InvalidArgument& error) {
    word = kOtherFailure + std::string(error.what());
  }
  std::vector<std::string> words = exchange(std::move(word));
  for (std::size_t rank = 0; rank < words.size(); ++rank) {
    WireReader::require(!words[rank].empty() && words[rank].front() != kCall);
    const char outcome = words[rank].front();
    words[rank].erase(0, 1);
    if (outcome == kResult) continue;
    const auto message =
        fmt::format("the store's {} failed on rank {}: {}", name_, rank, words[rank]);
    if (outcome == kCheckpointFailure) throw CheckpointError(message);
    if (outcome == kMismatch) throw MismatchError(message);
    if (outcome == kNoMemory) throw OutOfMemory(message);
    throw InvalidArgument(message);
  }
  return words;
}

void CollectiveCall::together(const std::function<void()>& work) {
  gather([&] {
    work();
    return std::string();
  });
}

std::vector<KeyShard> CollectiveCall::key_shards() {
  std::vector<KeyShard> copies;
  const std::size_t keys = client_.catalog.keys().size();
  client_.with_service([&](StoreService& service) {
    for (std::size_t id = 0; id < keys; ++id) copies.push_back(service.server().key_shard(id));
  });
  return copies;
}

void CollectiveCall::wait(const std::shared_ptr<Completion>& completion) {
  try {
    client_.handle(completion).wait();
  } catch (...) {
    if (!completion->done()) client_.abandon();
    throw;
  }
}

std::vector<std::string> CollectiveCall::exchange(std::string word) {
  const auto allgather = std::make_shared<Allgather>(Allgather{name_, std::move(word)});
  client_.with_service([&](StoreService& service) { service.contribute(allgather); });
  wait(allgather->completion);
  return std::move(allgather->heard);
}

std::vector<std::string> CollectiveCall::compare(const std::string& arguments,
                                                 const std::string& attachment) {
  WireWriter writer;
  writer.fixed(kCall);
  writer.text(fmt::format("{}({})", name_, arguments));
  writer.text(attachment);
  std::vector<std::string> calls;
  std::vector<std::string> attachments;
  for (const std::string& word : exchange(as_text(writer))) {
    WireReader reader = reader_of(word);
    WireReader::require(reader.fixed<char>() == kCall);
    calls.emplace_back(reader.text());
    attachments.emplace_back(reader.text());
  }
  if (!all_equal(calls)) {
    throw MismatchError("the ranks disagree on a collective call to the store: " +
                        list_versions("called", calls));
  }
  return attachments;
}

}  // namespace gradwire::store
