// Checks the arguments of a send or a recv, and turns them into a Message. Call these on the
// submitting thread. What is wrong throws InvalidArgument here, before anything is sent.
#pragma once

#include <memory>
#include <optional>

#include "collectives/device/port.hpp"
#include "gradwire/group.hpp"
#include "runtime/lane/point_to_point.hpp"

namespace gradwire {

std::shared_ptr<Message> make_send(TensorView input, int to, int size, SendOptions options,
                                   gpu::Port& port);
std::shared_ptr<Message> make_recv(TensorView out, std::optional<int> from, int size, int tag,
                                   gpu::Port& port);

}  // namespace gradwire
