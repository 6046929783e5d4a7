#include "bench/harness/meters.hpp"

#include <chrono>
#include <ctime>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

#include "common/text.hpp"
#include "gradwire/error.hpp"

namespace gradwire::bench {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

std::size_t status_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stoull(line.substr(field.size())) * 1024;
  }
  throw StateError("/proc/self/status has no " + field);
}

}  // namespace

double now_seconds() { return Seconds(Clock::now().time_since_epoch()).count(); }

void sleep_until(double seconds) {
  std::this_thread::sleep_until(std::chrono::time_point<Clock, Seconds>(Seconds(seconds)));
}

double cpu_seconds() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

std::size_t resident_bytes() { return status_bytes("VmRSS:"); }

std::size_t peak_resident_bytes() { return status_bytes("VmHWM:"); }

bool reset_peak_resident_bytes() {
  constexpr int kResetPeak = 5;  // see proc(5)
  return !(std::ofstream("/proc/self/clear_refs") << kResetPeak << std::flush).fail();
}

std::uint64_t link_bytes_sent() {
  constexpr int kSentBytesColumn = 9;
  std::uint64_t total = 0;
  std::ifstream devices("/proc/self/net/dev");
  for (std::string line; std::getline(devices, line);) {
    const std::size_t colon = line.rfind(':');
    if (colon == std::string::npos || trim(line.substr(0, colon)) == "lo") continue;
    std::istringstream columns(line.substr(colon + 1));
    std::uint64_t value = 0;
    for (int column = 0; column < kSentBytesColumn; ++column) columns >> value;
    total += value;
  }
  return total;
}

}  // namespace gradwire::bench
