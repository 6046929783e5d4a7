#include "test/support/cluster.hpp"

#include <cstring>
#include <numeric>

#include "runtime/lane/lane.hpp"

namespace gradwire::test {

using namespace std::chrono_literals;

Cluster::Cluster(const std::vector<int>& host_ids, const Settings& settings, unsigned seed)
    : random_(seed),
      network_(static_cast<int>(host_ids.size()), seed, 300us),
      logs_(host_ids.size()) {
  // Small, so that the rings wrap and fill up in a short test.
  constexpr std::size_t kRingBytes = 64 << 10;
  std::vector<int> ranks(host_ids.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::map<int, std::shared_ptr<void>> mappings;
  for (const int rank : ranks) {
    const Log log = [this, rank](Severity, std::string_view line) {
      (logs_[rank] += line) += '\n';
    };
    Coordinator& added =
        coordinators_.emplace_back(network_.endpoint(rank), Placement{host_ids}, settings, log);
    Lane& lane = *lanes_.emplace_back(added.open_lane(added.reserve_channel(), ranks, 0));
    if (!settings.shared_memory) continue;
    lane.rules().max_dense_slice_bytes = kRingBytes / 4;
    const auto neighbours = static_cast<int>(added.topology().neighbours().size());
    if (neighbours == 1) continue;
    std::shared_ptr<void>& mapping = mappings[host_ids[rank]];
    if (!mapping) {
      const std::size_t bytes = HostWindow::mapping_bytes(neighbours, kRingBytes);
      mapping = allocate_bytes(bytes);
      std::memset(mapping.get(), 0, bytes);
    }
    lane.fabric().window.emplace(mapping, neighbours, added.topology().index_of(rank), kRingBytes);
  }
}

Request Cluster::submit(int rank, Request request) {
  lanes_.at(rank)->names().claim(request->name);
  coordinator(rank).run(now_, [&] { lanes_[rank]->submit(request); });
  return request;
}

std::shared_ptr<Completion> Cluster::join(int rank) {
  auto completion = std::make_shared<Completion>();
  coordinator(rank).run(now_, [&] { lanes_.at(rank)->join(completion); });
  return completion;
}

void Cluster::tick() {
  now_ += 100us;
  network_.advance(now_);
  for (int rank = 0; rank < size(); ++rank) {
    if (!stopped_.contains(rank) && random_() % 4 != 0) coordinator(rank).step(now_);
  }
}

bool Cluster::run_until(const std::function<bool()>& done, Duration limit) {
  for (const TimePoint end = now_ + limit; now_ < end && !done();) tick();
  return done();
}

void Cluster::run_for(Duration time) {
  run_until([] { return false; }, time);
}

}  // namespace gradwire::test
