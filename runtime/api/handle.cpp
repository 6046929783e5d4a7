#include "gradwire/handle.hpp"

#include <utility>

#include "collectives/device/context.hpp"
#include "runtime/driver.hpp"

namespace gradwire {

Handle::Handle(std::shared_ptr<Completion> completion, std::shared_ptr<Driver> driver)
    : completion_(std::move(completion)), driver_(std::move(driver)) {}

bool Handle::done() const { return completion_->done(); }

bool Handle::wait_for(std::chrono::nanoseconds limit) const {
  return done() || driver_->wait([this] { return done(); }, limit);
}

TensorView Handle::wait() const {
  std::ignore = wait_for(Duration::max());
  if (completion_->error()) std::rethrow_exception(completion_->error());
  return completion_->result;
}

TensorView Handle::wait_on(void* stream) const {
  std::function<void(void*)> hold_up;
  TensorView result;
  const auto is_queued = [&] {
    if (const auto hurry = std::exchange(completion_->hurry, nullptr)) hurry();
    hold_up = completion_->hold_up;
    if (hold_up) result = completion_->result;
    return done() || hold_up;
  };
  if (!done()) driver_->wait(is_queued);
  if (done()) {
    result = wait();
  } else {
    hold_up(stream);
    completion_->is_waited_on = true;
  }
  gpu::Context::note_use(result, stream);
  return result;
}

std::vector<std::int64_t> Handle::received_splits() const {
  if (done() || !completion_->is_waited_on) wait();
  return completion_->received_splits;
}

int Handle::sender() const {
  if (done() || !completion_->is_waited_on) wait();
  if (completion_->sender < 0) throw InvalidArgument("only a recv has a sender");
  return completion_->sender;
}

void Handle::on_done(std::function<void(std::exception_ptr)> callback) const {
  completion_->on_done(std::move(callback));
}

}  // namespace gradwire
