// The steps that a store's collective calls are made of. Each ends alike on every rank: all go on,
// or all throw. The long work between them runs on the caller's thread, so the coordinator keeps
// answering.
#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/store/client.hpp"

namespace gradwire::store {

/// Ranks exchange strings, which may hold any bytes.
inline std::string as_text(const WireWriter& writer) {
  return {reinterpret_cast<const char*>(writer.bytes().data()), writer.bytes().size()};
}

inline WireReader reader_of(const std::string& text) {
  return WireReader(std::as_bytes(std::span(text)));
}

class CollectiveCall {
 public:
  /// Until it is destroyed, other threads' collective calls block and their pushes are held back.
  CollectiveCall(Client& client, std::string name);
  ~CollectiveCall();
  CollectiveCall(const CollectiveCall&) = delete;
  CollectiveCall& operator=(const CollectiveCall&) = delete;

  /// Throws MismatchError unless every rank makes this call with these arguments.
  void agree(const std::string& arguments);

  enum class Rounds : std::uint8_t { kMayBeOpen, kMustBeWhole };
  /// Agrees, then waits until every round that all workers have pushed is applied on every shard.
  /// Nothing then touches the shards' arrays until the call ends.
  void agree_and_settle(const std::string& arguments, Rounds rounds);

  /// Runs `work`, and returns what it returned on each rank. If it threw on any, throws on all.
  std::vector<std::string> gather(const std::function<std::string()>& work);
  void together(const std::function<void()>& work);

  /// Copies of what this rank's shard holds, by id. They share its arrays.
  [[nodiscard]] std::vector<KeyShard> key_shards();

  /// If the wait is interrupted this rank is out of step for good, and so leaves the store.
  void wait(const std::shared_ptr<Completion>& completion);

 private:
  std::vector<std::string> exchange(std::string word);
  /// Returns each rank's `attachment`.
  std::vector<std::string> compare(const std::string& arguments, const std::string& attachment);

  Client& client_;
  std::string name_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace gradwire::store
