// One worker's requests to one piece, which a shard serves strictly in order. That order is all the
// consistency there is: a pull is not answered until the pushes before it are applied, and keeps
// the push behind it, and so the next round, from starting until its values have been sent.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/store/service/wire/protocol.hpp"

namespace gradwire::store {

using SharedBytes = std::shared_ptr<const std::vector<std::byte>>;

inline SharedBytes share_copy(ConstBytes bytes) {
  return std::make_shared<const std::vector<std::byte>>(bytes.begin(), bytes.end());
}

inline void set_payload(Request& request, SharedBytes bytes) {
  request.payload = *bytes;
  request.keeper = std::move(bytes);
}

class RequestQueue {
 public:
  /// A payload with no keeper stays in its message, until keep_last.
  void append(Request request) {
    if (pushes(request.verb) && request.last) ++whole_pushes_;
    entries_.push_back(std::move(request));
  }
  /// Copies the last request's payload out of its message. One that was applied at once needs none.
  void keep_last() {
    Request& request = entries_.back();
    if (!request.keeper && !request.cell && !request.payload.empty())
      set_payload(request, share_copy(request.payload));
  }

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  [[nodiscard]] const Request& head() const { return entries_.front(); }
  /// Whether a push is first, with all its fragments.
  [[nodiscard]] bool has_push() const { return pushes(head().verb) && whole_pushes_ > 0; }

  /// Whether a preview is first, and still lacks its sum.
  [[nodiscard]] bool has_preview() const { return head().verb == Verb::kPreview && !previewed_; }
  /// Makes the preview a read of `sum`.
  void answer_preview(SharedBytes sum) {
    set_payload(entries_.front(), std::move(sum));
    previewed_ = true;
  }

  /// Lists the fragments of the push or preview that is first.
  void list_push(std::vector<const Request*>& fragments) const {
    for (const Request& request : entries_) {
      fragments.push_back(&request);
      if (request.last) return;
    }
  }
  /// Of a pushpull, the pull remains.
  void pop_push() {
    --whole_pushes_;
    while (!head().last) entries_.pop_front();
    Request& request = entries_.front();
    if (request.verb != Verb::kPushPull) return entries_.pop_front();
    request.verb = Verb::kPull;
    request.payload = {};
    request.keeper.reset();
  }

  /// Whether a read is first, and its reply has not been queued.
  [[nodiscard]] bool has_read() const {
    return !pushes(head().verb) && !has_preview() && !replying_;
  }
  void begin_reply() { replying_ = true; }
  /// Whether the read that is first is of the access that was answered last.
  [[nodiscard]] bool continues_a_read() const { return head().ticket == answered_; }
  void pop_read() {
    answered_ = head().ticket;
    replying_ = previewed_ = false;
    entries_.pop_front();
  }

 private:
  std::list<Request> entries_;
  std::size_t whole_pushes_ = 0;
  std::optional<Ticket> answered_;
  bool replying_ = false;
  bool previewed_ = false;
};

}  // namespace gradwire::store
