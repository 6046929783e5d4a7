#include "bench/harness/contest.hpp"

#include <algorithm>
#include <cmath>

#include "bench/harness/meters.hpp"

namespace gradwire::bench {
namespace {

constexpr double kSampleSeconds = 2e-3;
constexpr double kMaxBatch = 1000;

/// One contender's samples on this rank.
struct Tally {
  std::vector<double> seconds;
  std::vector<double> link_bytes;
  double wall_seconds = 0;
  double cpu_seconds = 0;
  std::size_t peak_bytes = 0;
  bool peak_known = true;
};

void take_sample(const Job& job, const Contender& contender, int batch, Tally& tally) {
  if (contender.prepare) contender.prepare();
  const bool watch_link = job.hosts() > 1 && job.leads_host();
  const std::uint64_t link_before = watch_link ? link_bytes_sent() : 0;
  if (!reset_peak_resident_bytes()) tally.peak_known = false;
  job.barrier();

  const double cpu_start = cpu_seconds();
  const double start = now_seconds();
  for (int i = 0; i < batch; ++i) contender.run();
  const double elapsed = now_seconds() - start;
  tally.cpu_seconds += cpu_seconds() - cpu_start;

  job.barrier();  // a rank may finish while its last bytes still wait in a socket
  const std::uint64_t link_after = watch_link ? link_bytes_sent() : 0;
  tally.wall_seconds += elapsed;
  tally.seconds.push_back(elapsed / batch);
  tally.link_bytes.push_back(job.sum(static_cast<double>(link_after - link_before)) / batch);
  tally.peak_bytes = std::max(tally.peak_bytes, peak_resident_bytes());
}

Score score(const Job& job, Tally& tally) {
  job.max_each(tally.seconds);
  Score result;
  result.seconds = median(tally.seconds);
  result.min_seconds = *std::min_element(tally.seconds.begin(), tally.seconds.end());
  result.max_seconds = *std::max_element(tally.seconds.begin(), tally.seconds.end());
  result.cores = job.max(tally.cpu_seconds / tally.wall_seconds);
  if (job.hosts() > 1) result.link_bytes = median(tally.link_bytes);
  if (job.sum(tally.peak_known ? 0 : 1) == 0) {
    result.peak_bytes = job.max(static_cast<double>(tally.peak_bytes) -
                                static_cast<double>(job.resident_bytes_at_start()));
  }
  return result;
}

std::vector<Score> take_turns(const Job& job, const std::vector<Contender>& contenders, int samples,
                              int batch) {
  const std::size_t count = contenders.size();
  std::vector<Tally> tallies(count);
  for (int sample = 0; sample < samples; ++sample) {
    for (std::size_t turn = 0; turn < count; ++turn) {
      // Back and forth, so that nobody always inherits another's caches.
      const std::size_t next = sample % 2 == 0 ? turn : count - 1 - turn;
      take_sample(job, contenders[next], batch, tallies[next]);
    }
  }
  std::vector<Score> scores;
  scores.reserve(count);
  for (Tally& tally : tallies) scores.push_back(score(job, tally));
  return scores;
}

}  // namespace

void Rules::declare(Flags& flags) {
  flags.integer("iters,n", "timed samples, of which the median is shown", samples, 1);
  flags.integer("warmup_iters,w", "untimed operations before them", warmups, 0);
}

std::vector<Score> run_contest(const Job& job, const std::vector<Contender>& contenders,
                               const Rules& rules) {
  double fastest_seconds = kSampleSeconds;
  if (rules.warmups > 0) {
    for (const Score& warmup : take_turns(job, contenders, rules.warmups, 1)) {
      fastest_seconds = std::min(fastest_seconds, warmup.min_seconds);
    }
  }
  const int enough =
      static_cast<int>(std::min(std::ceil(kSampleSeconds / fastest_seconds), kMaxBatch));
  return take_turns(job, contenders, rules.samples, rules.batch > 0 ? rules.batch : enough);
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace gradwire::bench
