// One rank's residuals in one group, by name. Those under the prefix of a set are tentative, and
// change with that set's commits. The others change as they are encoded.
#pragma once

#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "gradwire/compression.hpp"
#include "runtime/operation.hpp"
#include "runtime/residuals/residual.hpp"

namespace gradwire {

class ResidualTable {
 public:
  using Names = std::optional<std::vector<std::string>>;
  /// See Residual::Values for who may read these.
  using Arrays = std::map<std::string, TensorView>;

  explicit ResidualTable(const gpu::Port& port) : port_(port) {}

  /// Gives a submitted operation its residual, if its codec keeps one. Returns why it is refused.
  std::exception_ptr begin_use(Operation& operation);
  /// Call it no later than the operation's name becomes free. A second call does nothing.
  void end_use(Operation& operation, bool failed);

  /// The committed residuals, but for those of closed sets.
  [[nodiscard]] Arrays committed(const Names& names) const;
  void replace(const std::string& name, Residual::Values values);
  /// Frees them all, once the group has been removed.
  void clear() { residuals_.clear(); }

  // A set is known by its prefix, and the names below are without it.

  /// Returns the prefix: `kind`, the number of earlier sets of that kind, and a slash.
  std::string open(const std::string& kind);
  void commit(const std::string& prefix, float weight);
  void drop(const std::string& prefix, const Names& names);
  void release(const std::string& prefix, const std::vector<std::string>& names);
  /// Replaces all of the set's residuals. `others`, if known, is the sum of the other ranks'.
  void load(const std::string& prefix, const Arrays& own,
            std::shared_ptr<const CompressionState> others);
  /// What load was told of the others, until the next commit or join.
  [[nodiscard]] std::shared_ptr<const CompressionState> others(const std::string& prefix) const;
  /// This rank will commit no more. Its residuals stay for the other ranks, until `erase`.
  void close(const std::string& prefix) { sets_[prefix].closed = true; }
  void erase(const std::string& prefix);
  /// Every rank has joined.
  void count_join();

  [[nodiscard]] Moment now(const std::string& prefix) const;
  /// Whether this rank has made the commit of `moment`, or has closed the set.
  [[nodiscard]] bool has_reached(const std::string& prefix, Moment moment) const;
  /// Whether a residual of that moment still waits for its operation.
  [[nodiscard]] bool lags_behind(const std::string& prefix, Moment moment) const;
  /// The set's residuals at `moment`, unless one of them is gone.
  [[nodiscard]] std::optional<Arrays> at(const std::string& prefix, Moment moment) const;
  /// One of them, or null if it is gone.
  [[nodiscard]] const Residual::Values* at(const std::string& prefix, const std::string& name,
                                           Moment moment) const;

 private:
  struct Set {
    Moment now;
    bool closed = false;
    std::shared_ptr<const CompressionState> others{};
  };
  using ByName = std::map<std::string, std::shared_ptr<Residual>>;

  [[nodiscard]] std::ranges::subrange<ByName::const_iterator> under(std::string prefix) const;
  Residual& find_or_make(const std::string& name);
  std::exception_ptr admit_new_name(const std::string& name, std::size_t elements);
  std::exception_ptr admit_size(const std::string& name, std::size_t elements);
  void forget_new_name(const std::string& name);

  const gpu::Port& port_;
  ByName residuals_;
  std::map<std::string, Set, std::less<>> sets_;
  std::map<std::string, std::uint64_t> sets_opened_;
  std::uint64_t joins_ = 0;

  /// The names outside any set that have been used only once, with their sizes in elements.
  std::unordered_map<std::string, std::size_t> new_names_;
  std::unordered_map<std::size_t, std::size_t> new_names_by_size_;
  std::size_t new_names_bytes_ = 0;
  /// How many times in a row a name has come back with another size.
  std::unordered_map<std::string, int> resizes_;
};

}  // namespace gradwire
