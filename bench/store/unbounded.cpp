// A table with no fixed size: a batch's cost beside a fixed table's, and its memory as it grows.
#include <algorithm>
#include <numeric>
#include <random>

#include "bench/harness/meters.hpp"
#include "bench/store/cases.hpp"
#include "bench/store/scratch_folder.hpp"
#include "common/mix.hpp"
#include "gradwire/store.hpp"

namespace gradwire::bench {
namespace {

using Ids = std::vector<std::int64_t>;

const Optimizer kRowwise{.kind = OptimizerKind::kRowwiseAdagrad, .lr = 0.1};
const TableOptions kRandom{.init = "normal:0.01"};

/// The raw id of the n-th row. No two are equal.
std::int64_t raw_id(std::uint64_t n) { return static_cast<std::int64_t>(mix_bits(n)); }

void pull_and_push(KVStore& store, const Key& key, const Ids& ids) {
  const Rows pulled = store.row_sparse_pull(key, view(ids));
  store.row_sparse_push(key, pulled.ids, pulled.rows);
}

/// Every rank brings `batch` new ids a step, until the table has `rows`. Returns the steps' times.
std::vector<double> grow(const Job& job, KVStore& store, int rows, int batch) {
  std::vector<double> seconds;
  for (std::int64_t done = 0; done < rows; done += std::int64_t{batch} * job.size()) {
    const std::int64_t first = done + std::int64_t{batch} * job.rank();
    Ids ids;
    for (std::int64_t n = first; n < std::min<std::int64_t>(first + batch, rows); ++n) {
      ids.push_back(raw_id(n));
    }
    const double start = now_seconds();
    pull_and_push(store, "unbounded", ids);
    seconds.push_back(now_seconds() - start);
  }
  return seconds;
}

/// Counts the rows that are missing, and of a sample those that no push has moved.
std::size_t count_wrong(KVStore& store, TableSize size) {
  std::size_t wrong = std::abs(store.row_counts("unbounded").held - size.rows);
  for (int n = 0; n < size.rows; n += size.rows / 10) {
    const Ids id{raw_id(n)};
    const TensorView row = store.row_sparse_pull("unbounded", view(id)).rows;
    const TensorView first = draw_row(id[0], size.width, kRandom);
    wrong += std::ranges::equal(row.values<float>(), first.values<float>()) ? 1 : 0;
  }
  return wrong;
}

}  // namespace

std::size_t measure_unbounded(const StoreBench& bench, TableSize size, int ids) {
  KVStore store(bench.runtime);
  store.set_optimizer(kRowwise);
  store.init_rows("fixed", size.rows, size.width, kRandom);
  store.init_rows("unbounded", kUnbounded, size.width, kRandom);
  grow(bench.job, store, size.rows, ids);
  const std::size_t wrong = count_wrong(store, size);

  std::mt19937_64 random(bench.job.rank());
  std::vector<Ids> batches(bench.rules.batch, Ids(ids));
  std::size_t runs = 0;
  const auto contender = [&](const char* key, bool is_raw) -> Contender {
    return {[&, key] { pull_and_push(store, key, batches[runs++ % batches.size()]); },
            [&, is_raw] {
              for (Ids& batch : batches) {
                for (std::int64_t& id : batch) {
                  id = static_cast<std::int64_t>(random() % size.rows);
                  if (is_raw) id = raw_id(id);
                }
              }
            }};
  };
  const std::vector<Score> scores = run_contest(
      bench.job, {contender("unbounded", true), contender("fixed", false)}, bench.rules);
  store.close();
  bench.report.add({
      {"case", "case", "", "unbounded"},
      {"time_ms", "pull+push", "ms", scores[0].seconds * 1e3, 2, 9},
      {"fixed_time_ms", "fixed", "ms", scores[1].seconds * 1e3, 2, 9},
      {"slowdown", "slowdown", "", scores[0].seconds / scores[1].seconds, 2},
      {"wrong", "#wrong", "", static_cast<double>(wrong), 0, 6},
  });
  return wrong;
}

std::size_t measure_growth(const StoreBench& bench, TableSize size, int ids,
                           const std::string& parent) {
  const Job& job = bench.job;
  const ScratchFolder folder(job, parent);
  KVStore store(bench.runtime);
  store.set_optimizer(kRowwise);
  store.init_rows("unbounded", kUnbounded, size.width, kRandom);
  const double share = (size.width + 1.0) * size.rows * sizeof(float) / job.size();

  std::size_t all_wrong = 0;
  std::vector<double> steps;
  const auto phase = [&](const char* name, const std::function<void()>& work) {
    Row row = measure_phase(job, "growth", name, share, work);
    const std::size_t wrong = count_wrong(store, size);
    all_wrong += wrong;
    std::optional<double> slowest;
    if (!steps.empty()) slowest = job.max(std::ranges::max(steps) / median(steps));
    steps.clear();
    row.insert(row.end(), {{"slowest_step", "slowest", "x median", slowest, 1},
                           {"wrong", "#wrong", "", static_cast<double>(wrong), 0, 6}});
    bench.report.add(std::move(row));
  };
  phase("grow", [&] { steps = grow(job, store, size.rows, ids); });
  phase("save", [&] { store.save(folder.path()); });
  phase("export", [&] {
    if (job.rank() == 0) store.export_values(folder.path() + "/values.safetensors");
    bench.runtime.barrier();
  });
  phase("load", [&] { store.load(folder.path()); });
  store.close();
  return all_wrong;
}

}  // namespace gradwire::bench
