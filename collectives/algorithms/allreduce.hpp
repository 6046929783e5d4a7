// Allreduce of one slice. Every path but the library's adds in the order that Topology describes,
// so the choice between them never shows in the result.
#pragma once

#include <vector>

#include "collectives/algorithms/coded_reducer.hpp"
#include "collectives/algorithms/reduction.hpp"
#include "collectives/exchange.hpp"
#include "common/algorithm_choice.hpp"

namespace gradwire {

/// A slice of `bytes` in `exchange`, as choose_algorithm wants it described.
AllreduceCase case_of(const Exchange& exchange, Payload payload, std::size_t bytes = 0);

/// Several runs are packed into one buffer. `by_library` asks for the transport's own allreduce.
Task allreduce_dense(Exchange& exchange, Reduction reduction, std::vector<DenseRun> runs,
                     bool by_library);

/// `typical_bytes` is the size that the encoded slice is expected to have.
Task allreduce_coded(Exchange& exchange, CodedReduction reduction, std::vector<CodedRun> runs,
                     std::size_t typical_bytes);

/// The number of parts in which such a slice travels: one, or one for each rank.
int coded_parts(const Exchange& exchange, Payload payload, std::size_t typical_bytes);

}  // namespace gradwire
