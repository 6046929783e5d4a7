// Lets one rank collect the sum of the other ranks' residuals from their coordinators.
//
// It asks each which residuals it had at a certain moment, and a rank answers once it has got that
// far. Then chunks go round the ring of ranks, and each adds its own values. So every link carries
// one copy, and no rank holds more than a few chunks, whatever the number of ranks.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "runtime/residuals/table.hpp"
#include "runtime/service.hpp"

namespace gradwire {

/// The residuals of one set, as of this rank's last commit.
struct Collection : Completion {
  /// Let go of these under the coordinator's lock.
  ResidualTable::Arrays own;
  CompressionState others;
};

class ResidualCollector final : public Service {
 public:
  /// Each message starts with this byte, which tells it from the others on `channel`.
  static constexpr std::uint8_t kMark = 1;

  /// `job_ranks` are the group's, and `rank` is a position in them.
  ResidualCollector(ServiceHost& host, Channel channel, const std::vector<int>& job_ranks, int rank,
                    ResidualTable& table)
      : host_(host), channel_(channel), job_ranks_(job_ranks), rank_(rank), table_(table) {}

  /// Without `from_others` it only waits for this rank's own operations.
  std::shared_ptr<Collection> collect(const std::string& prefix, bool from_others);
  /// The set is freed once every rank has closed it, and so can ask for it no more.
  void close(const std::string& prefix);

  /// `body` is what follows the mark.
  void on_message(int source, ConstBytes body) override;
  bool step() override;
  [[nodiscard]] PollHint poll_hint() const override;
  [[nodiscard]] std::optional<TimePoint> waiting_since() const override;
  [[nodiscard]] std::string describe_wait() const override;
  void on_join(bool joined) override { joined_ = joined; }
  void leave() override;
  [[nodiscard]] bool finished() const override { return left_; }
  void fail(const std::exception_ptr& error) override;

 private:
  enum class Kind : std::uint8_t { kQuestion, kAnswer, kChunk, kGone, kClosed };

  struct Question {
    int asker = 0;
    std::uint64_t id = 0;
    std::string prefix;
    Moment moment;

    void write(WireWriter& writer) const;
    static Question read(WireReader& reader, int ranks);
  };
  /// Elements [offset, offset + count) of a residual that has `elements`.
  struct Chunk {
    std::string name;
    std::size_t elements = 0;
    std::size_t offset = 0;

    [[nodiscard]] std::size_t count() const;
    bool operator==(const Chunk&) const = default;
  };
  struct Inquiry {
    Question question;
    std::shared_ptr<Collection> collection;
    TimePoint last_progress;
    bool has_own = false;
    RankSet unanswered{};
    /// The names and sizes that the others have, and that are yet to be sent for.
    std::set<std::pair<std::string, std::size_t>> wanted{};
    std::size_t next_offset = 0;
    std::deque<Chunk> on_their_way{};
  };

  [[nodiscard]] int size() const { return static_cast<int>(job_ranks_.size()); }
  [[nodiscard]] WireWriter message(Kind kind, const Question& question) const;
  void post(int position, WireWriter message);

  bool answer(const Question& question);
  void pass_on(const Question& question, const Chunk& chunk, ConstBytes sum);
  void note_closed(int position, const std::string& prefix);

  bool advance(Inquiry& inquiry);
  void send_for_chunks(Inquiry& inquiry);
  void on_reply(Kind kind, int position, Inquiry& inquiry, WireReader& reader);
  void give_up(Inquiry& inquiry, int position);
  static Chunk read_chunk(WireReader& reader);

  ServiceHost& host_;
  Channel channel_;
  const std::vector<int>& job_ranks_;
  int rank_;
  ResidualTable& table_;

  std::list<Inquiry> inquiries_;
  std::uint64_t next_id_ = 0;
  /// Of other ranks, about moments that this one has not reached.
  std::list<Question> questions_;
  std::map<std::string, RankSet> closed_by_;
  /// Until then more chunks are to be expected.
  TimePoint alert_until_ = TimePoint::min();
  bool joined_ = false;
  bool left_ = false;
};

}  // namespace gradwire
