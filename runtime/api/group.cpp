#include "gradwire/group.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "collectives/device/norm.hpp"
#include "collectives/reduce/squares.hpp"
#include "runtime/api/access.hpp"
#include "runtime/api/messages.hpp"
#include "runtime/api/operations.hpp"
#include "runtime/driver.hpp"
#include "runtime/lane/lane.hpp"

namespace gradwire {

Group::Group(std::shared_ptr<Driver> driver, std::vector<int> ranks)
    : driver_(std::move(driver)), ranks_(std::move(ranks)) {
  const auto found = std::find(ranks_.begin(), ranks_.end(), driver_->topology().rank());
  if (found != ranks_.end()) rank_ = static_cast<int>(found - ranks_.begin());
}

int Group::rank() const { return rank_; }
int Group::size() const { return static_cast<int>(ranks_.size()); }
const std::vector<int>& Group::ranks() const { return ranks_; }

Lane& Group::lane() const {
  if (!lane_) {
    throw InvalidArgument(fmt::format("rank {} is not a member of the group of ranks {}",
                                      driver_->topology().rank(), fmt::join(ranks_, ", ")));
  }
  return *lane_;
}

Handle Group::submit(std::shared_ptr<Operation> operation, bool will_wait) {
  driver_->require_running();
  PendingNames& names = lane().names();
  await_streams(*operation, driver_->gpu());
  names.claim(operation->name);
  try {
    driver_->enqueue([lane = lane_, operation] { lane->submit(operation); }, !will_wait);
  } catch (...) {
    names.release(operation->name);
    throw;
  }
  return {std::move(operation), driver_};
}

Handle Group::allreduce_async(TensorView input, ReduceOptions options) {
  return submit(make_allreduce(std::move(input), std::move(options)), false);
}

TensorView Group::allreduce(TensorView input, ReduceOptions options) {
  return submit(make_allreduce(std::move(input), std::move(options)), true).wait();
}

Handle Group::broadcast_async(TensorView input, int root, OpOptions options) {
  return submit(make_broadcast(std::move(input), root, size(), std::move(options)), false);
}

TensorView Group::broadcast(TensorView input, int root, OpOptions options) {
  return submit(make_broadcast(std::move(input), root, size(), std::move(options)), true).wait();
}

Handle Group::allgather_async(TensorView input, OpOptions options) {
  return submit(make_allgather(std::move(input), std::move(options)), false);
}

TensorView Group::allgather(TensorView input, OpOptions options) {
  return submit(make_allgather(std::move(input), std::move(options)), true).wait();
}

Handle Group::reduce_scatter_async(TensorView input, ReduceOptions options) {
  return submit(make_reduce_scatter(std::move(input), rank_, size(), std::move(options)), false);
}

TensorView Group::reduce_scatter(TensorView input, ReduceOptions options) {
  OperationPtr operation = make_reduce_scatter(std::move(input), rank_, size(), std::move(options));
  return submit(std::move(operation), true).wait();
}

Handle Group::alltoall_async(TensorView input, std::vector<std::int64_t> splits,
                             OpOptions options) {
  return submit(make_alltoall(std::move(input), std::move(splits), size(), std::move(options)),
                false);
}

TensorView Group::alltoall(TensorView input, std::vector<std::int64_t> splits, OpOptions options) {
  OperationPtr operation =
      make_alltoall(std::move(input), std::move(splits), size(), std::move(options));
  return submit(std::move(operation), true).wait();
}

Handle Group::squared_norm_async(std::vector<std::string> members, std::string name,
                                 std::optional<TensorView> out) {
  return submit(make_norm(std::move(members), std::move(name), std::move(out)), false);
}

double Group::squared_norm(std::vector<std::string> members, std::string name) {
  const Handle norm = submit(make_norm(std::move(members), std::move(name), {}), true);
  return norm.wait().values<double>()[0];
}

void Group::add_to_sketch(const TensorView& sketch, const TensorView& tensor,
                          std::uint64_t seed) const {
  check_sketching(sketch, tensor);
  if (tensor.device.kind == DeviceKind::kHost) {
    return gradwire::add_to_sketch(static_cast<float*>(sketch.data),
                                   static_cast<const std::byte*>(tensor.data), tensor.dtype,
                                   tensor.count(), seed);
  }
  driver_->require_running();
  gpu::add_to_sketch(*driver_->gpu().bind(tensor.device.index), sketch, tensor, seed);
}

Handle Group::submit(std::shared_ptr<Message> message) {
  driver_->enqueue([lane = GroupAccess::lane(*this), message] { lane->submit(message); });
  return {std::move(message), driver_};
}

Handle Group::send_async(TensorView input, int to, SendOptions options) {
  driver_->require_running();
  return submit(make_send(std::move(input), to, size(), options, driver_->gpu()));
}

void Group::send(TensorView input, int to, SendOptions options) {
  send_async(std::move(input), to, options).wait();
}

Handle Group::recv_async(TensorView out, std::optional<int> from, int tag) {
  driver_->require_running();
  return submit(make_recv(std::move(out), from, size(), tag, driver_->gpu()));
}

int Group::recv(TensorView out, std::optional<int> from, int tag) {
  return recv_async(std::move(out), from, tag).sender();
}

void Group::set_timeout(double seconds) {
  if (!(seconds >= 0)) {
    throw InvalidArgument(fmt::format("a timeout must be 0 or more seconds, not {}", seconds));
  }
  std::ignore = lane();
  constexpr double kForever = 1e9;  // beyond this, a deadline in nanoseconds could overflow
  driver_->with_coordinator([&](Coordinator& coordinator) {
    coordinator.set_timeout(channel_, from_seconds(std::min(seconds, kForever)));
  });
}

Handle Group::barrier_async() { return submit(make_barrier(), false); }

void Group::barrier() { submit(make_barrier(), true).wait(); }

int Group::join() {
  driver_->require_running();
  Lane& own = lane();
  const auto completion = std::make_shared<Completion>();
  const bool whole_job = channel_ == Coordinator::kJobChannel;
  driver_->with_coordinator([&](Coordinator& coordinator) {
    own.join(completion);
    if (whole_job && !completion->done()) coordinator.tell_services_of_join(true);
  });
  const auto last = static_cast<int>(Handle(completion, driver_).received_splits().at(0));
  if (whole_job) {
    driver_->with_coordinator(
        [](Coordinator& coordinator) { coordinator.tell_services_of_join(false); });
  }
  return last;
}

}  // namespace gradwire
