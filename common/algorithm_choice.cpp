#include "common/algorithm_choice.hpp"

namespace gradwire {
namespace {

// Swapping whole slices saves a hop. For two ranks it moves no more bytes, but doubles the adding;
// for more it multiplies the bytes, and pays only while they are few.
bool prefers_one_hop(const AllreduceCase& given) {
  constexpr std::size_t kPairBytes = std::size_t{64} << 10;
  constexpr std::size_t kCrowdBytes = std::size_t{16} << 10;
  constexpr std::size_t kMaxCrowd = 16;
  const auto ranks = static_cast<std::size_t>(given.ranks);
  if (ranks <= 2) return ranks == 1 || given.bytes <= kPairBytes;
  return ranks <= kMaxCrowd &&
         given.bytes * (ranks - 1) * ranks <= kCrowdBytes * static_cast<std::size_t>(given.hosts);
}

}  // namespace

Algorithm choose_algorithm(const AllreduceCase& given) {
  if (given.payload == Payload::kDenseHalf) {
    // Two levels need the parts packed, which only the messages saved among many hosts earn back.
    const bool is_grouped = given.two_level && given.hosts == given.ranks;
    return is_grouped ? Algorithm::kTwoLevel : Algorithm::kTwoHops;
  }
  if (given.payload != Payload::kDense) {
    // For two ranks a codec's own blocks are never larger than half a sum each way.
    const bool is_small = given.payload == Payload::kCoded && prefers_one_hop(given);
    return given.ranks <= 2 || is_small ? Algorithm::kOneHop : Algorithm::kTwoHops;
  }
  if (given.by_library) return Algorithm::kLibrary;
  if (given.shared_memory && given.hosts == 1) return Algorithm::kWithinHost;
  if (prefers_one_hop(given)) return Algorithm::kOneHop;
  if (given.shared_memory) return Algorithm::kHierarchical;
  return given.two_level ? Algorithm::kTwoLevel : Algorithm::kTwoHops;
}

}  // namespace gradwire
