// Files that are read at any offset, written durably and checksummed in bounded memory. Every
// failure is a CheckpointError that names the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "common/memory.hpp"

namespace gradwire::store {

/// How much of a file is in memory at once.
inline constexpr std::size_t kChunkBytes = std::size_t{1} << 20;

/// What tells a whole file from a truncated or corrupt one.
struct Fingerprint {
  std::uint64_t bytes = 0;
  /// As zlib computes it.
  std::uint32_t crc32 = 0;

  void add(ConstBytes more);
  bool operator==(const Fingerprint&) const = default;
};

/// Throws CheckpointError: "<path> <complaint>".
[[noreturn]] void refuse(const std::filesystem::path& path, std::string_view complaint);

class File {
 public:
  enum class Mode : std::uint8_t { kRead, kWrite };

  /// kWrite empties the file, or makes it.
  File(std::filesystem::path path, Mode mode);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::uint64_t size() const;
  void read(std::uint64_t offset, Bytes into) const;
  [[nodiscard]] std::string read_text(std::uint64_t offset, std::size_t bytes) const;
  /// Reads the whole file, and throws if it differs from what was written.
  void verify(const Fingerprint& expected) const;

  void append(ConstBytes bytes);
  /// Returns once all that was appended is on the disk. A folder's entries can be synced too.
  Fingerprint sync();

 private:
  [[noreturn]] void fail(std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_;
  Fingerprint written_;
};

}  // namespace gradwire::store
