// Lets other parts of the library, such as the store, reach the driver behind a Group.
#pragma once

#include <memory>

#include "gradwire/group.hpp"

namespace gradwire {

struct GroupAccess {
  static const std::shared_ptr<Driver>& driver(const Group& group) { return group.driver_; }
};

}  // namespace gradwire
