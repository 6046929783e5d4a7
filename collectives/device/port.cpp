#include "collectives/device/port.hpp"

#include <fmt/format.h>

#include "collectives/device/context.hpp"
#include "collectives/device/cuda.hpp"
#include "gradwire/error.hpp"

namespace gradwire::gpu {

Port::Port(Duration patience) : patience_(patience), open_(open_cuda) {}

std::shared_ptr<Context> Port::bind(int index) {
  const std::lock_guard opening(opening_mutex_);
  std::shared_ptr<Context> context = bound();
  if (!context) {
    context = std::make_shared<Context>(open_(index), index, patience_);
    const std::lock_guard lock(mutex_);
    context_ = context;
  }
  if (context->device().index != index) {
    throw InvalidArgument(fmt::format(
        "the tensor is on GPU {}, but this rank works on GPU {}: run a rank for each GPU", index,
        context->device().index));
  }
  return context;
}

std::shared_ptr<Context> Port::bound() const {
  const std::lock_guard lock(mutex_);
  return context_;
}

bool Port::abort() const {
  const std::shared_ptr<Context> context = bound();
  return !context || context->abort(std::chrono::seconds(3));
}

}  // namespace gradwire::gpu
