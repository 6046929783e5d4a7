#include "runtime/api/messages.hpp"

#include <fmt/format.h>

#include <utility>

#include "runtime/api/operations.hpp"

namespace gradwire {
namespace {

std::shared_ptr<Message> make_message(TensorView tensor, std::optional<int> peer, int size, int tag,
                                      gpu::Port& port) {
  if (peer && (*peer < 0 || *peer >= size)) {
    throw InvalidArgument(
        fmt::format("the other end must be from 0 to {}, not {}", size - 1, *peer));
  }
  if (tag < 0) throw InvalidArgument(fmt::format("a tag must be 0 or more, not {}", tag));
  auto message = std::make_shared<Message>();
  message->peer = peer;
  message->tag = tag;
  if (tensor.device.kind == DeviceKind::kHost) {
    message->on_host = tensor.is_contiguous() ? tensor : allocate(tensor.dtype, tensor.shape);
  } else {
    const std::shared_ptr<gpu::Context> context = port.bind(tensor.device.index);
    context->require_sole_nccl();
    message->readiness = std::make_shared<gpu::Readiness>(context, &tensor, nullptr);
  }
  message->tensor = std::move(tensor);
  return message;
}

}  // namespace

std::shared_ptr<Message> make_send(TensorView input, int to, int size, SendOptions options,
                                   gpu::Port& port) {
  validate(input);
  auto message = make_message(std::move(input), to, size, options.tag, port);
  message->is_sent = true;
  message->priority = options.priority;
  if (!message->readiness && !message->tensor.is_contiguous())
    copy(message->tensor, message->on_host);
  return message;
}

std::shared_ptr<Message> make_recv(TensorView out, std::optional<int> from, int size, int tag,
                                   gpu::Port& port) {
  check_output(out, out);
  return make_message(std::move(out), from, size, tag, port);
}

}  // namespace gradwire
