#include "collectives/transport/mpi_transport.hpp"

#include <algorithm>
#include <utility>

#include "collectives/transport/mpi_check.hpp"

namespace gradwire {
namespace {

// A posted message travels in fragments that MPI sends with no handshake. A full fragment means
// that another follows, so the last may be empty.
constexpr std::size_t kFragmentBytes = 65536 - 128;

// Over UCX, MPICH 5.0 never completes a receive from any rank whose message has come before it. So
// there a probe finds the sender first, which costs a little latency.
#ifdef MPICH_VERSION
constexpr bool kProbesForMail = true;
#else
constexpr bool kProbesForMail = false;
#endif

MPI_Datatype mpi_type(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return MPI_FLOAT;
    case DType::kFloat64:
      return MPI_DOUBLE;
    case DType::kInt32:
      return MPI_INT32_T;
    case DType::kInt64:
      return MPI_INT64_T;
    default:
      throw TransportError(fmt::format("MPI cannot reduce {}", to_string(dtype)));
  }
}

MPI_Op mpi_op(ReduceOp op) {
  switch (op) {
    case ReduceOp::kMin:
      return MPI_MIN;
    case ReduceOp::kMax:
      return MPI_MAX;
    case ReduceOp::kProduct:
      return MPI_PROD;
    default:
      return MPI_SUM;
  }
}

std::size_t length_of(const MPI_Status& status) {
  int length = 0;
  check_mpi(MPI_Get_count(&status, MPI_BYTE, &length), "MPI_Get_count");
  return static_cast<std::size_t>(length);
}

}  // namespace

MpiTransport::MpiTransport(std::unique_ptr<Communicator> communicator,
                           std::vector<Doorbell*> doorbells)
    : communicator_(std::move(communicator)),
      doorbells_(std::move(doorbells)),
      requests_(1, MPI_REQUEST_NULL),
      transfers_(1),
      mailbox_(allocate_bytes(kFragmentBytes)),
      messages_posted_(doorbells_.size()),
      messages_from_(doorbells_.size()) {
  int* highest_tag = nullptr;
  int found = 0;
  check_mpi(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&highest_tag), &found),
            "MPI_Comm_get_attr");
  mail_tag_ = found != 0 ? *highest_tag : 32767;
  listen();
}

void MpiTransport::listen() {
  int source = MPI_ANY_SOURCE;
  if (kProbesForMail) {
    int found = 0;
    MPI_Status status;
    check_mpi(MPI_Iprobe(source, mail_tag_, communicator_->get(), &found, &status), "MPI_Iprobe");
    if (found == 0) return;
    source = status.MPI_SOURCE;
  }
  check_mpi(MPI_Irecv(mailbox_.get(), mpi_count(kFragmentBytes), MPI_BYTE, source, mail_tag_,
                      communicator_->get(), requests_.data()),
            "MPI_Irecv");
}

MPI_Request* MpiTransport::track(Transfer transfer) {
  // The two stay in step, even if memory runs out.
  if (requests_.size() == requests_.capacity()) requests_.reserve(2 * requests_.size());
  ++transfers_.emplace_back(std::move(transfer)).pending->transfers;
  return &requests_.emplace_back(MPI_REQUEST_NULL);
}

void MpiTransport::wake(int peer) {
  if (Doorbell* doorbell = doorbells_[static_cast<std::size_t>(peer)]) doorbell->ring();
}

void MpiTransport::send(int peer, int tag, ConstBytes bytes, Pending& pending) {
  check_mpi(MPI_Isend(bytes.data(), mpi_count(bytes.size()), MPI_BYTE, peer, tag,
                      communicator_->get(), track({&pending})),
            "MPI_Isend");
  wake(peer);
}

void MpiTransport::receive(int peer, int tag, Bytes room, std::size_t& received_bytes,
                           Pending& pending) {
  check_mpi(MPI_Irecv(room.data(), mpi_count(room.size()), MPI_BYTE, peer, tag,
                      communicator_->get(), track({&pending, &received_bytes})),
            "MPI_Irecv");
}

void MpiTransport::post(int peer, std::vector<std::byte> message) {
  const auto held = std::make_shared<std::vector<std::byte>>(std::move(message));
  for (std::size_t offset = 0; offset <= held->size(); offset += kFragmentBytes) {
    const int length = mpi_count(std::min(kFragmentBytes, held->size() - offset));
    check_mpi(MPI_Isend(held->data() + offset, length, MPI_BYTE, peer, mail_tag_,
                        communicator_->get(), track({&outgoing_mail_, nullptr, held})),
              "MPI_Isend");
  }
  ++messages_posted_[static_cast<std::size_t>(peer)];
  wake(peer);
  forget_last_if_sent();
}

// Most messages leave at once. Left for the next poll, one would make an idle rank look busy, and
// a caller that returns from its wait would wake the background thread for nothing.
void MpiTransport::forget_last_if_sent() {
  int sent = 0;
  check_mpi(MPI_Test(&requests_.back(), &sent, MPI_STATUS_IGNORE), "MPI_Test");
  if (sent == 0) return;
  --outgoing_mail_.transfers;
  requests_.pop_back();
  transfers_.pop_back();
}

void MpiTransport::allreduce(Bytes values, DType dtype, ReduceOp op, Pending& pending) {
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, values.data(), mpi_count(values.size() / size_of(dtype)),
                           mpi_type(dtype), mpi_op(op), communicator_->get(), track({&pending})),
            "MPI_Iallreduce");
}

bool MpiTransport::poll(const Deliver& deliver) {
  if (kProbesForMail && requests_.front() == MPI_REQUEST_NULL) listen();
  finished_.resize(requests_.size());
  statuses_.resize(requests_.size());
  int count = 0;
  const auto test = [&] {
    return MPI_Testsome(mpi_count(requests_.size()), requests_.data(), &count, finished_.data(),
                        statuses_.data());
  };
  // Open MPI looks at the requests first and at the network second, so what one call brings in
  // only the next reports.
  int code = test();
  if (code == MPI_SUCCESS && count == 0) code = test();
  if (code != MPI_ERR_IN_STATUS) check_mpi(code, "MPI_Testsome");
  if (count <= 0) return false;

  const MPI_Status* mail = nullptr;
  for (std::size_t i = 0; i < static_cast<std::size_t>(count); ++i) {
    const MPI_Status& status = statuses_[i];
    if (code == MPI_ERR_IN_STATUS) check_mpi(status.MPI_ERROR, "a transfer between ranks");
    if (finished_[i] == 0) {
      mail = &status;
      continue;
    }
    const Transfer& transfer = transfers_[static_cast<std::size_t>(finished_[i])];
    --transfer.pending->transfers;
    if (transfer.received_bytes != nullptr) {
      *transfer.received_bytes = length_of(status);
      ++messages_from_[static_cast<std::size_t>(status.MPI_SOURCE)];
      wake(status.MPI_SOURCE);  // inside a host, a large send ends only when it has been read
    }
  }
  for (std::size_t i = requests_.size(); i-- > 1;) {
    if (requests_[i] != MPI_REQUEST_NULL) continue;
    std::swap(requests_[i], requests_.back());
    std::swap(transfers_[i], transfers_.back());
    requests_.pop_back();
    transfers_.pop_back();
  }
  if (mail != nullptr) open_mail(*mail, deliver);
  return true;
}

void MpiTransport::open_mail(const MPI_Status& status, const Deliver& deliver) {
  const int source = status.MPI_SOURCE;
  const ConstBytes fragment(mailbox_.get(), length_of(status));
  ++messages_from_[static_cast<std::size_t>(source)];
  const bool last = fragment.size() < kFragmentBytes;
  if (last) ++messages_received_;
  if (last && !partial_mail_.contains(source)) {
    deliver(source, fragment);
  } else {
    std::vector<std::byte>& message = partial_mail_[source];
    message.insert(message.end(), fragment.begin(), fragment.end());
    if (last) deliver(source, partial_mail_.extract(source).mapped());
  }
  listen();
}

void MpiTransport::close() {
  auto& expected = communicator_->lend(std::uint64_t{0});
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ireduce_scatter_block(messages_posted_.data(), &expected, 1, MPI_UINT64_T, MPI_SUM,
                                      communicator_->get(), &request),
            "MPI_Ireduce_scatter_block");
  communicator_->wait(request, "shutting down");
  communicator_->wait_until(
      [&] {
        poll([](int /*source*/, ConstBytes /*message*/) {});
        return messages_received_ == expected && flushed();
      },
      "shutting down");
  if (requests_.front() != MPI_REQUEST_NULL) check_mpi(MPI_Cancel(requests_.data()), "MPI_Cancel");
  communicator_->wait(requests_.front(), "shutting down");
  communicator_->release();
}

}  // namespace gradwire
