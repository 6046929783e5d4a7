#include "runtime/coordinator.hpp"

#include <algorithm>
#include <utility>

#include "collectives/device/link.hpp"
#include "runtime/lane/lane.hpp"
#include "runtime/timeline/timeline.hpp"

namespace gradwire {

Coordinator::Coordinator(Transport& transport, Placement placement, Settings settings, Log log)
    : transport_(transport),
      placement_(std::move(placement)),
      topology_(placement_.host_ids, transport.rank()),
      settings_(std::move(settings)),
      log_(std::move(log)),
      gpu_(settings_.timeout),
      watchdog_(*this, settings_, log_),
      deliver_([this](int source, ConstBytes message) { deliver(source, message); }) {
  stats_.times_last.resize(placement_.host_ids.size());
}

JobShape Coordinator::shape() const {
  return {topology_.size(), topology_.hosts(), static_cast<int>(topology_.neighbours().size()),
          placement_.latency};
}

void Coordinator::open(Channel channel, std::shared_ptr<Service> service) {
  if (failure_) service->fail(failure_);
  services_.emplace(channel, std::move(service));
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
  auto lane = std::make_shared<Lane>(
      *this, channel, std::move(link),
      std::make_unique<Fabric>(transport_, std::move(ranks), placement, tag_block * kTagsPerGroup));
  // The library reduces over the whole communicator only.
  lane->rules().allreduce_by_library = settings_.allreduce_by_library && channel == kJobChannel;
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
  const auto found = services_.find(channel);
  if (found == services_.end()) return;
  if (channel != kJobChannel) last_news_ = now_;
  found->second->on_message(source, reader.rest());
}

void Coordinator::finish(Completion& completion, std::exception_ptr error) {
  ++completions_;
  for (Completion::Callback& callback : completion.finish(error)) {
    callbacks_.emplace_back([callback = std::move(callback), error] { callback(error); });
  }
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
  for (auto next = services_.begin(); next != services_.end();) {
    progressed |= next->second->step();
    if (next->second->finished()) {
      next = services_.erase(next);
      ++completions_;
    } else {
      ++next;
    }
  }
  return progressed;
}

bool Coordinator::step(TimePoint now) {
  if (failure_) return false;
  // A faster rank may have sent its first ballot already, which would find no lane and be dropped.
  if (last_channel_ < kJobChannel) return false;
  now_ = now;
  try {
    const bool arrived = transport_.poll(deliver_);
    const bool progressed = step_services();
    watchdog_.check(services_);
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
  for (const auto& [channel, service] : services_) poll_hint.merge(service->poll_hint());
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

void Coordinator::fail(const std::exception_ptr& error) {
  if (failure_) return;
  failure_ = error;
  ++completions_;
  log_(Severity::kError, message_of(error));
  // Callers may free their tensors as soon as their operations have ended.
  if (!gpu_.abort()) log_(Severity::kError, "the GPU may still be running gradwire's work");
  // The timeline comes last, so that it has the operations which the others end now.
  Service* const trace = timeline();
  for (const auto& [channel, service] : services_) {
    if (service.get() != trace) service->fail(error);
  }
  try {
    if (trace != nullptr) trace->fail(error);
    watchdog_.report_failure(error);
  } catch (const TransportError& unsent) {
    log_(Severity::kError, std::string("cannot tell the other ranks: ") + unsent.what());
  }
}

}  // namespace gradwire
