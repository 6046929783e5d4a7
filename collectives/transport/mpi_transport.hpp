// The Transport over MPI's non-blocking point-to-point calls.
#pragma once

#include <mpi.h>

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "collectives/shm/doorbell.hpp"
#include "collectives/transport/communicator.hpp"
#include "collectives/transport/transport.hpp"

namespace gradwire {

class MpiTransport final : public Transport {
 public:
  /// `doorbells` has an entry for each rank, null for those on other hosts.
  MpiTransport(std::unique_ptr<Communicator> communicator, std::vector<Doorbell*> doorbells);

  /// Collective, once no rank will send again: drains the messages that are still on their way, so
  /// that none reaches a later runtime. Destroy the transport only after this has returned.
  void close();

  [[nodiscard]] int rank() const override { return communicator_->rank(); }
  [[nodiscard]] int max_tag() const override { return mail_tag_ - 1; }
  void send(int peer, int tag, ConstBytes bytes, Pending& pending) override;
  void receive(int peer, int tag, Bytes room, std::size_t& received_bytes,
               Pending& pending) override;
  void post(int peer, std::vector<std::byte> message) override;
  void allreduce(Bytes values, DType dtype, ReduceOp op, Pending& pending) override;
  bool poll(const Deliver& deliver) override;
  [[nodiscard]] std::uint64_t messages_from(int peer) const override {
    return messages_from_[static_cast<std::size_t>(peer)];
  }
  [[nodiscard]] bool flushed() const override { return outgoing_mail_.transfers == 0; }
  void wake(int peer) override;

 private:
  struct Transfer {
    Pending* pending = nullptr;
    std::size_t* received_bytes = nullptr;
    std::shared_ptr<std::vector<std::byte>> message{};
  };

  MPI_Request* track(Transfer transfer);
  void forget_last_if_sent();
  void listen();
  void open_mail(const MPI_Status& status, const Deliver& deliver);

  std::unique_ptr<Communicator> communicator_;
  std::vector<Doorbell*> doorbells_;
  int mail_tag_ = 0;

  // Parallel arrays, because MPI_Testsome wants the requests side by side. The first is the
  // standing receive for posted messages.
  std::vector<MPI_Request> requests_;
  std::vector<Transfer> transfers_;
  std::vector<int> finished_;
  std::vector<MPI_Status> statuses_;

  Memory mailbox_;
  std::unordered_map<int, std::vector<std::byte>> partial_mail_;
  Pending outgoing_mail_;
  std::vector<std::uint64_t> messages_posted_;
  std::vector<std::uint64_t> messages_from_;
  std::uint64_t messages_received_ = 0;
};

}  // namespace gradwire
