#include "runtime/store/checkpoint/reader.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "runtime/store/checkpoint/safetensors.hpp"
#include "runtime/store/model/optimizer.hpp"

namespace gradwire::store {
namespace {

Manifest read_manifest(const std::filesystem::path& folder) {
  const File file(manifest_path(folder), File::Mode::kRead);
  return parse_manifest(file.read_text(0, file.size()), file.path());
}

std::size_t unit_elements(const KeyDescription& key) { return key.table ? key.shape[1] : 1; }

/// An array in a file.
struct Source {
  const File& file;
  std::uint64_t offset;
  Part part;
  std::size_t unit_bytes;
};

void copy_range(const Source& from, const Part& to, std::byte* array) {
  const std::size_t first = std::max(from.part.first, to.first);
  const std::size_t end = std::min(from.part.first + from.part.count, to.first + to.count);
  if (first >= end) return;
  from.file.read(from.offset + (first - from.part.first) * from.unit_bytes,
                 {array + (first - to.first) * from.unit_bytes, (end - first) * from.unit_bytes});
}

void copy_rows(const Source& from, const Part& to, std::byte* array) {
  const std::size_t common = std::gcd(from.part.stride, to.stride);
  const std::size_t row_bytes = from.unit_bytes;
  if (row_bytes == 0 || from.part.first % common != to.first % common) return;
  if (from.part == to) return from.file.read(from.offset, {array, to.count * row_bytes});

  const std::size_t chunk_rows = divide_up(kChunkBytes, row_bytes);
  const Memory chunk = allocate_bytes(chunk_rows * row_bytes);
  for (std::size_t done = 0; done < from.part.count; done += chunk_rows) {
    const std::size_t rows = std::min(chunk_rows, from.part.count - done);
    from.file.read(from.offset + done * row_bytes, {chunk.get(), rows * row_bytes});
    for (std::size_t i = 0; i < rows; ++i) {
      const std::size_t row = from.part.first + (done + i) * from.part.stride;
      if (row % to.stride != to.first) continue;
      std::memcpy(array + row / to.stride * row_bytes, chunk.get() + i * row_bytes, row_bytes);
    }
  }
}

/// Adds the saved residual, divided by `ways`, to the key's.
void add_residual(const SafetensorsFile& shard, const std::string& name, int ways,
                  KeySnapshot& key) {
  const Shape& shape = key.key_shard.info->shape;
  const std::size_t count = element_count(shape);
  const std::uint64_t offset = shard.locate(name, DType::kFloat32, count);
  if (!key.residual) {
    key.residual = allocate(DType::kFloat32, shape);
    std::fill_n(static_cast<float*>(key.residual->data), count, 0.0F);
  }
  const std::span<float> residual = key.residual->values<float>();
  std::vector<float> chunk;
  for (std::size_t done = 0; done < count; done += chunk.size()) {
    chunk.resize(std::min(kChunkBytes / sizeof(float), count - done));
    shard.file().read(offset + done * sizeof(float), std::as_writable_bytes(std::span(chunk)));
    for (std::size_t i = 0; i < chunk.size(); ++i) {
      residual[done + i] += chunk[i] / static_cast<float>(ways);
    }
  }
}

}  // namespace

CheckpointReader::CheckpointReader(std::filesystem::path folder, int rank, int ranks)
    : folder_(std::move(folder)),
      rank_(rank),
      ranks_(ranks),
      manifest_(read_manifest(folder_)),
      saved_ranks_(static_cast<int>(manifest_.shards.size())) {}

void CheckpointReader::verify() const {
  for (int shard = 0; shard < saved_ranks_; ++shard) {
    const auto path = shard_path(folder_, manifest_.generation, shard);
    // Every rank opens every file: one that it cannot read must not surprise it half-way through.
    const File file(path, File::Mode::kRead);
    if (shard % ranks_ != rank_) continue;
    file.verify(manifest_.shards[shard]);
    const SafetensorsFile tensors(path);
    for (std::size_t n = 0; n < manifest_.keys.size(); ++n) {
      const SavedKey& key = manifest_.keys[n];
      const KeyDescription& description = key.description;
      if (const auto name = tensor_name(n, kResidualArray); tensors.contains(name)) {
        std::ignore = tensors.locate(name, DType::kFloat32, element_count(description.shape));
      }
      for (const SavedPart& saved : key.parts) {
        if (saved.shard != shard) continue;
        for (const std::string_view array : array_names(key)) {
          std::ignore = tensors.locate(tensor_name(n, array), master_type(description.dtype),
                                       saved.part.count * unit_elements(description));
        }
      }
    }
  }
}

void CheckpointReader::restore(std::span<KeySnapshot> keys) const {
  for (std::size_t n = 0; n < keys.size(); ++n) {
    KeyShard& key_shard = keys[n].key_shard;
    Progress progress = manifest_.keys[n].progress;
    if (saved_ranks_ != ranks_) progress.pushes = 0;
    std::fill(key_shard.progress.begin(), key_shard.progress.end(), progress);
    key_shard.multipliers = manifest_.keys[n].multipliers;
    keys[n].residual.reset();
  }
  for (int shard = 0; shard < saved_ranks_; ++shard) restore_from(shard, keys);
}

std::vector<std::string_view> CheckpointReader::array_names(const SavedKey& key) const {
  std::vector<std::string_view> names;
  if (manifest_.optimizer && is_floating(key.description.dtype)) {
    names = state_names(*manifest_.optimizer);
  }
  names.insert(names.begin(), kValuesArray);
  return names;
}

void CheckpointReader::restore_from(int shard, std::span<KeySnapshot> keys) const {
  const SafetensorsFile tensors(shard_path(folder_, manifest_.generation, shard));
  const bool same_ranks = saved_ranks_ == ranks_;
  for (std::size_t n = 0; n < keys.size(); ++n) {
    const SavedKey& key = manifest_.keys[n];
    const KeyShard& key_shard = keys[n].key_shard;
    if (const auto name = tensor_name(n, kResidualArray);
        tensors.contains(name) && (!same_ranks || shard == rank_)) {
      add_residual(tensors, name, same_ranks ? 1 : ranks_, keys[n]);
    }
    const DType dtype = key_shard.values.dtype;
    const std::size_t unit = unit_elements(key.description);
    const auto copy_part = key.description.table ? copy_rows : copy_range;
    for (const SavedPart& saved : key.parts) {
      if (saved.shard != shard) continue;
      const auto names = array_names(key);
      for (std::size_t i = 0; i < names.size(); ++i) {
        const auto offset =
            tensors.locate(tensor_name(n, names[i]), dtype, saved.part.count * unit);
        copy_part({tensors.file(), offset, saved.part, unit * size_of(dtype)},
                  key_shard.info->layout.part(rank_),
                  address(i == 0 ? key_shard.values : key_shard.state[i - 1]));
      }
    }
  }
}

}  // namespace gradwire::store
