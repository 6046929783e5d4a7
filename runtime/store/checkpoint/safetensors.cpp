#include "runtime/store/checkpoint/safetensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace gradwire::store {
namespace {

using Json = nlohmann::json;

/// The format's own limit.
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;

std::string_view format_name(DType dtype) {
  constexpr std::array<std::string_view, 10> kNames{"F16", "BF16", "F32", "F64", "I8",
                                                    "U8",  "I16",  "I32", "I64", "BOOL"};
  return kNames[static_cast<std::size_t>(dtype)];
}

}  // namespace

void begin_safetensors(File& file, NamedTensors& tensors,
                       const std::map<std::string, std::string>& metadata) {
  // The format allows no gaps, so only this order keeps every tensor aligned.
  std::stable_sort(tensors.begin(), tensors.end(), [](const auto& left, const auto& right) {
    return size_of(left.second.dtype) > size_of(right.second.dtype);
  });
  Json entries = Json::object();
  if (!metadata.empty()) entries["__metadata__"] = metadata;
  std::uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    entries[name] = {{"dtype", format_name(tensor.dtype)},
                     {"shape", tensor.shape},
                     {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string header = entries.dump();
  header.resize(round_up(header.size(), 8), ' ');
  const std::uint64_t header_bytes = header.size();
  file.append(std::as_bytes(std::span(&header_bytes, 1)));
  file.append(std::as_bytes(std::span(header)));
}

Fingerprint write_safetensors(const std::filesystem::path& path, NamedTensors tensors) {
  File file(path, File::Mode::kWrite);
  begin_safetensors(file, tensors);
  for (const auto& [name, tensor] : tensors) {
    file.append({static_cast<const std::byte*>(tensor.data), tensor.bytes()});
  }
  return file.sync();
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : file_(path, File::Mode::kRead) {
  std::uint64_t header_bytes = 0;
  file_.read(0, std::as_writable_bytes(std::span(&header_bytes, 1)));
  const std::uint64_t start = sizeof header_bytes + header_bytes;
  const std::uint64_t size = file_.size();
  if (header_bytes > kMaxHeaderBytes || start > size) {
    refuse(path, "is corrupt: its header is too long");
  }
  try {
    const Json header = Json::parse(file_.read_text(sizeof header_bytes, header_bytes));
    for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
      if (name == "__metadata__") continue;
      // Asking for a reference refuses any other kind of number, where get would convert it.
      const Json& offsets = entry.at("data_offsets");
      const std::uint64_t begin = offsets.at(0).get_ref<const Json::number_unsigned_t&>();
      const std::uint64_t end = offsets.at(1).get_ref<const Json::number_unsigned_t&>();
      if (begin > end || end > size - start) {
        refuse(path, fmt::format("is truncated or corrupt: '{}' lies outside it", name));
      }
      entries_[name] = {entry.at("dtype").get<std::string>(), start + begin, start + end};
    }
  } catch (const Json::exception& error) {
    refuse(path, fmt::format("is corrupt: {}", error.what()));
  }
}

std::size_t SafetensorsFile::count(const std::string& name, DType dtype) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? 0 : (found->second.end - found->second.begin) / size_of(dtype);
}

std::uint64_t SafetensorsFile::locate(const std::string& name, DType dtype,
                                      std::size_t count) const {
  const auto found = entries_.find(name);
  if (found == entries_.end() || found->second.dtype != format_name(dtype) ||
      found->second.end - found->second.begin != count * size_of(dtype)) {
    refuse(file_.path(), fmt::format("is corrupt: it lacks '{}', with {} elements of {}", name,
                                     count, to_string(dtype)));
  }
  return found->second.begin;
}

}  // namespace gradwire::store
