// What users spell: settings, codecs, optimizers and initializers. Damaged text is refused with
// InvalidArgument, or means something that is in range and reads back the same.

#include <gtest/gtest.h>

#include "compression/codec.hpp"
#include "gradwire/error.hpp"
#include "runtime/settings.hpp"
#include "runtime/store/model/optimizer.hpp"
#include "runtime/store/model/row_init.hpp"
#include "runtime/store/model/schedule.hpp"
#include "test/fuzz/mutator.hpp"

namespace gradwire::test {
namespace {

using Texts = std::vector<std::string>;

template <class Parse>
auto unless_refused(Parse parse) -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

TEST(Fuzz, Settings) {
  const Texts valid{"GRADWIRE_SLICE_BYTES=1.5MiB",  "GRADWIRE_FUSION_BYTES=64k",
                    "GRADWIRE_WINDOW_BYTES=auto",   "GRADWIRE_SCHEDULE=fifo",
                    "GRADWIRE_ALGORITHM=mpi",       "GRADWIRE_SHARED_MEMORY=off",
                    "GRADWIRE_TIMEOUT_SECONDS=2.5", "GRADWIRE_STALL_WARNING_SECONDS=1e3",
                    "GRADWIRE_TIMELINE=trace.json", "GRADWIRE_LOG_LEVEL=warn",
                    "HOROVOD_TIMELINE=trace.json"};
  fuzz(30'000, [&](Mutator& mutator) {
    const std::string entry = mutator.pick(valid);
    const std::size_t kept = mutator.below(8) == 0 ? 0 : entry.find('=') + 1;
    const std::string damaged =
        entry.substr(0, kept) + mutator.damage_text(entry.substr(kept), {"K", "GiB", "t", "auto"});
    Texts warnings;
    const auto texts = unless_refused([&] { return read_settings({}, {damaged}, warnings); });
    if (!texts) return false;

    const Settings settings = to_settings(reconcile_settings({*texts, {}}, 1));
    EXPECT_GE(settings.pace.slice_bytes.value_or(64), 64) << damaged;
    EXPECT_LE(settings.pace.slice_bytes.value_or(64), 256 << 20) << damaged;
    EXPECT_GE(std::min(settings.timeout, settings.stall_warning), Duration::zero()) << damaged;
    Options again;
    for (const auto& [name, value] : *texts) again.set(name, value);
    EXPECT_EQ(read_settings(again, {}, warnings), *texts) << damaged;
    return true;
  });
}

TEST(Fuzz, CodecSpecs) {
  const Texts valid{"none",     "fp16",           "bf16",      "2bit",
                    "2bit:0.5", "threshold:1e-3", "topk:0.01", "TopK:1, error_feedback=false"};
  fuzz(30'000, [&](Mutator& mutator) {
    const std::string spec = mutator.damage_text(mutator.pick(valid), valid);
    const auto compression = unless_refused([&] { return Compression::parse(spec); });
    if (!compression) return false;

    EXPECT_EQ(Compression::parse(to_string(*compression)), *compression) << spec;
    if (!compression->enabled()) return true;
    const std::array<float, 5> values{1, -2, 0, 1e30F, 1e-30F};
    const auto codec = make_codec(*compression);
    std::vector<std::byte> block(codec->max_block_bytes(values.size(), 1));
    const Gradient gradient{std::as_bytes(std::span(values)).data(), DType::kFloat32, 5};
    EXPECT_LE(codec->start(gradient)->encode(0, values.size(), block), block.size()) << spec;
    return true;
  });
}

TEST(Fuzz, OptimizerOptions) {
  const Texts valid{
      R"({"type":"sgd","lr":0.1,"momentum":0.9,"nesterov":true,"clip_norm":1})",
      R"({"type":"adamw","betas":[0.9,0.99],"schedule":{"type":"cosine","decay_steps":100}})",
      R"({"type":"sgd","schedule":{"type":"polynomial","decay_steps":1,"cycle":true,"power":2}})",
      R"({"type":"adagrad","schedule":{"type":"piecewise","boundaries":[3],"values":[1,0.5]}})",
      R"({"type":"adam","schedule":{"type":"exponential","decay_steps":2,"decay_rate":0.5,
          "warmup_steps":4}})"};
  fuzz(20'000, [&](Mutator& mutator) {
    const std::string json = mutator.damage_text(mutator.pick(valid));
    const auto optimizer = unless_refused([&] { return store::resolve(Optimizer::parse(json)); });
    if (!optimizer) return false;

    EXPECT_EQ(store::resolve(Optimizer::parse(to_string(*optimizer))), *optimizer) << json;
    for (const std::int64_t round : {0, 5, 1000}) {
      EXPECT_GE(store::scheduled_rate(optimizer->schedule, *optimizer->lr, round), 0) << json;
    }
    return true;
  });
}

TEST(Fuzz, RowInitializers) {
  const Texts valid{"zeros", "normal:0.01", "uniform:1"};
  fuzz(10'000, [&](Mutator& mutator) {
    const std::string spec = mutator.damage_text(mutator.pick(valid), valid);
    const auto initializer = unless_refused([&] { return store::RowInitializer(spec, 0); });
    if (!initializer) return false;

    std::array<float, 16> row{};
    initializer->fill(0, row.size(), DType::kFloat32,
                      std::as_writable_bytes(std::span(row)).data());
    for (const float value : row) EXPECT_TRUE(std::isfinite(value)) << spec;
    return true;
  });
}

}  // namespace
}  // namespace gradwire::test
