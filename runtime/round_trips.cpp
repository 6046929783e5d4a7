#include "runtime/round_trips.hpp"

#include <algorithm>

namespace gradwire {
namespace {

using namespace std::chrono_literals;

constexpr int kMostPaths = 16;
constexpr Duration kShortestPause = 1s;
constexpr Duration kLongestDoubt = 10s;
/// The window holds this much anyway, and a peer's own queue may add it to an echo.
constexpr Duration kTolerance = 3ms;

}  // namespace

RoundTrips::RoundTrips(ServiceHost& host, const Topology& topology, Duration first_delay)
    : host_(host), topology_(topology) {
  const int others = topology.hosts() - 1;
  const int measured = std::min(others, kMostPaths);
  for (int path = 0; path < measured; ++path) {
    paths_[(topology.host() + 1 + path * others / measured) % topology.hosts()].delay = first_delay;
    longest_ = first_delay;
  }
}

Duration RoundTrips::delay_to(int rank) const {
  if (topology_.is_neighbour(rank)) return {};
  const auto path = paths_.find(topology_.host_of(rank));
  return path == paths_.end() ? longest_ : path->second.delay;
}

void RoundTrips::step() {
  if (paths_.empty()) return;
  Window& window = host_.window();
  const double rate = window.pacer().link_rate();
  highest_rate_ = std::max(highest_rate_, rate);
  const TimePoint now = host_.now();
  if (number_ == 0) {
    sure_at_ = now;
    return start(/*closes_window=*/false);
  }
  if (now - began_ < kShortestPause + 20 * longest_) return;
  if (paths_left_ > 0) return end();  // a rank that does not answer is the watchdog's business
  if (window.idle()) {
    if (window.begun() != transfers_before_) start(/*closes_window=*/false);
  } else if (rate < 0.75 * highest_rate_ || now - sure_at_ > kLongestDoubt + 400 * longest_) {
    start(/*closes_window=*/true);
  }
}

// A closed window opens only when the echoes have been read.
PollHint RoundTrips::poll_hint() const {
  return has_closed_window_ ? PollHint{PollHint::kWaiting} : PollHint{};
}

void RoundTrips::start(bool closes_window) {
  ++number_;
  began_ = host_.now();
  paths_left_ = static_cast<int>(paths_.size());
  is_in_doubt_ = false;
  transfers_before_ = host_.window().begun();
  host_.window().set_closed(has_closed_window_ = closes_window);
  for (auto& [host, path] : paths_) {
    path.pings_left = 2;
    ping(host, path);
  }
}

void RoundTrips::ping(int host, Path& path) {
  path.pinged_at = host_.now();
  WireWriter message = ServiceHost::message(kChannel);
  message.number(number_);
  host_.post(topology_.proxy(host, topology_.rank()), std::move(message));
}

// An echo is its ping, and how long that may have lain unread.
void RoundTrips::on_message(int source, ConstBytes body, Duration unattended) {
  WireReader reader(body);
  const std::uint64_t number = reader.number();
  if (reader.rest().empty()) {
    WireWriter echo = ServiceHost::message(kChannel);
    echo.number(number);
    echo.number(static_cast<std::uint64_t>(unattended.count()));
    return host_.post(source, std::move(echo));
  }
  const Duration there(static_cast<Duration::rep>(reader.number(INT64_MAX / 2)));
  reader.finish();
  const auto path = paths_.find(topology_.host_of(source));
  if (number != number_ || paths_left_ == 0 || path == paths_.end()) return;
  if (path->second.pings_left > 0) on_echo(path->first, path->second, there + unattended);
}

void RoundTrips::on_echo(int host, Path& path, Duration unattended) {
  const Duration at_most = (host_.now() - path.pinged_at) / 2;
  const Duration at_least = at_most - unattended / 2;
  path.delay = std::min(path.delay, at_most);
  if (--path.pings_left > 0) return ping(host, path);
  const bool is_longer = at_least > path.delay + kTolerance;
  is_in_doubt_ |= is_longer;
  if (is_longer && has_closed_window_) {
    path.delay = at_least;
    host_.window().pacer().start_over();
  }
  if (--paths_left_ == 0) end();
}

void RoundTrips::end() {
  if (has_closed_window_ || (paths_left_ == 0 && !is_in_doubt_)) {
    sure_at_ = host_.now();
    highest_rate_ = 0;
  }
  paths_left_ = 0;
  host_.window().set_closed(has_closed_window_ = false);
  longest_ = {};
  for (const auto& [host, path] : paths_) longest_ = std::max(longest_, path.delay);
  ++version_;
}

}  // namespace gradwire
