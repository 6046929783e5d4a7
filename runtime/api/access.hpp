// Lets other parts of the library, such as the store, reach the driver and lane behind a Group.
#pragma once

#include <memory>
#include <tuple>

#include "gradwire/group.hpp"

namespace gradwire {

struct GroupAccess {
  static const std::shared_ptr<Driver>& driver(const Group& group) { return group.driver_; }
  /// Throws InvalidArgument if this rank is not a member.
  static const std::shared_ptr<Lane>& lane(const Group& group) {
    std::ignore = group.lane();
    return group.lane_;
  }
};

}  // namespace gradwire
