// One worker's requests to one piece, which a shard serves strictly in order. That order is all the
// consistency there is: a pull is not answered until the pushes before it are applied, and keeps
// the push behind it, and so the next round, from starting until its values have been sent.
#pragma once

#include <cstring>
#include <list>
#include <utility>
#include <vector>

#include "runtime/store/service/protocol.hpp"

namespace gradwire::store {

class Lane {
 public:
  /// The payload stays where it is, until keep_last.
  void append(Request request) {
    if (pushes(request.verb) && request.last) ++whole_pushes_;
    entries_.push_back({std::move(request)});
  }
  /// Copies the last request's payload out of its message. One that was applied at once needs none.
  void keep_last() {
    Entry& entry = entries_.back();
    ConstBytes& payload = entry.request.payload;
    if (entry.storage || payload.empty()) return;
    entry.storage = allocate_bytes(payload.size());
    std::memcpy(entry.storage.get(), payload.data(), payload.size());
    payload = {entry.storage.get(), payload.size()};
  }

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  [[nodiscard]] const Request& head() const { return entries_.front().request; }
  /// Whether a push is first, with all its fragments.
  [[nodiscard]] bool has_push() const { return pushes(head().verb) && whole_pushes_ > 0; }

  void list_push(std::vector<const Request*>& fragments) const {
    for (const Entry& entry : entries_) {
      fragments.push_back(&entry.request);
      if (entry.request.last) return;
    }
  }
  /// Of a pushpull, the pull remains.
  void pop_push() {
    --whole_pushes_;
    while (!head().last) entries_.pop_front();
    Entry& entry = entries_.front();
    if (entry.request.verb != Verb::kPushPull) return entries_.pop_front();
    entry.request.verb = Verb::kPull;
    entry.request.payload = {};
    entry.storage.reset();
  }

  /// Whether a read is first, and its reply has not been queued.
  [[nodiscard]] bool has_read() const { return !pushes(head().verb) && !replying_; }
  void begin_reply() { replying_ = true; }
  void pop_read() {
    replying_ = false;
    entries_.pop_front();
  }

 private:
  struct Entry {
    Request request;
    Memory storage{};
  };

  std::list<Entry> entries_;
  std::size_t whole_pushes_ = 0;
  bool replying_ = false;
};

}  // namespace gradwire::store
