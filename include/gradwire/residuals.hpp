// The residuals of one optimizer: they change only with the steps that are taken, and any one rank
// can save them for all.
#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/compression.hpp"
#include "gradwire/group.hpp"

namespace gradwire {

/// A checkpoint of a ResidualSet, as one rank of `size` made it.
struct SavedResiduals {
  int rank = 0;
  int size = 1;
  CompressionState own{};
  /// The sum of the other ranks'. Unset in a checkpoint that is not whole.
  std::optional<CompressionState> others{};
};

/// An allreduce whose name starts with prefix() leaves a tentative residual, which takes effect at
/// the next commit. A second one under that name goes on from the first one's. Names in the calls
/// below are without the prefix. Any thread may call any method.
class ResidualSet {
 public:
  using Names = std::optional<std::vector<std::string>>;

  /// `kind` is a word, such as "optimizer". The members of `group` must make their sets of one kind
  /// in the same order, but do not wait for each other.
  ResidualSet(const Group& group, const std::string& kind);
  ~ResidualSet();
  ResidualSet(const ResidualSet&) = delete;
  ResidualSet& operator=(const ResidualSet&) = delete;

  /// Such as "optimizer0/".
  [[nodiscard]] const std::string& prefix() const { return prefix_; }

  // These four act on what was submitted before them, and do not wait for it.

  /// The step is taken. Every rank that has not joined commits once in each such step. If the step
  /// multiplies the results by `weight`, as clipping does, so is what the codecs held back of them.
  void commit(double weight = 1);
  /// Forgets the tentative residuals: all, or those of `names`.
  void drop(Names names = std::nullopt);
  /// The residuals start again from zero: all, or those of `names`.
  void release(Names names = std::nullopt);
  /// The memory is freed once every rank has closed the set, or destroyed it.
  void close();

  /// Not collective. The residuals as of this rank's last commit. If `whole`, the other ranks'
  /// coordinators add theirs up, once they have made that commit, joined or shut down.
  [[nodiscard]] SavedResiduals save(bool whole = true) const;
  /// Not collective. The rank that saved takes its own residuals, and the others share the rest
  /// evenly. On another number of ranks they all share the sum.
  void load(const SavedResiduals& saved);

  /// As Group::gather_compression_state and load_gathered_compression_state.
  std::vector<CompressionState> gather(std::optional<int> root = std::nullopt);
  void load_gathered(const std::vector<CompressionState>& states);

 private:
  void require_open() const;
  void install(CompressionState own, std::optional<CompressionState> others);

  Group group_;
  std::string prefix_;
  std::atomic<bool> closed_ = false;
};

}  // namespace gradwire
