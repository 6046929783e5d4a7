// One worker's requests to one piece, which a shard serves strictly in order. That order is all the
// consistency there is: a pull is not answered until the pushes before it are applied, and keeps
// the push behind it, and so the next round, from starting until its values have been sent.
#pragma once

#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/store/service/protocol.hpp"

namespace gradwire::store {

using SharedBytes = std::shared_ptr<const std::vector<std::byte>>;

inline SharedBytes share_copy(ConstBytes bytes) {
  return std::make_shared<const std::vector<std::byte>>(bytes.begin(), bytes.end());
}

class RequestQueue {
 public:
  /// Unless `storage` holds it, the payload stays where it is, until keep_last.
  void append(Request request, SharedBytes storage = {}) {
    if (pushes(request.verb) && request.last) ++whole_pushes_;
    entries_.push_back({std::move(request), std::move(storage)});
  }
  /// Copies the last request's payload out of its message. One that was applied at once needs none.
  void keep_last() {
    Entry& entry = entries_.back();
    ConstBytes& payload = entry.request.payload;
    if (entry.storage || payload.empty()) return;
    entry.storage = share_copy(payload);
    payload = *entry.storage;
  }

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  [[nodiscard]] const Request& head() const { return entries_.front().request; }
  /// Whether a push is first, with all its fragments.
  [[nodiscard]] bool has_push() const { return pushes(head().verb) && whole_pushes_ > 0; }

  /// Whether a preview is first, and still lacks its sum.
  [[nodiscard]] bool has_preview() const { return head().verb == Verb::kPreview && !previewed_; }
  /// Makes the preview a read of `sum`.
  void answer_preview(SharedBytes sum) {
    Entry& entry = entries_.front();
    entry.request.payload = *sum;
    entry.storage = std::move(sum);
    previewed_ = true;
  }

  /// Lists the fragments of the push or preview that is first.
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
  [[nodiscard]] bool has_read() const {
    return !pushes(head().verb) && !has_preview() && !replying_;
  }
  void begin_reply() { replying_ = true; }
  void pop_read() {
    replying_ = previewed_ = false;
    entries_.pop_front();
  }

 private:
  struct Entry {
    Request request;
    SharedBytes storage{};
  };

  std::list<Entry> entries_;
  std::size_t whole_pushes_ = 0;
  bool replying_ = false;
  bool previewed_ = false;
};

}  // namespace gradwire::store
