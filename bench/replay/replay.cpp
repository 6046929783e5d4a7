#include "bench/replay/replay.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "bench/harness/meters.hpp"
#include "gradwire/error.hpp"

namespace gradwire::bench {
namespace {

/// A gradient on its way, which remembers when it arrived.
class Transfer {
 public:
  explicit Transfer(Handle handle) : handle_(std::move(handle)) {
    handle_.on_done([arrival = arrival_](const std::exception_ptr&) { *arrival = now_seconds(); });
  }

  /// When a layer that could start at `clock` but for this gradient does start.
  [[nodiscard]] double delay(double clock) const {
    // Until then the trainer is busy, and lends no thread to the runtime.
    if (!handle_.done()) sleep_until(clock);
    handle_.wait();
    // wait() may return just before the callback has run.
    return std::max(clock, std::min(arrival_->load(), now_seconds()));
  }

 private:
  Handle handle_;
  std::shared_ptr<std::atomic<double>> arrival_ = std::make_shared<std::atomic<double>>(INFINITY);
};

}  // namespace

// `clock` is the time on the device's stream. Sleeps aim at it, so their lateness does not add up.
void replay_step(const Model& model, const Exchange& exchange, bool overlap,
                 const std::function<Handle()>& norm) {
  std::vector<Transfer> transfers;
  transfers.reserve(model.size());
  double clock = now_seconds();
  for (std::size_t layer = model.size(); layer-- > 0;) {
    clock += model[layer].backward_seconds;
    sleep_until(clock);
    transfers.emplace_back(exchange(layer));
  }
  if (norm) clock = Transfer(norm()).delay(clock);
  if (!overlap) {
    for (const Transfer& transfer : transfers) clock = transfer.delay(clock);
  }
  for (const Layer& layer : model) {
    clock = transfers.back().delay(clock) + layer.forward_seconds;
    transfers.pop_back();
  }
  sleep_until(clock);
}

void ReplayOptions::declare(Flags& flags) {
  flags.text("profile",
             "vgg19, resnet50, gpt2, all of them, or a CSV file with the columns tensor, elements "
             "and forward_macs, in forward order",
             profile);
  flags.number("elements", "the size that the model is scaled to; 0 keeps its own", elements);
  flags.number("compute-ms", "the time of the forward and backward passes", compute_ms);
  flags.toggle("no-overlap", "start the forward pass only when every gradient has arrived",
               no_overlap);
  flags.integer("steps", "consecutive steps in a sample", rules.batch, 1);
  rules.declare(flags);
}

std::vector<ReplayOptions::NamedModel> ReplayOptions::load() const {
  constexpr double kMaxElements = 1e15;
  if (elements > kMaxElements) throw InvalidArgument("--elements is beyond any memory");
  std::vector<NamedModel> models;
  for (const std::string& name : profile == "all" ? built_in_profiles() : std::vector{profile}) {
    models.push_back({name, scale_profile(load_profile(name), elements, compute_ms / 1e3)});
  }
  return models;
}

AllreduceExchange::AllreduceExchange(const Job& job, Group& group, const Model& model,
                                     const Compression& compression, bool clips)
    : group_(&group) {
  for (const Layer& layer : model) {
    layers_.emplace_back(job, Task{.name = layer.name,
                                   .count = layer.elements,
                                   .op = ReduceOp::kAverage,
                                   .priority = -static_cast<int>(layers_.size()),
                                   .compression = compression,
                                   .in_norm = clips});
    if (clips) in_norm_.push_back(layer.name);
  }
}

Exchange AllreduceExchange::exchange() {
  return [this](std::size_t layer) { return layers_[layer].start(*group_); };
}

std::function<Handle()> AllreduceExchange::norm() const {
  if (in_norm_.empty()) return {};
  return [this] { return group_->squared_norm_async(in_norm_, "the gradients' norm"); };
}

std::size_t AllreduceExchange::count_wrong() const {
  std::size_t wrong = 0;
  for (const Workload& layer : layers_) wrong += layer.count_wrong();
  return wrong;
}

void AllreduceExchange::reset() {
  for (Workload& layer : layers_) layer.reset();
}

}  // namespace gradwire::bench
