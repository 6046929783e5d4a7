// A runtime's way to its GPU. The first CUDA tensor decides which that is, so a job on the host
// never touches the driver. Any thread may use it.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "common/time.hpp"

namespace gradwire::gpu {

class Backend;
class Context;

class Port {
 public:
  using Open = std::function<std::unique_ptr<Backend>(int index)>;

  /// `patience` is the runtime's timeout.
  explicit Port(Duration patience);

  /// Puts something else in the place of CUDA, before the first tensor.
  void open_with(Open open) { open_ = std::move(open); }

  /// Throws InvalidArgument if that GPU cannot be used, or this rank uses another.
  std::shared_ptr<Context> bind(int index);
  /// Null until a tensor has bound one.
  [[nodiscard]] std::shared_ptr<Context> bound() const;

  /// Ends all work on the device. Returns false if some may still be running.
  [[nodiscard]] bool abort() const;

 private:
  Duration patience_;
  Open open_;
  /// Apart from the other, because opening takes seconds, which the coordinator must not wait for.
  std::mutex opening_mutex_;
  mutable std::mutex mutex_;
  std::shared_ptr<Context> context_;
};

}  // namespace gradwire::gpu
