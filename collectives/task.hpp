// The coroutine type of the collective algorithms. It lets each read from top to bottom, while many
// slices interleave on one thread.
#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace gradwire {

/// Does nothing until it is awaited, or its handle is resumed.
class [[nodiscard]] Task {
 public:
  struct Promise;
  using promise_type = Promise;  // NOLINT(readability-identifier-naming)
  using Handle = std::coroutine_handle<Promise>;

  struct ReturnToCaller : std::suspend_always {
    static std::coroutine_handle<> await_suspend(Handle finished) noexcept {
      return finished.promise().caller;
    }
  };

  struct Promise {
    std::coroutine_handle<> caller = std::noop_coroutine();
    std::exception_ptr error{};

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    static std::suspend_always initial_suspend() { return {}; }
    static ReturnToCaller final_suspend() noexcept { return {}; }
    static void return_void() {}
    void unhandled_exception() { error = std::current_exception(); }
  };

  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  [[nodiscard]] Handle handle() const { return handle_; }

  static bool await_ready() { return false; }
  Handle await_suspend(std::coroutine_handle<> caller) {
    handle_.promise().caller = caller;
    return handle_;
  }
  void await_resume() const {
    if (handle_.promise().error) std::rethrow_exception(handle_.promise().error);
  }

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace gradwire
