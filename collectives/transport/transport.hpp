// The narrow point-to-point interface that everything else is built on. Production runs it over
// MPI; tests run hundreds of ranks over one that lives in memory. One thread at a time may use it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/memory.hpp"
#include "gradwire/dtype.hpp"

namespace gradwire {

/// Counts the unfinished transfers of whoever started them.
struct Pending {
  int transfers = 0;
};

/// No method blocks. A failure throws TransportError, after which transfers that were under way
/// may go on touching their buffers.
class Transport {
 public:
  using Deliver = std::function<void(int source, ConstBytes message)>;

  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  /// Tags run from 0 to this.
  [[nodiscard]] virtual int max_tag() const = 0;

  /// Sends and receives with the same peer and tag pair up in the order started. Buffers, `pending`
  /// and `received_bytes` must last until the transfer ends. A message may be shorter than `room`.
  virtual void send(int peer, int tag, ConstBytes bytes, Pending& pending) = 0;
  virtual void receive(int peer, int tag, Bytes room, std::size_t& received_bytes,
                       Pending& pending) = 0;

  /// Sends a message that the peer does not expect. They arrive in order, through poll.
  virtual void post(int peer, std::vector<std::byte> message) = 0;

  /// The library's own allreduce over all ranks, in place, on any type but the halves. Every rank
  /// must start these in the same order.
  virtual void allreduce(Bytes values, DType dtype, ReduceOp op, Pending& pending) = 0;

  /// Advances transfers and delivers posted messages. Returns whether anything ended or arrived.
  virtual bool poll(const Deliver& deliver) = 0;

  /// Grows whenever anything arrives from the peer, if only part of a posted message.
  [[nodiscard]] virtual std::uint64_t messages_from(int peer) const = 0;

  /// Whether every posted message has left this rank.
  [[nodiscard]] virtual bool flushed() const = 0;

  /// Wakes a rank of this host, if it is napping, to look at shared memory.
  virtual void wake(int peer) = 0;
};

}  // namespace gradwire
