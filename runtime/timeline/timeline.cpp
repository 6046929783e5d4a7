#include "runtime/timeline/timeline.hpp"

#include <algorithm>
#include <utility>

#include "runtime/timeline/trace_file.hpp"

namespace gradwire {
namespace {

using namespace std::chrono_literals;

constexpr int kClockQuestions = 8;
constexpr Duration kSendEvery = 200ms;
constexpr std::size_t kBatchBytes = 16384;

}  // namespace

Timeline::Timeline(ServiceHost& host, Channel channel, std::shared_ptr<TraceFile> file, Clock clock,
                   Log log)
    : host_(host),
      channel_(channel),
      file_(std::move(file)),
      clock_(std::move(clock)),
      log_(std::move(log)),
      started_(host.now()),
      questions_left_(host.rank() == 0 ? 0 : kClockQuestions),
      clock_offset_(-started_.time_since_epoch()),
      sent_at_(started_) {
  if (questions_left_ > 0) ask_time();
}

WireWriter Timeline::start_message(Kind kind) const {
  WireWriter message = ServiceHost::message(channel_);
  message.choice(kind);
  return message;
}

void Timeline::ask_time() {
  asked_at_ = now();
  host_.post(0, start_message(Kind::kAskTime));
}

// The quickest answer is the one whose way there and way back can differ least.
void Timeline::hear_time(Duration on_rank_zero) {
  const Duration round_trip = now() - asked_at_;
  if (round_trip < best_round_trip_) {
    best_round_trip_ = round_trip;
    clock_offset_ = on_rank_zero - (asked_at_ + round_trip / 2).time_since_epoch();
  }
  if (--questions_left_ > 0) ask_time();
}

void Timeline::record(std::string_view name, std::string_view detail, TimePoint begin,
                      std::initializer_list<Stage> stages) {
  records_.text(name);
  records_.text(detail);
  records_.signed_number(begin.time_since_epoch().count());
  records_.number(std::count_if(stages.begin(), stages.end(),
                                [](const Stage& stage) { return stage.begin != kNever; }));
  TimePoint latest = begin;
  for (const Stage& stage : stages) {
    if (stage.begin == kNever) continue;
    latest = std::max(latest, stage.begin);
    records_.text(stage.name);
    records_.signed_number((latest - begin).count());
  }
  records_.signed_number((std::max(latest, now()) - begin).count());
}

void Timeline::write_records(int rank, Duration clock_offset, WireReader records) {
  if (!file_) return;
  TraceFile::Batch batch{rank, {records.rest().begin(), records.rest().end()}};
  std::vector<TraceFile::Event>& events = batch.events;
  for (records = WireReader(batch.bytes); !records.rest().empty();) {
    const std::uint64_t track = ++tracks_;
    const std::string_view name = records.text();
    const std::string_view detail = records.text();
    const Duration begin = Duration(records.signed_number()) + clock_offset;
    events.push_back({true, track, begin, name, detail});
    std::string_view open_stage;
    for (std::size_t stages = records.length(); stages > 0; --stages) {
      const std::string_view stage = records.text();
      const Duration at = begin + Duration(records.signed_number());
      if (!open_stage.empty()) events.push_back({false, track, at, open_stage});
      events.push_back({true, track, at, open_stage = stage});
    }
    const Duration end = begin + Duration(records.signed_number());
    if (!open_stage.empty()) events.push_back({false, track, end, open_stage});
    events.push_back({false, track, end, name});
  }
  file_->add(std::move(batch));
}

void Timeline::send_records(Kind kind) {
  WireWriter message = start_message(kind);
  message.signed_number(clock_offset_.count());
  message.raw(std::exchange(records_, WireWriter()).bytes());
  host_.post(0, std::move(message));
  sent_at_ = host_.now();
}

void Timeline::on_message(int source, ConstBytes body) {
  WireReader reader(body);
  const Kind kind = reader.choice(Kind::kLastRecords);
  if (kind == Kind::kAskTime) {
    WireWriter answer = start_message(Kind::kTellTime);
    answer.signed_number((now() - started_).count());
    return host_.post(source, std::move(answer));
  }
  const Duration time(reader.signed_number());
  if (kind == Kind::kTellTime) return hear_time(time);
  write_records(source, time, reader);
  if (kind == Kind::kLastRecords) ++ranks_done_;
}

bool Timeline::step() {
  if (file_) file_->poll();
  if (file_ && file_->failed() && file_->idle()) {
    log_(Severity::kError,
         "cannot write the timeline any more, so it ends here: is the disk full?");
    file_.reset();
  }
  if (questions_left_ > 0 || sent_last_) return false;
  const std::size_t bytes = records_.bytes().size();
  const bool due = bytes >= kBatchBytes || (bytes > 0 && host_.now() - sent_at_ >= kSendEvery);
  if (!due && !leaving_) return false;
  send_records(leaving_ ? Kind::kLastRecords : Kind::kRecords);
  sent_last_ = leaving_;
  return true;
}

PollHint Timeline::poll_hint() const {
  const bool setting_clocks = host_.rank() == 0 ? host_.now() - started_ < 1s : questions_left_ > 0;
  return {setting_clocks || leaving_ ? PollHint::kWaiting : PollHint::kIdle};
}

bool Timeline::finished() const {
  if (host_.rank() != 0) return sent_last_;
  return ranks_done_ == host_.shape().ranks && (!file_ || file_->idle());
}

void Timeline::fail(const std::exception_ptr& /*error*/) {
  if (host_.rank() == 0) {
    write_records(0, clock_offset_, WireReader(records_.bytes()));
    if (file_) file_->drain();  // the process may exit at any moment
    return;
  }
  // They get in if rank 0 has not failed yet, which it learns of only after this message.
  if (!sent_last_) send_records(Kind::kRecords);
}

}  // namespace gradwire
