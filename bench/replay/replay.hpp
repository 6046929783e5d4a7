// Plays a model's training step with real communication, and waiting in place of compute, as a host
// does beside a GPU.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "bench/harness/contest.hpp"
#include "bench/harness/flags.hpp"
#include "bench/replay/model.hpp"
#include "bench/workload/workload.hpp"
#include "gradwire/handle.hpp"

namespace gradwire::bench {

/// Sends off one layer's gradient. The handle ends when the layer may run forward again.
using Exchange = std::function<Handle(std::size_t layer)>;

/// One backward pass, and the forward pass after it. A layer starts when the one before it has
/// ended and its own gradient has arrived; without `overlap`, when all gradients have. With
/// `norm`, none starts before the operation that it submits after the backward pass has ended.
void replay_step(const Model& model, const Exchange& exchange, bool overlap,
                 const std::function<Handle()>& norm = {});

/// The flags of every command that replays.
struct ReplayOptions {
  std::string profile = "all";
  double elements = kStandardElements;
  double compute_ms = kStandardComputeSeconds * 1e3;
  bool no_overlap = false;
  /// A batch is a run of consecutive steps.
  Rules rules{.samples = 5, .warmups = 1, .batch = 2};

  struct NamedModel {
    std::string name;
    Model model;
  };

  void declare(Flags& flags);
  /// Throws InvalidArgument for a profile that cannot be read.
  [[nodiscard]] std::vector<NamedModel> load() const;
};

/// The exchange of data-parallel training: each gradient is averaged, with layer i at priority -i.
class AllreduceExchange {
 public:
  AllreduceExchange(const Job& job, Group& group, const Model& model,
                    const Compression& compression, bool clips = false);

  /// Valid for as long as this object is.
  [[nodiscard]] Exchange exchange();
  /// The same. It is empty unless this clips.
  [[nodiscard]] std::function<Handle()> norm() const;

  /// Collective. The wrong values, on all ranks, of the last step.
  [[nodiscard]] std::size_t count_wrong() const;
  /// Spoils the results, so that count_wrong() sees only what later steps write.
  void reset();

 private:
  Group* group_;
  std::vector<Workload> layers_;
  std::vector<std::string> in_norm_;
};

}  // namespace gradwire::bench
