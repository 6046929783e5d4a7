// MPI's life in this process. MPI starts and ends once a process, so this is the one piece of
// state that no Runtime owns.
#pragma once

#include <functional>
#include <memory>
#include <string>

namespace gradwire::mpi_process {

/// Initialises MPI unless someone has, and then finalises it at exit. Returns whether other threads
/// may call MPI beside ours. Throws StateError if MPI is unusable, or if a launcher started several
/// ranks that MPI cannot see.
bool start();

/// The first line of the library's description of itself.
std::string library_version();

/// Runs with the exit status (0 if unknown) before MPI is finalised, by us or by anyone.
using ExitHook = std::function<void(int status)>;
void before_finalize(std::weak_ptr<ExitHook> hook);

/// From now on the process exits non-zero, and skips MPI_Finalize, which would wait for peers that
/// may never come.
void mark_failed();

/// A forked child shares its parent's sockets and shared memory, and must not touch them.
bool in_forked_child();

}  // namespace gradwire::mpi_process
