#include "common/caches.hpp"

#include <algorithm>
#include <fstream>
#include <string>

namespace gradwire {
namespace {

// Of the first core, whichever this process runs on: the cores of a processor may be unlike.
std::size_t cache_bytes(int index, std::size_t typical_kib) {
  std::size_t kib = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index) + "/size") >>
      kib;
  return (kib > 0 ? kib : typical_kib) << 10;
}

}  // namespace

const Caches& caches() {
  static const Caches found{cache_bytes(2, 1024), cache_bytes(3, 32768)};
  return found;
}

// A cache of over 32 MiB is shared with many cores that are not ours.
std::size_t beyond_cache_bytes() {
  return std::min(caches().shared_bytes, std::size_t{32} << 20) / 4;
}

}  // namespace gradwire
