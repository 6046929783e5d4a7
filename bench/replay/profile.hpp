// A model's parameter tensors in forward order, read from a CSV file with the columns tensor,
// elements and forward_macs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gradwire::bench {

struct ProfileEntry {
  std::string tensor;
  std::uint64_t elements = 0;
  /// The multiply-adds that use the tensor in one forward pass.
  std::uint64_t forward_macs = 0;
  bool operator==(const ProfileEntry&) const = default;
};

using Profile = std::vector<ProfileEntry>;

std::vector<std::string> built_in_profiles();

/// A built-in profile, or else the file of that name. Throws InvalidArgument with the cause.
Profile load_profile(const std::string& name);

/// Takes the columns in any order and case, among others, under any title, and separated by commas,
/// semicolons, tabs or bars. Throws InvalidArgument with the line and the cause.
Profile parse_profile(std::string_view bytes);

}  // namespace gradwire::bench
