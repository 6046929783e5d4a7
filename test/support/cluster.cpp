#include "test/support/cluster.hpp"

#include <cstring>
#include <map>
#include <numeric>
#include <stdexcept>

#include "runtime/api/messages.hpp"
#include "runtime/lane/lane.hpp"
#include "test/support/allocations.hpp"

namespace gradwire::test {

using namespace std::chrono_literals;

std::vector<int> own_hosts(std::size_t ranks) {
  std::vector<int> hosts(ranks);
  std::iota(hosts.begin(), hosts.end(), 0);
  return hosts;
}

Cluster::Cluster(const std::vector<int>& host_ids, const Settings& settings, unsigned seed)
    : random_(seed), network_(static_cast<int>(host_ids.size()), seed, 300us) {
  open_ranks({host_ids}, settings);
}

Cluster::Cluster(const std::vector<int>& host_ids, const Settings& settings, const LinkModel& model)
    : model_(model),
      network_(static_cast<int>(host_ids.size()),
               std::make_unique<ModelledLinks>(host_ids, model)) {
  open_ranks({host_ids, model.latency}, settings);
}

void Cluster::open_ranks(const Placement& placement, const Settings& settings) {
  const std::vector<int>& host_ids = placement.host_ids;
  logs_.resize(host_ids.size());
  stops_at_.resize(host_ids.size(), TimePoint::max());
  // Small, so that the rings wrap and fill up in a short test.
  constexpr std::size_t kRingBytes = 64 << 10;
  const std::vector<int> ranks = own_hosts(host_ids.size());
  std::map<int, std::shared_ptr<void>> mappings;
  for (const int rank : ranks) {
    const Log log = [this, rank](Severity, std::string_view line) {
      const Allocating by_test(kNoRank);
      (logs_[rank] += line) += '\n';
    };
    Coordinator& added =
        coordinators_.emplace_back(network_.endpoint(rank), placement, settings, log);
    clock_offsets_.emplace_back(std::chrono::microseconds(random_() % 1'000'000'000));
    added.run(now(rank), [] {});
    Lane& lane = *lanes_.emplace_back(added.open_lane(added.reserve_channel(), ranks, 0));
    if (!settings.shared_memory) continue;
    if (added.topology().hosts() > 1) lane.rules().max_dense_slice_bytes = kRingBytes / 4;
    lane.fabric().rings_in_use = added.topology().hosts() < added.topology().size();
    const auto neighbours = static_cast<int>(added.topology().neighbours().size());
    if (neighbours == 1) continue;
    std::shared_ptr<void>& mapping = mappings[host_ids[rank]];
    if (!mapping) {
      const std::size_t bytes = SharedRing::mapping_bytes(neighbours, kRingBytes);
      mapping = allocate_bytes(bytes);
      std::memset(mapping.get(), 0, bytes);
    }
    lane.fabric().ring.emplace(mapping, neighbours, added.topology().index_of(rank), kRingBytes);
  }
}

OperationPtr Cluster::submit(int rank, OperationPtr operation) {
  await_streams(*operation, coordinator(rank).gpu());
  lanes_.at(rank)->names().claim(operation->name);
  run(rank, [&] { lanes_[rank]->submit(operation); });
  return operation;
}

std::shared_ptr<Completion> Cluster::send(int rank, TensorView input, int to, SendOptions options) {
  auto message = make_send(std::move(input), to, size(), options, coordinator(rank).gpu());
  run(rank, [&] { lanes_[rank]->submit(message); });
  return message;
}

std::shared_ptr<Completion> Cluster::recv(int rank, TensorView out, std::optional<int> from,
                                          int tag) {
  auto message = make_recv(std::move(out), from, size(), tag, coordinator(rank).gpu());
  run(rank, [&] { lanes_[rank]->submit(message); });
  return message;
}

void Cluster::run(int rank, const std::function<void()>& action) {
  const Allocating by_rank(rank);
  coordinator(rank).run(now(rank), action);
  network_.endpoint(rank).wake(rank);
}

std::shared_ptr<Completion> Cluster::join(int rank) {
  auto completion = std::make_shared<Completion>();
  run(rank, [&] { lanes_.at(rank)->join(completion); });
  return completion;
}

bool Cluster::step(int rank) {
  const Allocating by_rank(rank);
  return now_ < stops_at_[rank] && coordinator(rank).step(now(rank));
}

void Cluster::tick() {
  now_ += model_ ? std::min<Duration>(model_->latency / 5, 200us) : 100us;
  network_.advance(now_);
  // A timed rank with no news has only its timers to look after.
  const bool timers_due = ++ticks_ % 32 == 0;
  for (int rank = 0; rank < size(); ++rank) {
    if (!model_) {
      if (random_() % 4 != 0) step(rank);
    } else if (network_.take_news(rank) || timers_due) {
      while (step(rank)) continue;
    }
  }
}

void Cluster::settle() {
  for (const TimePoint end = now_ + 20s; now_ < end; tick()) {
    bool moved = !network_.idle();
    for (int rank = 0; rank < size() && !moved; ++rank) moved = step(rank);
    if (!moved) return;
  }
  throw std::runtime_error("the ranks never come to rest");
}

bool Cluster::run_until(const std::function<bool()>& done, Duration limit) {
  for (const TimePoint end = now_ + limit; now_ < end && !done();) tick();
  return done();
}

void Cluster::run_for(Duration time) {
  run_until([] { return false; }, time);
}

}  // namespace gradwire::test
