#include "collectives/shm/shared_memory.hpp"

#include <fmt/format.h>
#include <sys/shm.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <random>
#include <sstream>
#include <system_error>

namespace gradwire {
namespace {

// It follows the segment's bytes. In another container the same id may be another segment.
using Seal = std::uint64_t;

std::byte* after(const std::shared_ptr<void>& mapping, std::size_t bytes) {
  return static_cast<std::byte*>(mapping.get()) + bytes;
}

}  // namespace

SharedMemory::SharedMemory(std::size_t bytes) {
  const int id = shmget(IPC_PRIVATE, bytes + sizeof(Seal), S_IRUSR | S_IWUSR);
  if (id >= 0) attach(id);
  const int error = errno;
  if (id >= 0) shmctl(id, IPC_RMID, nullptr);  // Linux still lets others attach to it
  if (!mapping_) {
    problem_ = fmt::format("cannot make a segment of {} bytes (see `ipcs -lm`): {}", bytes,
                           std::generic_category().message(error));
    return;
  }
  std::random_device device;
  const Seal seal = std::uniform_int_distribution<Seal>()(device);
  std::memcpy(after(mapping_, bytes), &seal, sizeof seal);
  key_ = fmt::format("{} {}", id, seal);
}

SharedMemory::SharedMemory(std::size_t bytes, const std::string& key) {
  int id = -1;
  Seal seal = 0;
  std::istringstream(key) >> id >> seal;
  shmid_ds facts{};
  if (shmctl(id, IPC_STAT, &facts) == 0 && facts.shm_segsz == bytes + sizeof seal) attach(id);
  if (mapping_ && std::memcmp(after(mapping_, bytes), &seal, sizeof seal) == 0) {
    key_ = key;
  } else {
    mapping_.reset();
    problem_ = "cannot attach to its neighbour's segment: they must share an IPC namespace";
  }
}

void SharedMemory::attach(int id) {
  void* const memory = shmat(id, nullptr, 0);
  if (reinterpret_cast<std::intptr_t>(memory) != -1) mapping_.reset(memory, shmdt);
}

}  // namespace gradwire
