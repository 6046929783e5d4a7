#include "bindings/python/extension/handover.hpp"

#include <semaphore.h>

#include <atomic>
#include <cstddef>
#include <utility>

namespace gradwire::python {
namespace {

// Small loans wait for the caller's next call, since waking a thread costs more than a small
// operation. Large ones are released promptly, even if no call ever comes.
constexpr std::size_t kPromptReleaseBytes = std::size_t{1} << 20;

struct Loan {
  nb::ndarray<nb::ro> array;
  nb::object storage;
  Loan* next = nullptr;
};

struct Callback {
  nb::callable function;
  Callback* next = nullptr;
};

// A queue with no lock: posting never blocks the coordinator, and fork cannot catch it locked.
// Any thread posts; the GIL guards the taking side.
template <class Item>
class Mailbox {
 public:
  void post(Item* item) {
    item->next = newest_.load();
    while (!newest_.compare_exchange_weak(item->next, item)) {
    }
  }

  std::unique_ptr<Item> take() {
    if (oldest_ == nullptr && newest_.load() != nullptr) {
      for (Item* item = newest_.exchange(nullptr); item != nullptr;) {
        Item* older = std::exchange(item->next, oldest_);
        oldest_ = std::exchange(item, older);
      }
    }
    if (oldest_ == nullptr) return nullptr;
    return std::unique_ptr<Item>(std::exchange(oldest_, oldest_->next));
  }

 private:
  std::atomic<Item*> newest_ = nullptr;
  Item* oldest_ = nullptr;
};

// Not std::counting_semaphore, which can lose a wake-up in the libstdc++ versions that we support.
class Doorbell {
 public:
  Doorbell() noexcept { sem_init(&rings_, 0, 0); }
  void ring() { sem_post(&rings_); }
  /// A signal may end the wait early, which is harmless.
  void wait() { sem_wait(&rings_); }

 private:
  sem_t rings_{};
};

// None of these has a destructor, so the runtime may still use them while the process exits.
Mailbox<Loan> returned;
Mailbox<Callback> due;
Doorbell doorbell;
std::atomic<bool> stopping = false;
thread_local int releases_to_come = 0;

void run(const nb::callable& callback) {
  try {
    callback();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(callback);
  }
}

}  // namespace

std::shared_ptr<void> lend(nb::ndarray<nb::ro> array, nb::object storage) {
  const bool prompt = array.nbytes() >= kPromptReleaseBytes;
  const auto give_back = [prompt](Loan* loan) {
    returned.post(loan);
    if (prompt && releases_to_come == 0) doorbell.ring();
  };
  return std::shared_ptr<Loan>(new Loan{std::move(array), std::move(storage)}, give_back);
}

void release_returned() {
  while (returned.take()) {
  }
}

ReleaseAtEnd::ReleaseAtEnd() { ++releases_to_come; }

ReleaseAtEnd::~ReleaseAtEnd() {
  --releases_to_come;
  release_returned();
}

void call_when_done(const Handle& handle, nb::callable callback) {
  if (handle.done()) return run(callback);
  handle.on_done([waiting = new Callback{std::move(callback)}](const std::exception_ptr&) {
    due.post(waiting);
    doorbell.ring();
  });
}

void serve_callbacks() {
  for (bool last_turn = false; !last_turn;) {
    {
      const nb::gil_scoped_release unlocked;
      doorbell.wait();
    }
    last_turn = stopping.exchange(false);
    while (const auto callback = due.take()) run(callback->function);
    release_returned();
  }
}

void stop_callbacks() {
  stopping = true;
  doorbell.ring();
}

}  // namespace gradwire::python
