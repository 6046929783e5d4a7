// The operations of a set of ranks. A Runtime is the group of all of them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/compression.hpp"
#include "gradwire/handle.hpp"
#include "gradwire/tensor.hpp"

namespace gradwire {

class Lane;
struct Message;
struct Operation;

struct OpOptions {
  /// Ranks match operations by name, in any order. Those with no name match by call order.
  std::string name{};
  /// Higher goes first. Where the ranks differ, the highest wins.
  int priority = 0;
  /// Receives the result; the input itself for an operation in place. Allocated if unset.
  std::optional<TensorView> out{};
};

/// The result is postscale * op(prescale * input). The first three fields are as in OpOptions.
struct ReduceOptions {
  std::string name{};
  int priority = 0;
  std::optional<TensorView> out{};
  ReduceOp op = ReduceOp::kSum;
  /// For floating-point tensors only. A codec sees values after the prescale.
  double prescale = 1;
  double postscale = 1;
  /// For allreduce only.
  Compression compression{};
  /// For a named allreduce of floating-point values: lets squared_norm list it.
  bool in_norm = false;
};

struct SendOptions {
  /// From 0 up. The n-th send of a tag to a rank meets its n-th recv of that tag from this one.
  int tag = 0;
  /// In one order with the collectives and the stores.
  int priority = 0;
};

/// Any thread may call any method. Leave a tensor alone until its operation has ended.
class Group {
 public:
  /// This process's position in ranks(), or -1 if it is not a member. Roots and splits count
  /// positions too.
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// The members' ranks in the whole job, ascending.
  [[nodiscard]] const std::vector<int>& ranks() const;

  Handle allreduce_async(TensorView input, ReduceOptions options = {});
  TensorView allreduce(TensorView input, ReduceOptions options = {});

  Handle broadcast_async(TensorView input, int root, OpOptions options = {});
  TensorView broadcast(TensorView input, int root, OpOptions options = {});

  /// Concatenates along the first dimension, which may differ by rank. A scalar is one row.
  Handle allgather_async(TensorView input, OpOptions options = {});
  TensorView allgather(TensorView input, OpOptions options = {});

  /// Reduces, and leaves each rank its share of the rows. Lower ranks take the odd ones.
  Handle reduce_scatter_async(TensorView input, ReduceOptions options = {});
  TensorView reduce_scatter(TensorView input, ReduceOptions options = {});

  /// Sends the next splits[r] rows to each rank r; with no splits, equal shares.
  Handle alltoall_async(TensorView input, std::vector<std::int64_t> splits = {},
                        OpOptions options = {});
  TensorView alltoall(TensorView input, std::vector<std::int64_t> splits = {},
                      OpOptions options = {});

  /// The sum of the squares of the results of the latest in_norm allreduces that were submitted
  /// under `members`, as a float64 scalar with the same bits on every rank. They need not have
  /// ended: where they cross hosts uncompressed, this ends before their results have come back.
  /// `out` may be on a GPU. It takes the priority of its most urgent member.
  Handle squared_norm_async(std::vector<std::string> members, std::string name = {},
                            std::optional<TensorView> out = {});
  double squared_norm(std::vector<std::string> members, std::string name = {});

  /// Adds `tensor` into `sketch`, kSketchSize float32 values that began as zeros, on this rank
  /// alone. Sketches add up as their tensors do, and their norm is within a few percent of those
  /// tensors' together. Give each tensor its own `seed`, alike on the ranks. On a GPU it is only
  /// queued, on the sketch's stream.
  void add_to_sketch(const TensorView& sketch, const TensorView& tensor, std::uint64_t seed) const;

  /// To the rank at position `to`, and no other takes part. It ends once that rank has called recv,
  /// with as many elements of the same type, and the values have left the tensor.
  Handle send_async(TensorView input, int to, SendOptions options = {});
  void send(TensorView input, int to, SendOptions options = {});
  /// From the rank at position `from`, or from any. The blocking form returns the sender's
  /// position.
  Handle recv_async(TensorView out, std::optional<int> from, int tag = 0);
  int recv(TensorView out, std::optional<int> from, int tag = 0);

  /// How long this rank lets the group's operations wait, in place of the job's timeout; 0 for
  /// ever. As with that, running out of it ends the job.
  void set_timeout(double seconds);

  Handle barrier_async();
  void barrier();

  /// Declares this rank out of data, and blocks until every rank has. Meanwhile it adds nothing to
  /// the others' operations; an average still divides by size(). Returns the last rank to join.
  int join();

  /// Copies of this rank's residuals: all, or those of `names` that exist. This and the calls
  /// below throw StateError if an operation on one of the residuals is pending.
  [[nodiscard]] CompressionState compression_state(
      const std::optional<std::vector<std::string>>& names = std::nullopt) const;
  /// Replaces the residuals that `state` names, and keeps the others.
  void load_compression_state(CompressionState state);
  /// Frees all residuals, or those of `names`.
  void release_compression_state(
      const std::optional<std::vector<std::string>>& names = std::nullopt);
  /// Collective. Returns every rank's compression_state(names): on every rank, or on `root` alone.
  std::vector<CompressionState> gather_compression_state(
      const std::optional<std::vector<std::string>>& names = std::nullopt,
      std::optional<int> root = std::nullopt);
  /// Loads what gather_compression_state returned. On as many ranks each takes its own; on another
  /// number they are summed and split evenly.
  void load_gathered_compression_state(const std::vector<CompressionState>& states);

 private:
  friend class Runtime;
  friend struct GroupAccess;

  Group(std::shared_ptr<Driver> driver, std::vector<int> ranks);
  [[nodiscard]] Lane& lane() const;
  Handle submit(std::shared_ptr<Operation> operation, bool will_wait);
  Handle submit(std::shared_ptr<Message> message);

  std::shared_ptr<Driver> driver_;
  std::vector<int> ranks_;
  int rank_ = -1;
  std::uint64_t channel_ = 0;
  /// Null if this rank is not a member. Declared after the driver, which it must not outlive.
  std::shared_ptr<Lane> lane_;
};

}  // namespace gradwire
