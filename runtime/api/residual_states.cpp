#include "runtime/api/residual_states.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "collectives/device/residual.hpp"
#include "common/wire.hpp"
#include "runtime/driver.hpp"

namespace gradwire {
namespace {

/// What a rank receives in one turn of a gather, from all ranks together.
constexpr std::size_t kElementsPerTurn = std::size_t{1} << 20;
constexpr const char* kGatherName = "gradwire.gather_compression_state";

/// Walks through a state as if its residuals lay end to end.
class Cursor {
 public:
  explicit Cursor(CompressionState& state) : next_(state.begin()), end_(state.end()) {}

  /// Calls `use` with the runs that make up the next `most` elements, or all that are left.
  template <class Use>
  void advance(std::size_t most, const Use& use) {
    while (next_ != end_ && most > 0) {
      const std::span<float> rest = std::span(next_->second).subspan(offset_);
      const std::size_t count = std::min(most, rest.size());
      use(rest.first(count));
      most -= count;
      offset_ = count < rest.size() ? offset_ + count : 0;
      if (offset_ == 0) ++next_;
    }
  }

 private:
  CompressionState::iterator next_;
  CompressionState::iterator end_;
  std::size_t offset_ = 0;
};

template <class T>
TensorView owned(std::vector<T> values, DType dtype) {
  const auto kept = std::make_shared<std::vector<T>>(std::move(values));
  return {.data = kept->data(), .dtype = dtype, .shape = {std::ssize(*kept)}, .owner = kept};
}

/// Every rank's `part`, end to end: on `root`, or on all.
TensorView gather_parts(Group& group, TensorView part, std::optional<int> root) {
  if (!root) return group.allgather(std::move(part), {.name = kGatherName});
  std::vector<std::int64_t> splits(static_cast<std::size_t>(group.size()));
  splits[static_cast<std::size_t>(*root)] = part.shape.front();
  return group.alltoall(std::move(part), std::move(splits), {.name = kGatherName});
}

/// The most elements that any rank has.
std::size_t agree_on_gather(Group& group, const CompressionState& own, std::optional<int> root) {
  std::int64_t elements = 0;
  for (const auto& [name, residual] : own) elements += std::ssize(residual);
  const std::vector<std::int64_t> mine{root.value_or(-1), elements};
  const TensorView gathered = gather_parts(group, owned(mine, DType::kInt64), std::nullopt);
  const auto all = gathered.values<const std::int64_t>();
  if (std::ssize(all) != group.size() * std::ssize(mine)) {
    throw PeerError("gathering residuals needs every rank, and one has called join");
  }
  for (std::size_t i = 0; i < all.size(); i += mine.size()) {
    if (all[i] != mine.front())
      throw MismatchError("the ranks gather residuals to different roots");
    elements = std::max(elements, all[i + 1]);
  }
  return static_cast<std::size_t>(elements);
}

/// Room for the other ranks' states, where the result is kept.
std::vector<CompressionState> gather_layouts(Group& group, const CompressionState& own,
                                             std::optional<int> root) {
  WireWriter writer;
  writer.number(own.size());
  for (const auto& [name, residual] : own) {
    writer.text(name);
    writer.number(residual.size());
  }
  const TensorView all = gather_parts(group, owned(writer.take(), DType::kUInt8), root);
  WireReader reader({static_cast<const std::byte*>(all.data), all.bytes()});
  std::vector<CompressionState> states;
  while (!reader.rest().empty()) {
    const bool is_own = std::ssize(states) == group.rank();
    CompressionState& state = states.emplace_back();
    for (std::size_t count = reader.length(); count > 0; --count) {
      std::vector<float>& residual = state[std::string(reader.text())];
      if (const std::size_t elements = reader.number(); !is_own) residual.resize(elements);
    }
  }
  return states;
}

}  // namespace

CompressionState copy_out(ResidualTable::Arrays& arrays, Driver& driver) {
  CompressionState state;
  for (const auto& [name, values] : arrays) {
    std::vector<float>& residual = state[name];
    residual.resize(values.count());
    gpu::read_residual(values, 0, residual, driver.gpu());
  }
  driver.with_coordinator([&](Coordinator&) { arrays.clear(); });
  return state;
}

void require_finite(const CompressionState& state) {
  for (const auto& [name, residual] : state) {
    if (!std::ranges::all_of(residual, [](float x) { return std::isfinite(x); })) {
      throw InvalidArgument(fmt::format("the residual of {} holds inf or NaN", quote_name(name)));
    }
  }
}

ResidualTable::Arrays as_arrays(CompressionState state) {
  require_finite(state);
  ResidualTable::Arrays arrays;
  for (auto& [name, residual] : state) {
    arrays.emplace(name, owned(std::move(residual), DType::kFloat32));
  }
  return arrays;
}

CompressionState weighted_sum(const std::vector<WeightedState>& terms) {
  std::map<std::string, std::vector<std::pair<std::span<const float>, double>>> by_name;
  for (const auto& [state, weight] : terms) {
    if (weight == 0) continue;
    for (const auto& [name, residual] : *state) by_name[name].emplace_back(residual, weight);
  }
  CompressionState sums;
  for (const auto& [name, residuals] : by_name) {
    std::vector<double> sum(residuals.front().first.size());
    for (const auto& [residual, weight] : residuals) {
      if (residual.size() != sum.size()) {
        throw InvalidArgument(fmt::format("the saved residuals of {} have {} and {} elements",
                                          quote_name(name), sum.size(), residual.size()));
      }
      for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += weight * residual[i];
    }
    sums[name].assign(sum.begin(), sum.end());
  }
  return sums;
}

CompressionState share_of_gathered(const std::vector<CompressionState>& states, int rank,
                                   int size) {
  if (std::ssize(states) == size) return states[static_cast<std::size_t>(rank)];
  std::vector<WeightedState> terms;
  terms.reserve(states.size());
  for (const CompressionState& state : states) terms.push_back({&state, 1.0 / size});
  return weighted_sum(terms);
}

std::vector<CompressionState> gather_states(Group& group, CompressionState own,
                                            std::optional<int> root) {
  if (root && (*root < 0 || *root >= group.size())) {
    throw InvalidArgument(
        fmt::format("the root must be from 0 to {}, not {}", group.size() - 1, *root));
  }
  const std::size_t most = agree_on_gather(group, own, root);
  std::vector<CompressionState> states = gather_layouts(group, own, root);
  Cursor sending(states.empty() ? own
                                : states[static_cast<std::size_t>(group.rank())] = std::move(own));
  std::vector<Cursor> receiving(states.begin(), states.end());

  const std::size_t turn = divide_up(kElementsPerTurn, static_cast<std::size_t>(group.size()));
  for (std::size_t done = 0; done < most; done += turn) {
    std::vector<float> part;
    sending.advance(turn,
                    [&](std::span<float> run) { part.insert(part.end(), run.begin(), run.end()); });
    const TensorView parts = gather_parts(group, owned(std::move(part), DType::kFloat32), root);
    WireReader reader({static_cast<const std::byte*>(parts.data), parts.bytes()});
    for (Cursor& cursor : receiving) {
      cursor.advance(turn, [&](std::span<float> run) {
        std::ranges::copy(reader.raw(run.size_bytes()), std::as_writable_bytes(run).data());
      });
    }
  }
  return states;
}

}  // namespace gradwire
