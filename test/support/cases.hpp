// Seeded random collectives, with what a plain reference says each rank must get, bit for bit.
// Simulated ranks and real ones run the same cases.
#pragma once

#include <map>
#include <random>
#include <string>
#include <vector>

#include "gradwire/group.hpp"
#include "runtime/negotiation/descriptor.hpp"

namespace gradwire::test {

/// One rank's part in a case.
struct Call {
  TensorView input;
  ReduceOptions options;
  std::vector<std::int64_t> splits{};
  TensorView expected{};

  [[nodiscard]] OpOptions plain_options() const {
    return {options.name, options.priority, options.out};
  }
};

struct Case {
  OpKind kind = OpKind::kAllreduce;
  int root = 0;
  std::vector<Call> calls{};
  std::string description{};
  /// Holds the memory of the tensors that have no owner.
  std::vector<std::shared_ptr<void>> memory{};
};

class CaseMaker {
 public:
  /// With `exact_sums`, values are such that the order of adding does not show.
  CaseMaker(std::vector<int> host_ids, unsigned seed, std::int64_t most_elements,
            bool exact_sums = false);

  /// Half the time a name that has been used before keeps its description, and so hits the cache.
  /// Ranks from `present` on have joined, and have no part.
  Case make(const std::string& name, int present);

 private:
  TensorView random_tensor(DType dtype, const Shape& shape);
  void choose_buffers(Case& made, Call& call);
  std::vector<float> rounded_on_the_way(const ReduceOptions& options,
                                        const std::vector<std::vector<std::vector<float>>>& sent,
                                        int present);
  void expect_compressed(Case& made, int present);

  std::vector<int> host_ids_;
  std::vector<std::vector<int>> hosts_;
  /// What takes the hosts' place in an uncompressed allreduce.
  std::vector<std::vector<int>> groups_;
  std::mt19937 random_;
  std::int64_t most_elements_;
  bool exact_sums_;
  std::map<std::string, unsigned> description_seeds_;
  std::vector<CompressionState> residuals_;
};

/// Empty if `result` has the expected type, shape and bits; else what differs.
std::string difference(const TensorView& result, const TensorView& expected);

}  // namespace gradwire::test
