#include "runtime/watchdog.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace gradwire {
namespace {

using namespace std::chrono_literals;

// A check looks at every pending operation, so it is rare until a report is near.
constexpr Duration kShortestPause = 50ms;
constexpr Duration kLongestPause = 2s;
constexpr Duration kLongestRollCall = 2s;

}  // namespace

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    return known.what();
  } catch (...) {
    return "an unknown exception";
  }
}

Watchdog::Watchdog(ServiceHost& host, const Settings& settings, Log log)
    : host_(host),
      warning_(settings.stall_warning),
      timeout_(settings.timeout),
      log_(std::move(log)) {}

void Watchdog::check(const Services& services) {
  const TimePoint now = host_.now();
  if (now < next_check_) return;

  const TimePoint never = TimePoint::max();
  TimePoint since = never;
  TimePoint fail_at = never;
  Duration timeout = timeout_;
  bool is_own_timeout = false;
  for (const auto& [channel, service] : services) {
    const std::optional<TimePoint> waiting = service->waiting_since();
    if (!waiting) continue;
    since = std::min(since, *waiting);
    const auto own = timeouts_.find(channel);
    const Duration limit = own == timeouts_.end() ? timeout_ : own->second;
    if (limit == 0s || *waiting + limit >= fail_at) continue;
    fail_at = *waiting + limit;
    timeout = limit;
    is_own_timeout = own != timeouts_.end();
  }
  const TimePoint warn_at =
      since != never && warning_ > 0s ? std::max(since, last_warning_) + warning_ : never;
  const TimePoint due = std::min(warn_at, fail_at);
  const Duration roll_call = std::min(kLongestRollCall, (due == fail_at ? timeout : warning_) / 2);

  Duration pause = std::min(kLongestPause, due - roll_call - now);
  const auto stay_within = [&](Duration limit) {
    if (limit > 0s) pause = std::min(pause, limit / 4);
  };
  stay_within(warning_);
  stay_within(timeout_);
  for (const auto& [channel, limit] : timeouts_) stay_within(limit);
  next_check_ = now + std::max(pause, kShortestPause);

  if (now < due - roll_call) return roll_called_at_.reset();
  if (!roll_called_at_) {
    roll_called_at_ = now;
    present_ = RankSet::only(host_.rank());
    post_to_others(Kind::kRollCall);
    for (const auto& [channel, service] : services) service->investigate();
  }
  // The second test matters when this process was itself suspended, and wakes up past the deadline.
  if (now < due || now < *roll_called_at_ + roll_call / 2) return;

  if (now >= fail_at) {
    throw TimeoutError(fmt::format(
        "timed out after {:g} s ({}): {}", to_seconds(timeout),
        is_own_timeout ? "the group's timeout" : "GRADWIRE_TIMEOUT_SECONDS", describe(services)));
  }
  log_(Severity::kWarning,
       fmt::format("stalled for {:.1f} s: {}", to_seconds(now - since), describe(services)));
  last_warning_ = now;
  roll_called_at_.reset();
}

std::string Watchdog::describe(const Services& services) const {
  std::string text;
  const RankSet silent = RankSet::all(host_.shape().ranks) - present_;
  if (!silent.empty()) {
    text = fmt::format("no answer from {} (stopped, or cut off)", to_string(silent));
  }
  for (const auto& [channel, service] : services) {
    if (service->waiting_since()) text += (text.empty() ? "" : "; ") + service->describe_wait();
  }
  return text;
}

void Watchdog::post(int peer, Kind kind, std::string_view text) {
  WireWriter message = ServiceHost::message(kChannel);
  message.choice(kind);
  message.text(text);
  host_.post(peer, std::move(message));
}

void Watchdog::post_to_others(Kind kind, std::string_view text) {
  for (int peer = 0; peer < host_.shape().ranks; ++peer) {
    if (peer != host_.rank()) post(peer, kind, text);
  }
}

void Watchdog::on_message(int source, ConstBytes body) {
  WireReader reader(body);
  const Kind kind = reader.choice(Kind::kFailed);
  const std::string_view text = reader.text();
  reader.finish();
  if (kind == Kind::kRollCall) return post(source, Kind::kPresent);
  if (kind == Kind::kPresent) return present_.insert(source);
  told_of_failure_ = true;
  if (kind == Kind::kTimedOut) throw TimeoutError(fmt::format("rank {} {}", source, text));
  throw PeerError(fmt::format("rank {} failed: {}", source, text));
}

void Watchdog::report_failure(const std::exception_ptr& error) {
  if (told_of_failure_) return;
  try {
    std::rethrow_exception(error);
  } catch (const TimeoutError& timeout) {
    post_to_others(Kind::kTimedOut, timeout.what());
  } catch (...) {
    post_to_others(Kind::kFailed, message_of(error));
  }
}

}  // namespace gradwire
