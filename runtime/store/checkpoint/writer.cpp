#include "runtime/store/checkpoint/writer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <system_error>
#include <vector>

#include "runtime/store/checkpoint/safetensors.hpp"
#include "runtime/store/model/optimizer.hpp"

namespace gradwire::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kGenerationPrefix = "generation-";

fs::path generation_path(const fs::path& folder, std::int64_t generation) {
  return folder / fmt::format("{}{}", kGenerationPrefix, generation);
}

fs::path draft_path(const fs::path& folder, std::int64_t generation) {
  return generation_path(folder, generation) / "manifest.draft";
}

std::vector<std::int64_t> generations_in(const fs::path& folder) {
  std::vector<std::int64_t> generations;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with(kGenerationPrefix)) continue;
    std::uint32_t number = 0;
    std::from_chars(name.data() + kGenerationPrefix.size(), name.data() + name.size(), number);
    if (generation_path(folder, number).filename() == name) generations.push_back(number);
  }
  return generations;
}

/// Unset if the folder has no manifest.
std::optional<std::string> manifest_text(const fs::path& folder) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(manifest_path(folder), error);
  if (status.type() == fs::file_type::not_found) return std::nullopt;
  const File file(manifest_path(folder), File::Mode::kRead);
  return file.read_text(0, file.size());
}

/// The generation that holds the folder's checkpoint: 0 for none, and unset if that is unknown.
std::optional<std::int64_t> check_replaceable(const fs::path& folder,
                                              const std::vector<KeyDescription>& keys,
                                              bool overwrite) {
  constexpr std::string_view kCure = "save into another folder, or set overwrite to replace it";
  const fs::path path = manifest_path(folder);
  const std::optional<std::string> text = manifest_text(folder);
  if (!text) return 0;
  if (is_foreign_manifest(*text))
    refuse(path, "belongs to another program: save into another folder");
  Manifest old;
  try {
    old = parse_manifest(*text, path);
  } catch (const CheckpointError& error) {
    if (overwrite) return std::nullopt;
    throw CheckpointError(fmt::format("{}; {}", error.what(), kCure));
  }
  const std::string lost = name_unmatched(old.descriptions(), keys);
  if (!overwrite && !lost.empty()) {
    refuse(folder, fmt::format("holds a checkpoint with keys that this store lacks, or has in "
                               "another type or shape ({}): {}",
                               lost, kCure));
  }
  return old.generation;
}

void abandon_all_but(const fs::path& folder, std::int64_t kept) {
  for (const std::int64_t generation : generations_in(folder)) {
    if (generation != kept) abandon_checkpoint(folder, generation);
  }
}

}  // namespace

fs::path manifest_path(const fs::path& folder) { return folder / "manifest.json"; }

fs::path shard_path(const fs::path& folder, std::int64_t generation, int shard) {
  return generation_path(folder, generation) / fmt::format("shard-{}.safetensors", shard);
}

std::string tensor_name(std::size_t n, std::string_view array) {
  return fmt::format("{}.{}", n, array);
}

std::int64_t begin_checkpoint(const fs::path& folder, const std::vector<KeyDescription>& keys,
                              bool overwrite) {
  const std::optional<std::int64_t> current = check_replaceable(folder, keys, overwrite);
  // No number is used twice, so that no host takes what it has cached of one for the other.
  std::int64_t generation = 1;
  for (const std::int64_t old : generations_in(folder)) generation = std::max(generation, old + 1);
  // What a killed save has left would take the room that this one needs.
  if (current) abandon_all_but(folder, *current);
  std::error_code error;
  if (!fs::create_directories(generation_path(folder, generation), error)) {
    refuse(folder, fmt::format("cannot take a checkpoint: {}",
                               error ? error.message() : "something else is saving there"));
  }
  return generation;
}

std::vector<std::string_view> column_names(const KeyDescription& key, const Optimizer* optimizer) {
  std::vector<std::string_view> names = state_names(key, optimizer);
  names.insert(names.begin(), kValuesArray);
  return names;
}

Fingerprint write_shard(const fs::path& file, std::span<const KeySnapshot> keys) {
  NamedTensors tensors;
  for (std::size_t n = 0; n < keys.size(); ++n) {
    const auto& [key_shard, residual] = keys[n];
    if (residual) tensors.emplace_back(tensor_name(n, kResidualArray), *residual);
    const auto add = [&](std::string_view array, const Column& column) {
      if (column.rows() > 0) tensors.emplace_back(tensor_name(n, array), column.view());
    };
    const auto names = column_names(*key_shard.info, key_shard.optimizer.get());
    for (std::size_t i = 0; i < names.size(); ++i) add(names[i], key_shard.columns[i]);
    if (const UnboundedRows* table = key_shard.unbounded.get()) {
      add(kHeldArrays.ids, table->held.ids());
      add(kHeldArrays.rounds, table->held.rounds());
      add(kWaitingArrays.ids, table->waiting.ids());
      add(kWaitingArrays.rounds, table->waiting.rounds());
      add(kWaitingPushesArray, table->pushes);
    }
  }
  // Under NFS a host may go on believing that a folder is missing. Trying to make it asks the
  // server.
  std::error_code error;
  if (fs::create_directories(file.parent_path(), error)) {
    fs::remove(file.parent_path(), error);
    refuse(file.parent_path(),
           "is not there on this host: save into a folder that all ranks share");
  }
  return write_safetensors(file, std::move(tensors));
}

void commit_checkpoint(const fs::path& folder, const Manifest& manifest) {
  const std::int64_t generation = manifest.generation;
  const std::string text = format_manifest(manifest);
  try {
    for (int shard = 0; shard < static_cast<int>(manifest.shards.size()); ++shard) {
      const File file(shard_path(folder, generation, shard), File::Mode::kRead);
      if (file.size() != manifest.shards[shard].bytes) {
        refuse(file.path(), "is not what its rank wrote: save into a folder that all ranks share");
      }
    }
    File draft(draft_path(folder, generation), File::Mode::kWrite);
    draft.append(std::as_bytes(std::span(text)));
    draft.sync();
    // The files' names must be on the disk before the manifest that points to them.
    File(generation_path(folder, generation), File::Mode::kRead).sync();
    File(folder, File::Mode::kRead).sync();
  } catch (const CheckpointError&) {
    abandon_checkpoint(folder, generation);
    throw;
  }
  // Under NFS a rename that took place can report an error. So both generations stay, unless the
  // manifest is seen to be the new one.
  std::error_code error;
  fs::rename(draft_path(folder, generation), manifest_path(folder), error);
  if (error && manifest_text(folder) != text) {
    refuse(manifest_path(folder), "cannot be replaced: " + error.message());
  }
  // The new manifest must be on the disk before the old files go.
  File(folder, File::Mode::kRead).sync();
  abandon_all_but(folder, generation);
}

void abandon_checkpoint(const fs::path& folder, std::int64_t generation) {
  // Only our own files: whatever else somebody put there keeps the subfolder alive.
  std::error_code ignored;
  std::vector<fs::path> ours{draft_path(folder, generation)};
  for (fs::directory_iterator entry(generation_path(folder, generation), ignored);
       !ignored && entry != fs::directory_iterator(); entry.increment(ignored)) {
    const std::string name = entry->path().filename();
    if (name.starts_with("shard-") && name.ends_with(".safetensors")) ours.push_back(entry->path());
  }
  for (const fs::path& file : ours) fs::remove(file, ignored);
  fs::remove(generation_path(folder, generation), ignored);
}

}  // namespace gradwire::store
