// Collects what happened to each tensor on each rank into one trace. Ranks send their records to
// rank 0 in batches, after setting their clocks by its clock.
#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <string_view>

#include "runtime/log.hpp"
#include "runtime/service.hpp"

namespace gradwire {

class TraceFile;

class Timeline final : public Service {
 public:
  /// The clock that the coordinator's times come from. Encoding begins and ends within one step.
  using Clock = std::function<TimePoint()>;
  static constexpr TimePoint kNever = TimePoint::max();

  /// A stage lasts until the next one begins. One that begins at kNever is left out.
  struct Stage {
    std::string_view name;
    TimePoint begin;
  };

  /// Rank 0, and only it, has the `file`.
  Timeline(ServiceHost& host, Channel channel, std::shared_ptr<TraceFile> file, Clock clock,
           Log log);

  [[nodiscard]] TimePoint now() const { return clock_(); }

  /// Records a span that ends now.
  void record(std::string_view name, std::string_view detail, TimePoint begin,
              std::initializer_list<Stage> stages = {});

  void on_message(int source, ConstBytes body) override;
  bool step() override;
  [[nodiscard]] PollHint poll_hint() const override;
  /// The job's lane notices a rank that stops, so a timeline never reports a wait of its own.
  [[nodiscard]] std::optional<TimePoint> waiting_since() const override { return std::nullopt; }
  [[nodiscard]] std::string describe_wait() const override { return {}; }
  void leave() override { leaving_ = true; }
  [[nodiscard]] bool finished() const override;
  void fail(const std::exception_ptr& error) override;

 private:
  enum class Kind : std::uint8_t { kAskTime, kTellTime, kRecords, kLastRecords };

  [[nodiscard]] WireWriter start_message(Kind kind) const;
  void ask_time();
  void hear_time(Duration on_rank_zero);
  void send_records(Kind kind);
  void write_records(int rank, Duration clock_offset, WireReader records);

  ServiceHost& host_;
  Channel channel_;
  std::shared_ptr<TraceFile> file_;
  Clock clock_;
  Log log_;
  TimePoint started_;

  int questions_left_;
  TimePoint asked_at_{};
  Duration best_round_trip_ = Duration::max();
  /// What to add to this rank's times to count them from the start of rank 0's trace.
  Duration clock_offset_;

  WireWriter records_;
  TimePoint sent_at_;
  bool leaving_ = false;
  bool sent_last_ = false;
  int ranks_done_ = 0;
  std::uint64_t tracks_ = 0;
};

}  // namespace gradwire
