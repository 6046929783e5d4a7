// Signs of life, which do not depend on the training loop. The ranks form a ring, in which each
// sends a beat to the next and listens for the one before.
#pragma once

#include <cstdint>
#include <optional>

#include "collectives/transport/transport.hpp"
#include "runtime/service.hpp"

namespace gradwire {

class Heartbeat {
 public:
  static constexpr Channel kChannel = UINT64_MAX - 1;

  /// With a `timeout` of zero it does nothing.
  Heartbeat(ServiceHost& host, const Transport& transport, Duration timeout);

  /// Throws TimeoutError once the rank before has been silent for the timeout.
  void step();
  void on_message(ConstBytes body);
  /// This rank has finished, and its silence is no fault.
  void stop();

 private:
  void beat(bool is_last);

  ServiceHost& host_;
  const Transport& transport_;
  Duration timeout_;
  int ranks_;
  bool beats_;
  bool listens_;
  std::optional<TimePoint> last_step_;
  TimePoint next_beat_{};
  std::uint64_t messages_heard_ = 0;
  Duration silence_{};
};

}  // namespace gradwire
