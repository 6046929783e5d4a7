// The public API with GPU tensors on real ranks, with a real GPU or the double.

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <numeric>

#include "gradwire/gradwire.hpp"
#include "test/device/trainer.hpp"
#include "test/support/norms.hpp"

namespace gradwire::test {
namespace {

using gpu::Queue;

class GpuJob : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_GPU(); }

  Runtime& start(Options options = {}) {
    options.timeout_seconds = 120;
    runtime_ = std::make_unique<Runtime>(options);
    const int index = runtime_->local_rank() % gpu::cuda_status().devices;
    trainer_ = std::make_unique<Trainer>(gpu::open_cuda(index), index);
    return *runtime_;
  }

  Trainer& trainer() { return *trainer_; }

  /// Multiples of a quarter, which differ by rank, step and position.
  TensorView gradient(const Shape& shape, int step) {
    TensorView tensor = allocate(DType::kFloat32, shape);
    std::mt19937 random(100 * step + runtime_->rank());
    for (float& value : tensor.values<float>())
      value = static_cast<float>(random() % 15) / 4 - 1.75F;
    return tensor;
  }

  void expect_same(const TensorView& on_gpu, const TensorView& on_host) {
    EXPECT_EQ(on_gpu.device.kind, DeviceKind::kCuda);
    EXPECT_EQ(difference(trainer().read(on_gpu), on_host), "");
  }

 private:
  std::unique_ptr<Trainer> trainer_;
  std::unique_ptr<Runtime> runtime_;
};

TEST_F(GpuJob, ASendWaitsForItsStreamAndEitherEndMayBeOnTheHost) {
  Runtime& runtime = start();
  const int next = (runtime.rank() + 1) % runtime.size();
  const int before = (runtime.rank() + runtime.size() - 1) % runtime.size();
  const Shape shape{300, 70};
  const TensorView on_gpu = trainer().compute(gradient(shape, 0));
  const TensorView on_host = gradient(shape, 0);
  const std::vector<Handle> handles = {
      runtime.recv_async(on_gpu, before), runtime.recv_async(on_host, before),
      runtime.send_async(trainer().compute(gradient(shape, 1)), next),
      runtime.send_async(trainer().compute(gradient(shape, 1)), next)};
  for (const Handle& handle : handles) handle.wait();
  expect_same(on_gpu, on_host);
  for (int root = 0; root < runtime.size(); ++root) {
    const TensorView sent = runtime.broadcast(gradient(shape, 1), root);
    if (root == before) expect_same(on_gpu, sent);
  }
}

TEST_F(GpuJob, AfterACollectiveASendTakesItsRouteAndAStreamCanWaitForIt) {
  Runtime& runtime = start();
  const int next = (runtime.rank() + 1) % runtime.size();
  const int before = (runtime.rank() + runtime.size() - 1) % runtime.size();
  const Shape shape{300, 70};
  const TensorView all = runtime.allgather(trainer().compute(gradient(shape, 1)));
  const Handle received = runtime.recv_async(trainer().compute(gradient(shape, 0)), before);
  const Handle sent = runtime.send_async(trainer().compute(gradient(shape, 1)), next);
  gpu::Stream consumer = trainer().context().stream(Queue::kIn);
  const TensorView got = trainer().read(received.wait_on(consumer), consumer);
  EXPECT_EQ(received.sender(), before);
  const TensorView expected = trainer().read(all);
  EXPECT_THAT(got.values<float>(), testing::ElementsAreArray(expected.values<float>().subspan(
                                       before * got.count(), got.count())));
  sent.wait();
}

class GpuCollectives : public GpuJob, public testing::WithParamInterface<Options> {};
INSTANTIATE_TEST_SUITE_P(Routes, GpuCollectives,
                         testing::Values(Options{}, Options{.slice_bytes = 20000},
                                         Options{.gpu_route = "staged"}),
                         [](const auto& given) { return std::to_string(given.index); });

TEST_P(GpuCollectives, GiveTheReferenceBitsToAStreamThatWaits) {
  Runtime& runtime = start(GetParam());
  CaseMaker maker(std::vector(runtime.size(), 0), 5, 60000, /*exact_sums=*/true);
  std::mt19937 random(runtime.rank());
  for (int step = 0; step < 4; ++step) {
    std::vector<Case> cases;
    std::vector<Handle> handles;
    for (int i = 0; i < 12; ++i) {
      Case& made = cases.emplace_back(maker.make(std::to_string(i), runtime.size()));
      trainer().move(made.calls[runtime.rank()], random);
      handles.push_back(start_case(runtime, made));
    }
    gpu::Stream consumer = trainer().context().stream(Queue::kIn);
    for (std::size_t i = 0; i < cases.size(); ++i) {
      const TensorView result = trainer().read(handles[i].wait_on(consumer), consumer);
      EXPECT_EQ(difference(result, cases[i].calls[runtime.rank()].expected), "")
          << cases[i].description;
      handles[i].wait();
    }
  }
}

TEST_P(GpuCollectives, ANormOfTensorsOnTheGpuAndTheHostReachesAStreamOrTheHost) {
  Runtime& runtime = start(GetParam());
  CaseMaker maker(std::vector(runtime.size(), 0), 6, 60000, /*exact_sums=*/true);
  std::mt19937 random(runtime.rank());
  gpu::Stream consumer = trainer().context().stream(Queue::kWire);
  const std::vector<std::string> names = {"host", "1", "2", "3", "4", "5", "6", "7"};
  for (int step = 0; step < 4; ++step) {
    std::vector<std::pair<Case, Handle>> members;
    long double squares = 0;
    for (const std::string& name : names) {
      Case made = make_member(maker, name, runtime.size());
      squares += squares_in(made.calls[0].expected);
      if (name != "host") trainer().move(made.calls[runtime.rank()], random);
      members.emplace_back(made, start_case(runtime, made));
    }
    const TensorView out = trainer().context().allocate(DType::kFloat64, {}, consumer);
    const Handle norm = runtime.squared_norm_async(names, "on the GPU", out);
    const double on_gpu = trainer().read(norm.wait_on(consumer), consumer).values<double>()[0];
    expect_norm(on_gpu, squares);
    EXPECT_EQ(runtime.squared_norm(names), on_gpu);
    for (const auto& [made, handle] : members) handle.wait();
  }
}

// More tiles than there are partial sums, so that a team takes several.
TEST_F(GpuJob, TheNormOfALargeTensorCountsEveryElementOnce) {
  Runtime& runtime = start();
  const Handle sum = runtime.allreduce_async(trainer().compute(gradient({2'200'003}, 0)),
                                             {.name = "w", .in_norm = true});
  const double squares = runtime.squared_norm({"w"});
  EXPECT_EQ(squares, squares_in(trainer().read(sum.wait())));
}

TEST_F(GpuJob, ASketchOnTheGpuHasTheHostsBits) {
  const Runtime& runtime = start();
  std::vector<float> on_host(kSketchSize);
  const TensorView on_gpu = trainer().compute(view(on_host));
  std::mt19937 random(7);
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (const std::int64_t count : {0, 5, 30'001}) {
      const TensorView tensor = allocate(dtype, {count});
      for (std::size_t i = 0; i < tensor.count(); ++i) {
        store_float(std::normal_distribution<float>()(random), dtype,
                    static_cast<std::byte*>(tensor.data), i);
      }
      const std::uint64_t seed = random();
      runtime.add_to_sketch(view(on_host), tensor, seed);
      runtime.add_to_sketch(on_gpu, trainer().compute(tensor, Queue::kOut), seed);
    }
  }
  EXPECT_GT(squares_in(view(on_host)), 80'000);
  EXPECT_EQ(difference(trainer().read(on_gpu, on_gpu.stream), view(on_host)), "");
}

TEST_F(GpuJob, ResidualsOnTheGpuAreSavedAndRestoredLikeTheHosts) {
  Runtime& runtime = start();
  const Compression codec = Compression::parse("topk:0.1");
  for (int step = 0; step < 4; ++step) {
    const TensorView values = gradient({5000}, step);
    expect_same(runtime.allreduce(trainer().compute(values), {.name = "gpu", .compression = codec}),
                runtime.allreduce(values, {.name = "host", .compression = codec}));
    const CompressionState state = runtime.compression_state();
    EXPECT_EQ(state.at("gpu"), state.at("host"));
    if (step != 1) continue;
    runtime.release_compression_state();
    runtime.load_compression_state(state);
  }
}

TEST_F(GpuJob, TentativeResidualsOnTheGpuFollowTheStepsLikeTheHosts) {
  Runtime& runtime = start();
  for (const char* spec : {"topk:0.1", "2bit:1", "int4"}) {
    // Two sets with one name in each, since the name picks the owners, who round again.
    ResidualSet gpu(runtime, "gpu");
    ResidualSet host(runtime, "host");
    const auto reduce = [&](const TensorView& values, const ResidualSet& set) {
      return runtime.allreduce(
          values, {.name = set.prefix() + "w", .compression = Compression::parse(spec)});
    };
    for (int step = 0; step < 5; ++step) {
      const TensorView values = gradient({20000}, step);
      const TensorView on_gpu = reduce(trainer().compute(values), gpu);
      expect_same(on_gpu, reduce(values, host));
      if (step == 2) continue;
      std::vector<SavedResiduals> saved;
      for (ResidualSet* set : {&gpu, &host}) {
        step == 1 ? set->drop() : set->commit(step == 3 ? 1 : 0.3);
        saved.push_back(set->save());
        if (step == 3) set->load(saved.back());
      }
      EXPECT_EQ(saved[0].own.at("w"), saved[1].own.at("w"));
      EXPECT_EQ(saved[0].others, saved[1].others);
    }
  }
}

TEST_F(GpuJob, TheStoreGivesTheHostsResultsThroughEveryCodecAndACheckpoint) {
  Runtime& runtime = start();
  std::vector<std::int64_t> id{getpid()};
  const auto folder =
      std::filesystem::temp_directory_path() /
      ("gradwire-gpu-" + std::to_string(runtime.broadcast(view(id), 0).values<std::int64_t>()[0]));
  KVStore store(runtime);
  const Shape shape{300, 301};
  store.init("gpu", trainer().compute(gradient(shape, 0)));
  store.init("host", gradient(shape, 0));
  store.set_optimizer(Optimizer::parse(R"({"type": "sgd", "lr": 0.1})"));
  int step = 0;
  for (const char* spec :
       {"none", "2bit:0.75", "2bit:0.75", "topk:0.05", "threshold:1.5", "int2", "bf16"}) {
    SCOPED_TRACE(spec);
    store.set_gradient_compression(Compression::parse(spec));
    TensorView values = gradient(shape, ++step);
    if (step % 2 == 0) values.strides = {1, shape[0]};
    expect_same(store.pushpull("gpu", trainer().compute(values)), store.pushpull("host", values));
    if (step == 2) store.save(folder);
    if (step == 4) store.load(folder);
    store.push("gpu", trainer().compute(values));
    store.push("host", values);
    expect_same(store.pull("gpu", {.out = trainer().compute(values)}), store.pull("host"));
  }
  store.close();
  runtime.barrier();
  if (runtime.rank() == 0) std::filesystem::remove_all(folder);
}

TEST_F(GpuJob, RowsArePulledToAndPushedFromTheGpu) {
  Runtime& runtime = start();
  KVStore store(runtime);
  for (const char* key : {"gpu", "host"}) store.init_rows(key, 1000, 8, {.init = "normal:1"});
  store.set_optimizer(Optimizer::parse(R"({"type": "adagrad", "lr": 0.1})"));
  std::vector<std::int64_t> ids{999, 3, 500 + runtime.rank(), 3};
  const TensorView rows = gradient({4, 8}, 0);
  store.row_sparse_push("gpu", trainer().compute(view(ids)), trainer().compute(rows));
  store.row_sparse_push("host", view(ids), rows);
  const PendingRows pending = store.row_sparse_pull_async("gpu", trainer().compute(view(ids)));
  gpu::Stream consumer = trainer().context().stream(Queue::kIn);
  const Rows on_gpu{pending.ids, trainer().read(pending.rows.wait_on(consumer), consumer)};
  const Rows on_host = store.row_sparse_pull("host", view(ids));
  expect_same(on_gpu.ids, on_host.ids);
  EXPECT_EQ(difference(on_gpu.rows, on_host.rows), "");
  expect_same(pending.rows.wait(), on_host.rows);
  store.close();
}

}  // namespace
}  // namespace gradwire::test
