// Writing and reading the messages that ranks exchange. A reader checks every length, so a
// damaged message is an error and never an access out of bounds.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/memory.hpp"
#include "gradwire/error.hpp"

namespace gradwire {

static_assert(std::endian::native == std::endian::little, "messages are little-endian");

class WireWriter {
 public:
  explicit WireWriter(std::size_t expected_bytes = 128) { bytes_.reserve(expected_bytes); }

  /// Seven bits a byte, so small numbers are short.
  void number(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes_.push_back(static_cast<std::byte>(value | 0x80));
    bytes_.push_back(static_cast<std::byte>(value));
  }
  void signed_number(std::int64_t value) {
    number((static_cast<std::uint64_t>(value) << 1) ^ static_cast<std::uint64_t>(value >> 63));
  }
  template <class Enum>
  void choice(Enum value) {
    number(static_cast<std::uint64_t>(value));
  }
  template <class T>
  void fixed(T value) {
    static_assert(std::is_arithmetic_v<T>);
    raw(std::as_bytes(std::span(&value, 1)));
  }
  void text(std::string_view value) {
    number(value.size());
    raw(std::as_bytes(std::span(value)));
  }
  void raw(ConstBytes bytes) {
    const std::size_t end = bytes_.size();
    bytes_.resize(end + bytes.size());
    if (!bytes.empty()) std::memcpy(bytes_.data() + end, bytes.data(), bytes.size());
  }

  /// Appends `bytes` for the caller to fill, before it writes anything else.
  Bytes extend(std::size_t bytes) {
    bytes_.resize(bytes_.size() + bytes);
    return Bytes(bytes_).last(bytes);
  }
  void reserve(std::size_t bytes) { bytes_.reserve(bytes); }

  [[nodiscard]] ConstBytes bytes() const { return bytes_; }
  std::vector<std::byte> take() { return std::move(bytes_); }

 private:
  std::vector<std::byte> bytes_;
};

/// Every method throws TransportError if the message does not hold what is asked for.
class WireReader {
 public:
  explicit WireReader(ConstBytes bytes) : rest_(bytes) {}

  std::uint64_t number(std::uint64_t most = UINT64_MAX) {
    std::uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      require(shift < 64);
      const auto byte = static_cast<std::uint64_t>(raw(1)[0]);
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) break;
    }
    require(value <= most);
    return value;
  }
  std::int64_t signed_number() {
    const std::uint64_t value = number();
    return static_cast<std::int64_t>((value >> 1) ^ (0 - (value & 1)));
  }
  template <class Enum>
  Enum choice(Enum last) {
    return static_cast<Enum>(number(static_cast<std::uint64_t>(last)));
  }
  /// The length of a list whose items take a byte or more each.
  std::size_t length() { return number(rest_.size()); }
  template <class T>
  T fixed() {
    T value;
    std::memcpy(&value, raw(sizeof(T)).data(), sizeof(T));
    return value;
  }
  std::string_view text() {
    const ConstBytes bytes = raw(length());
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }
  ConstBytes raw(std::size_t bytes) {
    require(bytes <= rest_.size());
    return std::exchange(rest_, rest_.subspan(bytes)).first(bytes);
  }

  [[nodiscard]] ConstBytes rest() const { return rest_; }
  void finish() const { require(rest_.empty()); }

  static void require(bool well_formed) {
    if (!well_formed) {
      throw TransportError(
          "a message from another rank is truncated or corrupt: check that every host runs the "
          "same build of gradwire");
    }
  }

 private:
  ConstBytes rest_;
};

}  // namespace gradwire
