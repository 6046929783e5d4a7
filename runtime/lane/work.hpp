// An operation that the ranks have agreed on, as this rank carries it out: its job for the
// scheduler, its buffers, and the task for each of its slices.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "collectives/algorithms/movement.hpp"
#include "compression/codec.hpp"
#include "runtime/negotiation/negotiator.hpp"
#include "scheduler/slice_queue.hpp"

namespace gradwire {

class Work;

struct WorkPiece {
  Work* work;
  std::size_t offset;
  std::size_t units;
};

/// The same on every rank of a group.
struct WorkRules {
  /// What the shared window can hold of one slice.
  std::size_t max_dense_slice_bytes = SIZE_MAX;
  bool allreduce_by_library = false;
};

class Work {
 public:
  /// `residuals` and `rules` outlive the work.
  Work(Agreement agreement, int rank, int size, CompressionState& residuals,
       const WorkRules& rules);

  /// The same on every rank.
  [[nodiscard]] Job job(JobId id) const;

  /// The task that carries one slice. Its pieces are of works that may be fused.
  static Task task(Exchange& exchange, std::span<const WorkPiece> pieces, std::size_t slice_bytes);

  /// Counts a piece as done, and returns whether it was the last.
  bool complete(std::size_t units) { return (units_done_ += units) == units_; }
  /// Fills in the operation's result, and returns its error if it has one.
  std::exception_ptr deliver();

  /// Null on a rank that has joined.
  [[nodiscard]] const std::shared_ptr<Operation>& operation() const { return agreement_.operation; }

 private:
  /// Each rank's share of a tensor, in elements.
  struct Shares {
    std::vector<std::size_t> starts{0};
    void add(std::size_t count) { starts.push_back(starts.back() + count); }
    [[nodiscard]] std::size_t count(std::size_t rank) const {
      return starts[rank + 1] - starts[rank];
    }
  };

  Shape lay_out_shares();
  void choose_output(Shape shape);
  [[nodiscard]] Reduction reduction() const;
  [[nodiscard]] Region region(const TensorView& tensor, std::size_t offset,
                              std::size_t count) const;
  [[nodiscard]] std::vector<Region> regions(const TensorView& tensor, const Shares& shares,
                                            const WorkPiece& piece) const;
  Encoder* encoder();

  static Task allreduce_task(Exchange& exchange, std::span<const WorkPiece> pieces);
  static Task coded_task(Exchange& exchange, std::span<const WorkPiece> pieces, std::size_t bytes);
  static Task broadcast_task(Exchange& exchange, std::span<const WorkPiece> pieces);
  [[nodiscard]] Task reduce_scatter_task(Exchange& exchange, const WorkPiece& piece) const;

  Agreement agreement_;
  const Descriptor& descriptor_;
  std::size_t rank_;
  std::size_t size_;
  CompressionState& residuals_;
  const WorkRules& rules_;

  /// Elements; for collectives with shares, those of the largest share.
  std::size_t units_ = 0;
  std::size_t units_done_ = 0;
  /// Contiguous. Both have no data on a rank that has joined.
  TensorView input_;
  TensorView output_;
  std::unique_ptr<Shares> input_shares_;
  std::unique_ptr<Shares> output_shares_;
  std::unique_ptr<Codec> codec_;
  std::unique_ptr<Encoder> encoder_;
  std::exception_ptr error_;
};

}  // namespace gradwire
