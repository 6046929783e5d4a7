// The safetensors format: eight bytes of length, a JSON header of that length, then the tensors.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/tensor.hpp"
#include "runtime/store/checkpoint/file.hpp"

namespace gradwire::store {

using NamedTensors = std::vector<std::pair<std::string, TensorView>>;

/// Writes the header for these tensors, whose data it does not read. Their bytes must follow, in
/// the order in which it leaves them.
void begin_safetensors(File& file, NamedTensors& tensors,
                       const std::map<std::string, std::string>& metadata = {});

/// Writes contiguous host tensors straight from their memory, and syncs the file.
Fingerprint write_safetensors(const std::filesystem::path& path, NamedTensors tensors);

class SafetensorsFile {
 public:
  /// Reads the header, and checks that every tensor lies inside the file.
  explicit SafetensorsFile(const std::filesystem::path& path);

  [[nodiscard]] const File& file() const { return file_; }
  [[nodiscard]] bool contains(const std::string& name) const { return entries_.contains(name); }

  /// How many elements of that type would fill the tensor; 0 if it is not there.
  [[nodiscard]] std::size_t count(const std::string& name, DType dtype) const;
  /// The offset in the file of a tensor, which must be there with this type and size.
  [[nodiscard]] std::uint64_t locate(const std::string& name, DType dtype, std::size_t count) const;

 private:
  struct Entry {
    std::string dtype;
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
  };

  File file_;
  std::map<std::string, Entry> entries_;
};

}  // namespace gradwire::store
