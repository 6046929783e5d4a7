// A command's flags. Each is tied to a variable, whose value at that moment is the default.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/compression.hpp"

namespace boost::program_options {
class options_description;  // NOLINT(readability-identifier-naming): Boost's name
}

namespace gradwire::bench {

/// `names` is "long" or "long,s", with a short form. The variables must outlive parse().
class Flags {
 public:
  Flags();
  ~Flags();

  void toggle(const char* names, const char* help, bool& value);
  void text(const char* names, const char* help, std::string& value);
  /// A size such as 4096 or 64M, of one byte or more. A default of 0 means "not given".
  void bytes(const char* names, const char* help, std::size_t& value);
  void integer(const char* names, const char* help, int& value, int minimum);
  /// A finite number that is not negative.
  void number(const char* names, const char* help, double& value);
  void compression(Compression& value);
  /// Any other kind. `read` throws InvalidArgument for a value that it refuses.
  void custom(const char* names, const char* help, const std::string& shown_default,
              std::function<void(const std::string&)> read);

  /// Throws InvalidArgument, naming the flag, for anything unknown, repeated or malformed.
  void parse(const std::vector<std::string>& arguments) const;
  [[nodiscard]] std::string help() const;

 private:
  std::unique_ptr<boost::program_options::options_description> description_;
};

}  // namespace gradwire::bench
