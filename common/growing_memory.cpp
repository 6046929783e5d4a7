#include "common/growing_memory.hpp"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <optional>
#include <string>

namespace gradwire {
namespace {

namespace fs = std::filesystem;

/// From here on it is a mapping, whose pages the kernel moves in place of their bytes.
constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

/// The number after `label` in a file of the kernel's, or with no label its first word.
std::optional<std::size_t> read_number(const fs::path& path, std::string_view label = {}) {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) continue;
  std::size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

std::size_t left_of(std::size_t limit, std::size_t used) { return limit - std::min(limit, used); }

std::size_t left_in_cgroups(const fs::path& root) {
  constexpr std::string_view kUnified = "0::/";
  std::ifstream memberships(root / "proc/self/cgroup");
  std::string line;
  while (std::getline(memberships, line) && !line.starts_with(kUnified)) continue;
  if (!line.starts_with(kUnified)) return SIZE_MAX;
  std::size_t left = SIZE_MAX;
  for (fs::path group = line.substr(kUnified.size());; group = group.parent_path()) {
    const fs::path folder = root / "sys/fs/cgroup" / group;
    if (const auto limit = read_number(folder / "memory.max")) {
      // The kernel drops cached files before it kills.
      const std::size_t cached = read_number(folder / "memory.stat", "active_file").value_or(0) +
                                 read_number(folder / "memory.stat", "inactive_file").value_or(0);
      const std::size_t used = left_of(read_number(folder / "memory.current").value_or(0), cached);
      left = std::min(left, left_of(*limit, used));
    }
    if (group.empty()) return left;
  }
}

}  // namespace

void GrowingMemory::reserve(std::size_t bytes) {
  if (data_ != nullptr && bytes <= bytes_) return;
  void* grown = nullptr;
  if (bytes < kHugePageBytes) {
    grown = allocate_bytes(bytes).release();
  } else {
    bytes = round_up(bytes, kHugePageBytes);
    grown = bytes_ < kHugePageBytes
                ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                : mremap(data_, bytes_, bytes, MREMAP_MAYMOVE);
    if (grown == MAP_FAILED) throw AllocationFailure(bytes);
    madvise(grown, bytes, MADV_HUGEPAGE);
  }
  if (bytes_ < kHugePageBytes && data_ != nullptr) {
    std::memcpy(grown, data_, bytes_);
    release();
  }
  data_ = static_cast<std::byte*>(grown);
  bytes_ = bytes;
}

void GrowingMemory::release() {
  if (bytes_ < kHugePageBytes) return FreeMemory()(data_);
  munmap(data_, bytes_);
}

std::size_t available_memory_bytes(const fs::path& root) {
  std::size_t left = left_in_cgroups(root);
  if (const auto kib = read_number(root / "proc/meminfo", "MemAvailable:")) {
    const std::size_t swap_kib = read_number(root / "proc/meminfo", "SwapFree:").value_or(0);
    left = std::min(left, (*kib + swap_kib) << 10);
  }
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    const std::size_t mapped_kib = read_number(root / "proc/self/status", "VmSize:").value_or(0);
    left = std::min(left, left_of(limit.rlim_cur, mapped_kib << 10));
  }
  return left;
}

}  // namespace gradwire
