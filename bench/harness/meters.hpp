// What the operating system says about this process and its host. None of it relies on gradwire's
// own counters.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gradwire::bench {

/// A steady clock.
double now_seconds();
void sleep_until(double seconds);

/// The CPU time of all this process's threads, in the kernel too.
double cpu_seconds();

/// Shared memory that this process has touched counts too.
std::size_t resident_bytes();
std::size_t peak_resident_bytes();
/// Lowers the peak to the present level. Returns false if the kernel refuses.
bool reset_peak_resident_bytes();

/// What this host has sent on all interfaces but loopback, with headers and other programs' bytes.
std::uint64_t link_bytes_sent();

}  // namespace gradwire::bench
