// One slice of GPU tensors on its way: what it carries, and what it must hold until it has run.
//
// A task that takes a device slice ends once all its work is queued, with Queue::kOut behind that
// work.
#pragma once

#include <optional>
#include <vector>

#include "collectives/algorithms/coded_reducer.hpp"
#include "collectives/device/coder.hpp"
#include "collectives/device/link.hpp"

namespace gradwire::gpu {

/// A compressed slice. It is cut into parts like the host's, so that its runs have no encoders.
struct CodedSlice {
  Compression compression;
  CodedReduction reduction;
  std::size_t typical_bytes = 0;
  std::vector<CodedRun> runs{};
  /// For each run. One with no data, on a rank that has joined, has no output either.
  std::vector<Source*> sources{};
};

class DeviceSlice {
 public:
  DeviceSlice(Exchange& exchange, Link& link, Context& context)
      : exchange_(exchange), link_(link), context_(context) {}

  [[nodiscard]] Exchange& exchange() const { return exchange_; }
  [[nodiscard]] Link& link() const { return link_; }
  [[nodiscard]] Context& context() const { return context_; }

  std::byte* scratch(Space space, std::size_t bytes) {
    return buffers_.emplace_back(context_.take(space, bytes)).get();
  }
  Coder& make_coder(const Compression& compression) {
    return coder_.emplace(context_, compression);
  }

  /// Ends when all that `queue` has got so far has run.
  Task catch_up(Queue queue) {
    const Event event = context_.mark(queue);
    co_await exchange_.until([&] { return context_.has_happened(event); });
    if (coder_) coder_->check();
  }

 private:
  Exchange& exchange_;
  Link& link_;
  Context& context_;
  std::vector<Buffer> buffers_;
  std::optional<Coder> coder_;
};

}  // namespace gradwire::gpu
