#include "test/device/fake_nccl.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "collectives/reduce/reduce.hpp"
#include "gradwire/error.hpp"
#include "test/device/fake_gpus.hpp"

namespace gradwire::test {

using gpu::NcclCall;
using Calls = std::vector<NcclCall>;

namespace {

std::size_t bytes_of(const NcclCall& call) { return call.count * size_of(call.dtype); }

bool is_collective(const NcclCall& call) { return call.kind < NcclCall::kSend; }

/// `calls` has each rank's.
void carry_out(const Calls& calls) {
  const NcclCall& first = calls[0];
  const std::size_t bytes = bytes_of(first);
  const bool is_shared =
      first.kind == NcclCall::kAllgather || first.kind == NcclCall::kReduceScatter;
  const std::size_t shares = is_shared ? calls.size() : 1;
  std::vector<std::byte> whole(bytes * shares);
  if (first.kind == NcclCall::kBroadcast) {
    std::memcpy(whole.data(), calls[first.peer].from, bytes);
  } else if (first.kind == NcclCall::kAllgather) {
    for (std::size_t rank = 0; rank < shares; ++rank)
      std::memcpy(&whole[rank * bytes], calls[rank].from, bytes);
  } else {
    std::vector<const std::byte*> inputs;
    for (const NcclCall& call : calls) inputs.push_back(call.from);
    // ncclAvg multiplies each floating-point input by 1/N, and divides only a sum of integers.
    const std::int64_t divisor = first.op == ReduceOp::kAverage ? std::ssize(calls) : 1;
    const ReduceStep step = is_floating(first.dtype) && divisor > 1
                                ? ReduceStep{ReduceOp::kSum,
                                             first.dtype,
                                             first.dtype,
                                             1 / static_cast<double>(divisor),
                                             1,
                                             1}
                                : ReduceStep{first.op, first.dtype, first.dtype, 1, 1, divisor};
    reduce(step, inputs, first.count * shares, whole.data());
  }
  for (std::size_t rank = 0; rank < calls.size(); ++rank) {
    const bool scatters = first.kind == NcclCall::kReduceScatter;
    std::memcpy(calls[rank].to, &whole[scatters ? rank * bytes : 0],
                scatters ? bytes : whole.size());
  }
}

}  // namespace

struct FakeNccl::Clique {
  /// For each rank, the unfinished calls of the group that heads its stream.
  std::vector<Calls> running;
  int members = 0;
  std::string error;

  void require(bool holds, const char* what) {
    if (!holds) error = what;
  }

  void match_collective() {
    if (std::ranges::any_of(
            running, [](const Calls& calls) { return calls.empty() || !is_collective(calls[0]); }))
      return;
    Calls calls;
    for (Calls& of_rank : running) {
      const NcclCall& call = calls.emplace_back(of_rank[0]);
      require(
          std::tie(call.kind, call.count, call.dtype, call.op, call.peer) ==
              std::tie(calls[0].kind, calls[0].count, calls[0].dtype, calls[0].op, calls[0].peer),
          "the ranks' collectives differ");
      require(!is_half(call.dtype) && call.dtype != DType::kInt16 && call.dtype != DType::kBool,
              "a type was not widened");
      of_rank.erase(of_rank.begin());
    }
    if (error.empty()) carry_out(calls);
  }

  void match_sends(int rank) {
    std::erase_if(running[rank], [&](const NcclCall& send) {
      if (send.kind != NcclCall::kSend) return false;
      Calls& theirs = running[send.peer];
      const auto receive = std::ranges::find_if(theirs, [&](const NcclCall& call) {
        return call.kind == NcclCall::kReceive && call.peer == rank;
      });
      if (receive == theirs.end()) return false;
      require(bytes_of(send) == bytes_of(*receive), "a send and its receive differ in size");
      if (error.empty()) std::memcpy(receive->to, send.from, bytes_of(send));
      theirs.erase(receive);
      return true;
    });
  }
};

class FakeNccl::Communicator final : public gpu::NcclCommunicator {
 public:
  Communicator(FakeNccl& nccl, std::shared_ptr<Clique> clique, const gpu::NcclMember& member,
               gpu::Stream stream)
      : nccl_(nccl), clique_(std::move(clique)), member_(member), stream_(stream) {
    clique_->running.resize(member.size);
    if (member.rank != nccl.fails_to_start_) ++clique_->members;
  }

  void issue(std::span<const NcclCall> calls) override {
    const std::lock_guard lock(nccl_.gpus_.mutex_);
    clique_->require(unqueued_.empty() && clique_->members == member_.size,
                     "a call came before ready()");
    unqueued_.assign(calls.begin(), calls.end());
    ++nccl_.issued_;
    if (member_.blocking) enqueue();
  }

  bool ready() override {
    const std::lock_guard lock(nccl_.gpus_.mutex_);
    if (nccl_.cut_off_ == member_.rank)
      throw TransportError("NCCL failed in the background: remote process exited");
    if (nccl_.fails_to_start_ == member_.rank) throw TransportError("Duplicate GPU detected");
    if (!clique_->error.empty()) throw TransportError("NCCL was misused: " + clique_->error);
    if (!unqueued_.empty() && nccl_.gpus_.random_() % 3 == 0) enqueue();
    return unqueued_.empty() && clique_->members == member_.size;
  }

  void close() override { nccl_.closed_ += std::exchange(closed_, true) ? 0 : 1; }
  void abort() noexcept override {
    const std::lock_guard lock(nccl_.gpus_.mutex_);
    nccl_.aborted_ += std::exchange(*aborted_, true) ? 0 : 1;
  }
  [[nodiscard]] bool ends_within(Duration /*limit*/) const override { return closed_ || *aborted_; }

 private:
  void enqueue() {
    nccl_.gpus_.enqueue(stream_,
                        [&nccl = nccl_, clique = clique_, rank = member_.rank, aborted = aborted_,
                         calls = std::exchange(unqueued_, {})]() mutable {
                          Calls& running = clique->running[rank];
                          if (*aborted) {
                            running.clear();
                            return true;
                          }
                          if (nccl.cut_off_ == rank) return false;
                          if (calls.empty()) return running.empty();
                          running = std::exchange(calls, {});
                          nccl.gpus_.expose_device_memory(true);
                          clique->match_collective();
                          for (int sender = 0; sender < clique->members; ++sender)
                            clique->match_sends(sender);
                          return running.empty();
                        });
  }

  FakeNccl& nccl_;
  std::shared_ptr<Clique> clique_;
  gpu::NcclMember member_;
  gpu::Stream stream_;
  Calls unqueued_;
  bool closed_ = false;
  std::shared_ptr<bool> aborted_ = std::make_shared<bool>(false);
};

gpu::NcclId FakeNccl::new_id() {
  const std::lock_guard lock(gpus_.mutex_);
  cliques_.push_back(std::make_shared<Clique>());
  return {static_cast<char>(cliques_.size())};
}

std::unique_ptr<gpu::NcclCommunicator> FakeNccl::start(const gpu::NcclMember& member,
                                                       gpu::Stream stream) {
  const std::lock_guard lock(gpus_.mutex_);
  ++started_;
  return std::make_unique<Communicator>(*this, cliques_.at(member.id[0] - 1), member, stream);
}

}  // namespace gradwire::test
