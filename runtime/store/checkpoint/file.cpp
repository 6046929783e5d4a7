#include "runtime/store/checkpoint/file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "gradwire/store.hpp"

namespace gradwire::store {

void Fingerprint::add(ConstBytes more) {
  if (more.empty()) return;  // zlib takes a null pointer as a request to start again
  bytes += more.size();
  crc32 = static_cast<std::uint32_t>(
      crc32_z(crc32, reinterpret_cast<const Bytef*>(more.data()), more.size()));
}

void refuse(const std::filesystem::path& path, std::string_view complaint) {
  throw CheckpointError(fmt::format("{} {}", path.string(), complaint));
}

File::File(std::filesystem::path path, Mode mode)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(),
                       O_CLOEXEC | (mode == Mode::kRead ? O_RDONLY : O_WRONLY | O_CREAT | O_TRUNC),
                       0666)) {
  if (descriptor_ < 0) fail(mode == Mode::kRead ? "opened" : "made");
}

File::~File() { close(descriptor_); }

std::uint64_t File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail("examined");
  return static_cast<std::uint64_t>(status.st_size);
}

void File::read(std::uint64_t offset, Bytes into) const {
  while (!into.empty()) {
    const ssize_t got = pread(descriptor_, into.data(), into.size(), static_cast<off_t>(offset));
    if (got == 0) refuse(path_, "is truncated");
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail("read");
    offset += got;
    into = into.subspan(got);
  }
}

std::string File::read_text(std::uint64_t offset, std::size_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void File::verify(const Fingerprint& expected) const {
  if (const std::uint64_t bytes = size(); bytes != expected.bytes) {
    refuse(path_,
           fmt::format("is {}: it has {} bytes, not {}",
                       bytes < expected.bytes ? "truncated" : "corrupt", bytes, expected.bytes));
  }
  const Memory buffer = allocate_bytes(kChunkBytes);
  Fingerprint found;
  while (found.bytes < expected.bytes) {
    const Bytes chunk(buffer.get(), std::min(kChunkBytes, expected.bytes - found.bytes));
    read(found.bytes, chunk);
    found.add(chunk);
  }
  if (found != expected) refuse(path_, "is corrupt: its checksum differs from the manifest's");
}

void File::append(ConstBytes bytes) {
  while (!bytes.empty()) {
    // A chunk at a time, so that the checksum finds it in the cache.
    const ssize_t put = write(descriptor_, bytes.data(), std::min(kChunkBytes, bytes.size()));
    if (put < 0 && errno == EINTR) continue;
    if (put < 0) fail("written");
    written_.add(bytes.first(put));
    bytes = bytes.subspan(put);
  }
}

Fingerprint File::sync() {
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail("written");
  return written_;
}

void File::fail(std::string_view action) const {
  refuse(path_, fmt::format("cannot be {}: {}", action, std::generic_category().message(errno)));
}

}  // namespace gradwire::store
