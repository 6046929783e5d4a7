// The reducer of slices that travel as they are, straight from and into the caller's tensors where
// allowed.
#pragma once

#include <vector>

#include "collectives/algorithms/reducer.hpp"
#include "collectives/algorithms/reduction.hpp"
#include "collectives/exchange.hpp"

namespace gradwire {

class DenseReducer final : public Reducer {
 public:
  /// With `skip_empty`, parts of no elements do not travel.
  DenseReducer(Exchange& exchange, const Reduction& reduction, std::vector<DenseRun> parts,
               bool skip_empty);

  [[nodiscard]] bool is_active(int part) const override;
  Bytes room_for(int part, Level level) override;
  ConstBytes contribute(int part) override;
  ConstBytes merge(int part, Blocks ranks) override;
  void finish(int part, Blocks blocks) override;
  ConstBytes conclude(int part, Blocks blocks) override;
  void accept(int part, ConstBytes concluded) override;

 private:
  [[nodiscard]] const DenseRun& run(int part) const {
    return parts_[static_cast<std::size_t>(part)];
  }
  [[nodiscard]] std::size_t bytes_of(int part, Level level) const;
  void apply(const ReduceStep& step, int part, Blocks blocks, std::byte* output);

  Exchange& exchange_;
  Reduction reduction_;
  std::vector<DenseRun> parts_;
  bool skip_empty_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace gradwire
