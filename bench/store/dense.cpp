// Dense keys through the store, beside allreduce.
#include <algorithm>
#include <cmath>
#include <random>

#include "bench/store/cases.hpp"
#include "bench/workload/reference_codec.hpp"
#include "gradwire/store.hpp"

namespace gradwire::bench {
namespace {

TensorView filled(std::size_t count, float value) {
  TensorView tensor = allocate(DType::kFloat32, {static_cast<std::int64_t>(count)});
  std::fill_n(tensor.values<float>().begin(), count, value);
  return tensor;
}

TensorView normal_values(std::size_t count, std::mt19937_64& random) {
  TensorView tensor = filled(count, 0);
  std::normal_distribution<float> normal;
  for (float& value : tensor.values<float>()) value = normal(random);
  return tensor;
}

/// Counts the elements of `got` that are not `factor` times `expected`'s.
std::size_t count_wrong(const TensorView& got, const TensorView& expected, double factor,
                        double tolerance) {
  const auto values = got.values<float>();
  const auto wanted = expected.values<float>();
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double allowed = tolerance * std::abs(factor) * (1 + std::abs(wanted[i]));
    wrong += std::abs(values[i] - factor * wanted[i]) <= allowed ? 0 : 1;
  }
  return wrong;
}

void add_row(const StoreBench& bench, Row row, const std::vector<Score>& scores,
             std::optional<double> wrong) {
  const Score& store = scores[0];
  const Score& allreduce = scores[1];
  row.insert(row.end(),
             {{"time_ms", "store", "ms", store.seconds * 1e3, 2},
              {"allreduce_time_ms", "allreduce", "ms", allreduce.seconds * 1e3, 2, 9},
              {"speed_ratio", "speed", "ratio", allreduce.seconds / store.seconds, 3},
              {"wrong", "#wrong", "", wrong, 0, 6},
              {"cpu_percent", "cpu", "%", store.cores * 100, 0, 4},
              {"link_bytes", store.link_bytes ? "links" : "", "B", store.link_bytes, 0, 10},
              {"allreduce_link_bytes", "", "", allreduce.link_bytes},
              {"min_time_ms", "", "", store.min_seconds * 1e3},
              {"max_time_ms", "", "", store.max_seconds * 1e3}});
  bench.report.add(std::move(row));
}

}  // namespace

std::size_t measure_dense(const StoreBench& bench, std::size_t bytes) {
  const std::size_t count = bytes / sizeof(float);
  std::mt19937_64 random(bench.job.rank());
  const TensorView gradient = normal_values(count, random);
  const TensorView pulled = filled(count, NAN);
  const TensorView reduced = filled(count, NAN);
  KVStore store(bench.runtime);
  store.init("dense", gradient);
  store.set_gradient_compression(bench.compression);

  const ReduceOptions options{.name = "dense", .out = reduced, .compression = bench.compression};
  const std::vector<Score> scores =
      run_contest(bench.job,
                  {{.run = [&] { store.pushpull("dense", gradient, {.out = pulled}); },
                    .prepare = [&] { std::fill_n(pulled.values<float>().begin(), count, NAN); }},
                   {.run = [&] { bench.runtime.allreduce(gradient, options); }}},
                  bench.rules);
  store.close();

  // Both have run equally often, so their residuals are equal too. Only allreduce rounds its sum.
  const CodecKind codec = bench.compression.kind;
  const double tolerance = codec == CodecKind::kFp16 || codec == CodecKind::kBf16
                               ? 1e-2
                               : 1e-5 + rounding_of_sums(bench.compression, bench.job.size());
  const double wrong = bench.job.sum(count_wrong(pulled, reduced, 1, tolerance));
  add_row(bench, {{"case", "case", "", "dense"}, {"bytes", "size", "B", double(bytes), 0, 10}},
          scores, wrong);
  return static_cast<std::size_t>(wrong);
}

std::size_t measure_replay(const StoreBench& bench, const ReplayOptions::NamedModel& named,
                           bool overlap) {
  constexpr double kRate = 0.01;
  constexpr double kMomentum = 0.9;
  const Model& model = named.model;
  const double share = 1.0 / bench.job.size();
  KVStore store(bench.runtime);
  store.set_optimizer({.lr = kRate, .momentum = kMomentum, .rescale_grad = share});
  store.set_gradient_compression(bench.compression);
  std::mt19937_64 random(bench.job.rank());
  std::vector<TensorView> gradients;
  std::vector<TensorView> weights;
  for (const Layer& layer : model) {
    gradients.push_back(normal_values(layer.elements, random));
    store.init(layer.name, weights.emplace_back(filled(layer.elements, 0)));
  }

  const Exchange through_store = [&](std::size_t i) {
    return store.pushpull_async(model[i].name, gradients[i],
                                {.priority = -static_cast<int>(i), .out = weights[i]});
  };
  // The gradients never change, so each weight is this multiple of its gradient's sum.
  double velocity = 0;
  double factor = 0;
  const auto store_step = [&] {
    replay_step(model, through_store, overlap);
    velocity = kMomentum * velocity + share;
    factor -= kRate * velocity;
  };
  AllreduceExchange layers(bench.job, bench.runtime, model, bench.compression);
  const auto allreduce_step = [&, send = layers.exchange()] { replay_step(model, send, overlap); };
  const std::vector<Score> scores =
      run_contest(bench.job, {{.run = store_step}, {.run = allreduce_step}}, bench.rules);
  store.close();
  bench.runtime.release_compression_state();

  std::optional<double> wrong;
  if (!bench.compression.enabled()) {
    std::size_t mine = 0;
    for (std::size_t i = 0; i < model.size(); ++i) {
      bench.job.sum_each(gradients[i].values<float>());
      mine += count_wrong(weights[i], gradients[i], factor, 1e-4);
    }
    wrong = bench.job.sum(static_cast<double>(mine));
  }
  add_row(bench, {{"case", "case", "", "replay"}, {"profile", "profile", "", named.name, 0, 10}},
          scores, wrong);
  return static_cast<std::size_t>(wrong.value_or(0));
}

}  // namespace gradwire::bench
