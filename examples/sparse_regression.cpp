// Linear regression on a million features, of which a sample has a few. The weights live in the
// store: a worker pulls those of its batch and pushes their gradients, and the shards run Adagrad.
//
//   mpirun -n 2 --bind-to none build/bin/example-sparse-regression
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <gradwire/gradwire.hpp>
#include <random>
#include <vector>

namespace {

constexpr std::int64_t kFeatures = 1'000'000;
constexpr std::size_t kFeaturesPerSample = 8;
constexpr std::size_t kBatch = 256;
constexpr int kSteps = 1000;

/// Sample s has the features ids[s * kFeaturesPerSample...], with those values.
struct Batch {
  std::vector<std::int64_t> ids;
  std::vector<float> values;
  std::vector<float> targets;
};

float true_weight(std::int64_t feature) { return std::sin(static_cast<float>(feature)); }

/// Made-up data in which, as with words or clicks, a few features are common and most are rare.
Batch draw_batch(std::mt19937& random) {
  std::lognormal_distribution<double> popularity(5, 2);
  std::normal_distribution<float> normal;
  Batch batch;
  for (std::size_t sample = 0; sample < kBatch; ++sample) {
    float target = 0.1F * normal(random);
    for (std::size_t i = 0; i < kFeaturesPerSample; ++i) {
      batch.ids.push_back(static_cast<std::int64_t>(std::fmod(popularity(random), kFeatures)));
      batch.values.push_back(normal(random));
      target += true_weight(batch.ids.back()) * batch.values.back();
    }
    batch.targets.push_back(target);
  }
  return batch;
}

/// Returns the batch's mean squared error.
float train_on(gradwire::KVStore& store, const Batch& batch) {
  const gradwire::Rows pulled = store.row_sparse_pull("weights", gradwire::view(batch.ids));
  const auto ids = pulled.ids.values<std::int64_t>();
  const auto weights = pulled.rows.values<float>();

  std::vector<float> errors = batch.targets;
  for (std::size_t i = 0; i < batch.ids.size(); ++i) {
    const auto row = std::lower_bound(ids.begin(), ids.end(), batch.ids[i]) - ids.begin();
    errors[i / kFeaturesPerSample] -= weights[row] * batch.values[i];
  }
  // A gradient for every use of a feature: the store sums the repeats.
  std::vector<float> gradients(batch.ids.size());
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    gradients[i] = -2 * errors[i / kFeaturesPerSample] * batch.values[i] / kBatch;
  }
  store.row_sparse_push("weights", gradwire::view(batch.ids),
                        gradwire::reshape(gradwire::view(gradients), {std::ssize(gradients), 1}));

  float loss = 0;
  for (const float error : errors) loss += error * error / kBatch;
  return loss;
}

}  // namespace

int main() try {
  gradwire::Runtime runtime;
  gradwire::KVStore store(runtime);
  store.init_rows("weights", kFeatures, 1);
  store.set_optimizer({
      .kind = gradwire::OptimizerKind::kAdagrad,
      .lr = 0.5,
      .rescale_grad = 1.0 / runtime.size(),
      .schedule = {.kind = gradwire::ScheduleKind::kCosine, .decay_steps = kSteps, .end_lr = 0.1},
  });

  std::mt19937 random(runtime.rank());
  for (int step = 0; step <= kSteps; ++step) {
    const float loss = train_on(store, draw_batch(random));
    if (runtime.rank() == 0 && step % 200 == 0) {
      std::printf("step %4d: mean squared error %.3f, rate %.3f\n", step, loss,
                  store.learning_rate("weights"));
    }
  }
  store.close();
} catch (const gradwire::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
