// The parameter server: dense keys and replays beside allreduce, and tables' speed and memory.
#include <fmt/core.h>

#include <array>

#include "bench/commands/command.hpp"
#include "bench/store/cases.hpp"
#include "common/text.hpp"
#include "gradwire/error.hpp"

namespace gradwire::bench {
namespace {

enum class Case : std::uint8_t { kDense, kReplay, kRows, kMemory, kUnbounded, kGrowth, kAll };
constexpr std::array<std::string_view, 7> kCaseNames{"dense",     "replay", "rows", "memory",
                                                     "unbounded", "growth", "all"};

class StoreCommand final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.custom("case", "dense, replay, rows, memory, unbounded, growth or all", "all",
                 [this](const auto& text) {
                   case_ = static_cast<Case>(parse_choice("case", text, kCaseNames));
                 });
    flags.bytes("bytes,b", "dense: the size of the key", bytes_);
    flags.integer("rows", "tables: the rows of the table", table_.rows, 10);
    flags.integer("width", "tables: the float32 values in a row", table_.width, 1);
    flags.integer("ids", "tables: the random ids in each rank's batch", ids_, 1);
    flags.text("folder", "memory, growth: a shared folder with room for the checkpoint", folder_);
    flags.compression(compression_);
    replay_.declare(flags);
  }

  void prepare(const Job& /*job*/) override {
    if (bytes_ % sizeof(float) != 0) throw InvalidArgument("--bytes must be a multiple of 4");
    if (compression_.enabled() && case_ != Case::kDense && case_ != Case::kReplay) {
      throw InvalidArgument("--compression applies to --case dense and --case replay");
    }
    if (runs(Case::kReplay)) models_ = replay_.load();
  }

  std::size_t run(const Job& job, Report& report) override {
    Runtime runtime;
    report.describe(runtime.info());
    report.note(fmt::format("compression {}; medians of {} samples", to_string(compression_),
                            replay_.rules.samples));
    const auto in_batches_of = [&](int batch) {
      const Rules rules{replay_.rules.samples, replay_.rules.warmups, batch};
      return StoreBench{job, runtime, report, rules, compression_};
    };
    std::size_t wrong = 0;
    // First, while the process holds nothing that another case has left behind.
    if (runs(Case::kMemory)) wrong += measure_memory(in_batches_of(1), table_, folder_);
    if (runs(Case::kGrowth)) wrong += measure_growth(in_batches_of(1), table_, ids_, folder_);
    if (runs(Case::kDense)) wrong += measure_dense(in_batches_of(0), bytes_);
    for (const auto& model : models_) {
      wrong += measure_replay(in_batches_of(replay_.rules.batch), model, !replay_.no_overlap);
    }
    if (runs(Case::kRows)) wrong += measure_rows(in_batches_of(kBatchesInASample), table_, ids_);
    if (runs(Case::kUnbounded)) {
      wrong += measure_unbounded(in_batches_of(kBatchesInASample), table_, ids_);
    }
    return wrong;
  }

 private:
  /// A push is applied while the next batch is drawn, so only a run of batches includes its cost.
  static constexpr int kBatchesInASample = 30;

  [[nodiscard]] bool runs(Case wanted) const { return case_ == wanted || case_ == Case::kAll; }

  Case case_ = Case::kAll;
  std::size_t bytes_ = std::size_t{64} << 20;
  TableSize table_;
  int ids_ = 4096;
  std::string folder_ = ".";
  Compression compression_;
  ReplayOptions replay_;
  std::vector<ReplayOptions::NamedModel> models_;
};

}  // namespace

std::unique_ptr<Command> make_store_command() { return std::make_unique<StoreCommand>(); }

}  // namespace gradwire::bench
