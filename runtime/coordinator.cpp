#include "runtime/coordinator.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "collectives/device/link.hpp"
#include "runtime/lane/lane.hpp"
#include "runtime/out_of_memory.hpp"
#include "runtime/timeline/timeline.hpp"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

constexpr Duration kSweepEvery = 5ms;
constexpr std::size_t kReserveBytes = std::size_t{1} << 20;

std::exception_ptr with_message(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::bad_alloc& failure) {
    return std::make_exception_ptr(out_of_memory(failure, "gradwire's own records"));
  } catch (...) {
    return error;
  }
}

}  // namespace

Coordinator::Coordinator(Transport& transport, Placement placement, Settings settings, Log log)
    : transport_(transport),
      placement_(std::move(placement)),
      topology_(placement_.host_ids, transport.rank()),
      settings_(std::move(settings)),
      log_(std::move(log)),
      gpu_(settings_.timeout),
      window_(shape()),
      round_trips_(*this, topology_, placement_.latency),
      heartbeat_(*this, transport, settings_.peer_timeout),
      watchdog_(*this, settings_, log_),
      deliver_([this](int source, ConstBytes message) { deliver(source, message); }),
      reserve_(allocate_bytes(kReserveBytes)) {
  stats_.times_last.resize(placement_.host_ids.size());
}

JobShape Coordinator::shape() const {
  return {topology_.size(), topology_.hosts(), static_cast<int>(topology_.neighbours().size()),
          placement_.latency};
}

void Coordinator::open(Channel channel, std::shared_ptr<Service> service) {
  if (failure_) service->fail(failure_);
  services_.emplace(channel, std::move(service));
  rouse(channel);
}

void Coordinator::rouse(Channel channel) {
  if (awake_.contains(channel)) return;
  if (const auto found = services_.find(channel); found != services_.end()) awake_.insert(*found);
}

std::shared_ptr<Lane> Coordinator::open_lane(Channel channel, std::vector<int> ranks,
                                             int tag_block) {
  std::vector<int> host_ids;
  host_ids.reserve(ranks.size());
  for (const int member : ranks) host_ids.push_back(topology_.host_of(member));
  const auto position = std::find(ranks.begin(), ranks.end(), rank()) - ranks.begin();
  const Topology placement(host_ids, static_cast<int>(position));
  auto link = std::make_shared<gpu::Link>(
      gpu_, settings_.gpu_route, [this, position](const std::string& status, bool is_fallback) {
        log_(is_fallback && position == 0 ? Severity::kWarning : Severity::kInfo,
             "the route of GPU tensors: " + status);
      });
  // The library reduces over the whole communicator only.
  auto lane = std::make_shared<Lane>(
      *this, channel, std::move(link),
      std::make_unique<Fabric>(transport_, std::move(ranks), placement, tag_block),
      settings_.allreduce_by_library && channel == kJobChannel);
  open(channel, lane);
  return lane;
}

void Coordinator::open_timeline(Channel channel, std::shared_ptr<TraceFile> file,
                                std::function<TimePoint()> clock) {
  const auto opened =
      std::make_shared<Timeline>(*this, channel, std::move(file), std::move(clock), log_);
  timeline_ = opened;
  open(channel, opened);
}

Timeline* Coordinator::timeline() { return timeline_.lock().get(); }

void Coordinator::post(int peer, WireWriter message) {
  if (peer == rank()) return to_self_.push_back(message.take());
  stats_.bytes_sent += message.bytes().size();
  if (!shares_host(peer)) stats_.bytes_sent_between_hosts += message.bytes().size();
  transport_.post(peer, message.take());
}

void Coordinator::deliver(int source, ConstBytes message) {
  if (failure_) return;
  WireReader reader(message);
  const auto channel = reader.fixed<Channel>();
  if (channel == Watchdog::kChannel) return watchdog_.on_message(source, reader.rest());
  if (channel == Heartbeat::kChannel) return heartbeat_.on_message(reader.rest());
  if (channel == RoundTrips::kChannel) {
    return round_trips_.on_message(source, reader.rest(),
                                   now_ - caught_up_at_.value_or(TimePoint{}));
  }
  rouse(channel);
  const auto found = awake_.find(channel);
  if (found == awake_.end()) return;
  if (channel != kJobChannel) last_news_ = now_;
  found->second->on_message(source, reader.rest());
}

void Coordinator::begin(const std::shared_ptr<Completion>& completion) {
  if (failure_ || completion->place != SIZE_MAX) return;
  try {
    unfinished_.push_back(completion);
    completion->place = unfinished_.size() - 1;
  } catch (const std::bad_alloc&) {
    fail(std::current_exception());
  }
}

void Coordinator::finish(Completion& completion, std::exception_ptr error) {
  ++completions_;
  callbacks_.splice(callbacks_.end(), completion.finish(std::move(error)));
  const std::size_t place = std::exchange(completion.place, SIZE_MAX);
  if (place == SIZE_MAX) return;
  std::swap(unfinished_[place], unfinished_.back());
  if (place + 1 < unfinished_.size()) unfinished_[place]->place = place;
  unfinished_.pop_back();
}

void Coordinator::run(TimePoint now, const std::function<void()>& action) {
  now_ = now;
  try {
    action();
  } catch (...) {
    fail(std::current_exception());
  }
}

bool Coordinator::step_services() {
  bool progressed = !to_self_.empty();
  for (std::size_t count = to_self_.size(); count > 0; --count) {
    deliver(rank(), to_self_.front());
    to_self_.pop_front();
  }
  const bool sweeps = now_ >= next_sweep_;
  if (sweeps) next_sweep_ = now_ + kSweepEvery;
  for (auto next = awake_.begin(); next != awake_.end();) {
    Service& service = *next->second;
    progressed |= service.step();
    if (service.finished()) {
      services_.erase(next->first);
      watchdog_.forget(next->first);
      next = awake_.erase(next);
      ++completions_;
      if (services_.empty()) heartbeat_.stop();
    } else {
      next = sweeps && service.is_at_rest() ? awake_.erase(next) : std::next(next);
    }
  }
  if (sweeps) warn_of_small_socket_buffers();
  return progressed;
}

// TCP has at most a buffer on its way in each round trip, and the kernel's overhead takes part of
// it.
void Coordinator::warn_of_small_socket_buffers() {
  const Pacer& pacer = window_.pacer();
  const auto limit = static_cast<double>(placement_.socket_buffer_bytes);
  // A ping that was lost and sent again makes the path seem longer for a while.
  const Duration delay = std::min(longest_delay(), placement_.latency);
  if (limit == 0 || pacer.is_growing() || delay < kLongDelay) return;
  const double round_trip = 2 * to_seconds(delay);
  if (pacer.link_rate() / (topology_.hosts() - 1) * round_trip < 0.6 * limit) return;
  placement_.socket_buffer_bytes = 0;
  log_(topology_.index_of(rank()) == 0 ? Severity::kWarning : Severity::kInfo,
       fmt::format("TCP's buffers of {:.1f} MiB hold this host to {:.0f} MB/s at a round trip of "
                   "{:.0f} ms. On every host, run: sysctl -w net.ipv4.tcp_wmem='4096 131072 {}' "
                   "net.ipv4.tcp_rmem='4096 131072 {}'",
                   limit / (1 << 20), pacer.link_rate() / 1e6, round_trip * 1e3,
                   static_cast<std::size_t>(16 * limit), static_cast<std::size_t>(16 * limit)));
}

bool Coordinator::step(TimePoint now, bool polls) {
  if (failure_) return false;
  // A faster rank may have sent its first ballot already, which would find no lane and be dropped.
  if (last_channel_ < kJobChannel) return false;
  now_ = now;
  try {
    const bool arrived = polls && transport_.poll(deliver_);
    if (polls && !arrived) caught_up_at_ = now;
    heartbeat_.step();
    round_trips_.step();
    const bool progressed = step_services();
    watchdog_.check(awake_);
    return arrived || progressed;
  } catch (...) {
    fail(std::current_exception());
    return true;
  }
}

PollHint Coordinator::poll_hint() const {
  PollHint poll_hint;
  if (failure_) return poll_hint;
  // A long message advances only while this rank polls.
  if (!transport_.flushed() || !to_self_.empty()) poll_hint.merge({PollHint::kWaiting});
  poll_hint.merge(round_trips_.poll_hint());
  for (const auto& [channel, service] : awake_) poll_hint.merge(service->poll_hint());
  return poll_hint;
}

void Coordinator::tell_services_of_join(bool joined) {
  if (failure_) return;
  for (const auto& [channel, service] : services_) service->on_join(joined);
}

void Coordinator::leave(Channel channel) {
  if (!failure_ && is_open(channel)) services_.at(channel)->leave();
}

void Coordinator::leave() {
  if (failure_) return;
  for (const auto& [channel, service] : services_) service->leave();
}

void Coordinator::fail(const std::exception_ptr& cause) {
  if (failure_) return;
  reserve_.reset();
  const std::exception_ptr error = failure_ = with_message(cause);
  ++completions_;
  log_(Severity::kError, message_of(error));
  // Callers may free their tensors as soon as their operations have ended.
  if (!gpu_.abort()) log_(Severity::kError, "the GPU may still be running gradwire's work");
  // The timeline comes last, so that it has the operations which the others end now.
  Service* const trace = timeline();
  for (const auto& [channel, service] : services_) {
    if (service.get() != trace) service->fail(error);
  }
  while (!unfinished_.empty()) finish(*unfinished_.back(), error);
  try {
    if (trace != nullptr) trace->fail(error);
    watchdog_.report_failure(error);
  } catch (const TransportError& unsent) {
    log_(Severity::kError, std::string("cannot tell the other ranks: ") + unsent.what());
  }
}

}  // namespace gradwire
