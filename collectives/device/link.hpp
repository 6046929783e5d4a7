// How one group's GPU tensors travel: by NCCL, or staged through the host. The members decide it
// together, on the first such slice.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "collectives/device/context.hpp"
#include "collectives/device/port.hpp"
#include "collectives/device/route.hpp"
#include "collectives/exchange.hpp"

namespace gradwire::gpu {

class Link {
 public:
  /// Hears the decision, and whether it is a fallback that nobody asked for.
  using Report = std::function<void(const std::string& status, bool is_fallback)>;

  Link(Port& port, Route wanted, Report report);

  /// Await it at the start of every slice. Slices come out of it in the order they went in.
  Task open(Exchange& exchange);
  [[nodiscard]] bool uses_nccl() const { return route_ == Route::kNccl; }
  /// The decision and its reason, for people.
  [[nodiscard]] const std::string& status() const { return status_; }

  /// Null only where slices are staged, on a rank that has never had a GPU tensor.
  [[nodiscard]] std::shared_ptr<Context> context() const { return port_.bound(); }

  // An NCCL slice takes its turn, issues calls, and ends its turn.
  Task take_turn(Exchange& exchange);
  /// Ends when the calls are on the wire's stream.
  Task issue(Exchange& exchange, std::vector<NcclCall> calls);
  void end_turn();

  /// If it uses NCCL. Only whoever has the sequencer's turn may issue calls.
  [[nodiscard]] NcclCommunicator& communicator() const { return *communicator_; }

  /// Throws NCCL's background error, if it has one.
  void check();
  /// No slice follows.
  void close();

 private:
  Task decide(Exchange& exchange);
  /// Leaves a communicator on every member, or the same `obstacle` on every member.
  Task start_nccl(Exchange& exchange, NcclId id, std::string& obstacle);

  Port& port_;
  Route wanted_;
  Report report_;
  /// kAuto until it is decided.
  Route route_ = Route::kAuto;
  bool deciding_ = false;
  std::string status_ = "not chosen until the first GPU tensor";
  std::shared_ptr<Context> context_;
  std::unique_ptr<NcclCommunicator> communicator_;
  Sequencer::Ticket turn_{};
};

}  // namespace gradwire::gpu
