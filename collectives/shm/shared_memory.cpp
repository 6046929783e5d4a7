#include "collectives/shm/shared_memory.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace gradwire {

SharedMemory::SharedMemory(std::string name, std::size_t bytes) : name_(std::move(name)) {
  const int file = shm_open(name_.c_str(), O_CREAT | O_RDWR, S_IRUSR | S_IWUSR);
  int error = errno;
  if (file >= 0) {
    // Reserving the pages now turns a full /dev/shm into an error here, not a SIGBUS later.
    do {
      error = posix_fallocate(file, 0, static_cast<off_t>(bytes));
    } while (error == EINTR);
    if (error == 0) {
      void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
      error = errno;
      if (memory != MAP_FAILED) mapping_.reset(memory, [bytes](void* at) { munmap(at, bytes); });
    }
    close(file);
  }
  if (!mapping_) {
    problem_ = fmt::format("cannot map {} bytes in /dev/shm: {}", bytes,
                           std::generic_category().message(error));
  }
}

SharedMemory::~SharedMemory() { shm_unlink(name_.c_str()); }

}  // namespace gradwire
