// Row-sparse tables in the store: the cost of a batch, and the memory of a large table.
#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "bench/harness/meters.hpp"
#include "bench/store/cases.hpp"
#include "bench/store/scratch_folder.hpp"
#include "gradwire/store.hpp"

namespace gradwire::bench {
namespace {

using Ids = std::vector<std::int64_t>;

constexpr double kMiB = 1 << 20;
constexpr double kRate = 0.1;
/// Adagrad keeps one array beside the values, and is the usual choice for embeddings.
const Optimizer kAdagrad{
    .kind = OptimizerKind::kAdagrad, .lr = kRate, .initial_accumulator_value = 1};

Ids draw_ids(std::mt19937_64& random, int count, int rows) {
  Ids ids(count);
  for (std::int64_t& id : ids) id = static_cast<std::int64_t>(random() % rows);
  return ids;
}

/// Every rank pushes the same fresh rows. Returns how many values did not move as Adagrad says.
std::size_t check_first_update(const Job& job, KVStore& store, const Key& key, int rows) {
  std::mt19937_64 random(0);
  const Ids wanted = draw_ids(random, 1000, rows);
  const Rows before = store.row_sparse_pull(key, view(wanted));
  const TensorView gradient = allocate(DType::kFloat32, before.rows.shape);
  const std::span<float> pushed = gradient.values<float>();
  for (float& value : pushed) value = static_cast<float>(random() % 100) / 50 - 1;
  store.row_sparse_push(key, before.ids, gradient);
  const Rows after = store.row_sparse_pull(key, view(wanted));

  const auto old_values = before.rows.values<float>();
  const auto new_values = after.rows.values<float>();
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < pushed.size(); ++i) {
    const double sum = pushed[i] * static_cast<double>(job.size());
    const double expected = old_values[i] - kRate * sum / std::sqrt(1 + sum * sum);
    wrong += std::abs(new_values[i] - expected) <= 1e-5 ? 0 : 1;
  }
  return static_cast<std::size_t>(job.sum(static_cast<double>(wrong)));
}

/// Pulls and pushes a new batch of random rows each time, and counts the bytes.
class Batches {
 public:
  Batches(const StoreBench& bench, KVStore& store, TableSize size, int ids)
      : bench_(bench), store_(store), size_(size), ids_(ids), random_(1 + bench.job.rank()) {}

  [[nodiscard]] Key key() const { return size_.rows; }

  void prepare() {
    batches_.clear();
    for (int i = 0; i < bench_.rules.batch; ++i) batches_.push_back(draw());
  }
  void run() {
    const Batch& batch = batches_[runs_++ % batches_.size()];
    const Rows pulled = store_.row_sparse_pull(key(), view(batch.ids));
    store_.row_sparse_push(key(), pulled.ids, pulled.rows);
    needed_bytes_ += batch.needed_bytes;
  }

  /// Collective. For one batch on all ranks: the bytes sent, and those of remote rows and ids.
  std::pair<double, double> count_bytes() {
    const Job& job = bench_.job;
    prepare();
    job.barrier();
    needed_bytes_ = 0;
    const std::uint64_t before = bench_.runtime.stats().bytes_sent;
    job.barrier();
    for (std::size_t i = 0; i < batches_.size(); ++i) run();
    job.barrier();
    const auto sent = static_cast<double>(bench_.runtime.stats().bytes_sent - before);
    return {job.sum(sent) / bench_.rules.batch, job.sum(needed_bytes_) / bench_.rules.batch};
  }

 private:
  struct Batch {
    Ids ids;
    double needed_bytes = 0;
  };

  Batch draw() {
    Batch batch{draw_ids(random_, ids_, size_.rows)};
    for (const std::int64_t id : std::set(batch.ids.begin(), batch.ids.end())) {
      if (id % bench_.job.size() == bench_.job.rank()) continue;
      batch.needed_bytes += 2.0 * (size_.width * sizeof(float) + sizeof id);
    }
    return batch;
  }

  const StoreBench& bench_;
  KVStore& store_;
  TableSize size_;
  int ids_;
  std::mt19937_64 random_;
  std::vector<Batch> batches_;
  std::size_t runs_ = 0;
  double needed_bytes_ = 0;
};

}  // namespace

std::size_t measure_rows(const StoreBench& bench, TableSize size, int ids) {
  KVStore store(bench.runtime);
  store.set_optimizer(kAdagrad);
  const std::array<TableSize, 2> sizes{TableSize{size.rows / 10, size.width}, size};
  std::array tables{Batches(bench, store, sizes[0], ids), Batches(bench, store, sizes[1], ids)};
  std::array<std::size_t, 2> wrong{};
  std::vector<Contender> contenders;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    Batches& table = tables[i];
    store.init_rows(table.key(), sizes[i].rows, size.width, {.init = "uniform:1"});
    wrong[i] = check_first_update(bench.job, store, table.key(), sizes[i].rows);
    contenders.push_back({[&table] { table.run(); }, [&table] { table.prepare(); }});
  }
  const std::vector<Score> scores = run_contest(bench.job, contenders, bench.rules);

  for (std::size_t i = 0; i < tables.size(); ++i) {
    const auto [sent, needed] = tables[i].count_bytes();
    const std::optional<double> links = scores[i].link_bytes;
    bench.report.add({
        {"case", "case", "", "rows"},
        {"rows", "rows", "", static_cast<double>(sizes[i].rows), 0, 10},
        {"time_ms", "pull+push", "ms", scores[i].seconds * 1e3, 2, 9},
        {"slowdown", "slowdown", "", scores[i].seconds / scores[0].seconds, 2},
        {"bytes_sent", "sent", "B", sent, 0, 10},
        {"needed_bytes", "rows+ids", "B", needed, 0, 10},
        {"bytes_ratio", "ratio", "", needed > 0 ? std::optional(sent / needed) : std::nullopt, 3},
        {"wrong", "#wrong", "", static_cast<double>(wrong[i]), 0, 6},
        {"link_bytes", links ? "links" : "", "B", links, 0, 10},
    });
  }
  store.close();
  return wrong[0] + wrong[1];
}

Row measure_phase(const Job& job, const char* case_name, const char* phase, double share_bytes,
                  const std::function<void()>& work) {
  reset_peak_resident_bytes();  // if the kernel refuses, the peak is only the higher
  const double start = now_seconds();
  work();
  const double seconds = job.max(now_seconds() - start);
  const double peak = job.max(static_cast<double>(peak_resident_bytes()));
  return {{"case", "case", "", case_name},
          {"phase", "phase", "", phase},
          {"seconds", "time", "s", seconds, 2},
          {"share_mib", "share", "MiB", share_bytes / kMiB},
          {"peak_mib", "peak", "MiB", peak / kMiB}};
}

std::size_t measure_memory(const StoreBench& bench, TableSize size, const std::string& parent) {
  const Job& job = bench.job;
  const ScratchFolder folder(job, parent);
  KVStore store(bench.runtime);
  store.set_optimizer(kAdagrad);
  const double share = 2.0 * size.rows * size.width * sizeof(float) / job.size();

  // Each check moves the same rows, so the second passes only if the load has undone the first.
  std::size_t all_wrong = 0;
  const auto phase = [&](const char* name, bool checks, const std::function<void()>& work) {
    Row row = measure_phase(job, "memory", name, share, work);
    const std::size_t wrong = checks ? check_first_update(job, store, "table", size.rows) : 0;
    all_wrong += wrong;
    row.push_back(
        {"wrong", "#wrong", "", checks ? std::optional<double>(wrong) : std::nullopt, 0, 6});
    bench.report.add(std::move(row));
  };
  phase("build", false, [&] { store.init_rows("table", size.rows, size.width, {"normal:0.01"}); });
  phase("save", true, [&] { store.save(folder.path()); });
  phase("load", true, [&] { store.load(folder.path()); });
  store.close();
  return all_wrong;
}

}  // namespace gradwire::bench
