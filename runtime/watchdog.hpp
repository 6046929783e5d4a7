// Turns a long wait into a warning, and then into an error, that names what is missing.
//
// A rank that is stuck sees only its neighbour in the pattern, not the rank at fault. So shortly
// before a report the watchdog calls the roll, and the report names those who do not answer.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "runtime/log.hpp"
#include "runtime/service.hpp"
#include "runtime/settings.hpp"

namespace gradwire {

using Services = std::map<Channel, std::shared_ptr<Service>>;

class Watchdog {
 public:
  static constexpr Channel kChannel = 0;

  Watchdog(ServiceHost& host, const Settings& settings, Log log);

  void set_timeout(Channel channel, Duration timeout) {
    timeouts_[channel] = timeout;
    next_check_ = {};
  }
  void forget(Channel channel) { timeouts_.erase(channel); }

  /// Throws TimeoutError when a wait has outlasted the timeout.
  void check(const Services& services);

  /// Throws the error of a rank that reports a failure.
  void on_message(int source, ConstBytes body);

  /// Tells every other rank that the job has failed, unless `error` came from one of them.
  void report_failure(const std::exception_ptr& error);

 private:
  enum class Kind : std::uint8_t { kRollCall, kPresent, kTimedOut, kFailed };

  void post(int peer, Kind kind, std::string_view text = {});
  void post_to_others(Kind kind, std::string_view text = {});
  [[nodiscard]] std::string describe(const Services& services) const;

  ServiceHost& host_;
  Duration warning_;
  Duration timeout_;
  /// Of the channels that have their own.
  std::map<Channel, Duration> timeouts_;
  Log log_;

  TimePoint next_check_{};
  TimePoint last_warning_{};
  std::optional<TimePoint> roll_called_at_;
  RankSet present_;
  bool told_of_failure_ = false;
};

/// The message of any exception.
std::string message_of(const std::exception_ptr& error);

}  // namespace gradwire
