#include "runtime/store/checkpoint/reader.hpp"

#include <fmt/format.h>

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

/// One of a key's arrays in a shard's file.
struct SavedArray {
  std::string name;
  DType dtype;
  /// For each unit.
  std::size_t elements;

  [[nodiscard]] std::size_t unit_bytes() const { return elements * size_of(dtype); }
  [[nodiscard]] std::uint64_t locate(const SafetensorsFile& shard, std::size_t units) const {
    if (elements > 0 && units > shard.file().size() / elements) {
      refuse(shard.file().path(), fmt::format("is corrupt: it is too short for '{}'", name));
    }
    return shard.locate(name, dtype, units * elements);
  }
};

/// Those that go into the columns of the manifest's n-th key.
std::vector<SavedArray> saved_columns(const Manifest& manifest, std::size_t n) {
  const KeyDescription& key = manifest.keys[n].description;
  const Optimizer* optimizer = manifest.optimizer_of(manifest.keys[n]).get();
  std::vector<SavedArray> arrays;
  for (const std::string_view name : column_names(key, optimizer)) {
    const bool has_rows = key.table && (arrays.empty() || !is_rowwise(*optimizer));
    arrays.push_back({tensor_name(n, name), master_type(key.dtype),
                      has_rows ? static_cast<std::size_t>(key.shape[1]) : 1});
  }
  return arrays;
}

/// A list of an unbounded table's ids in a shard's file. Making one checks that it is all there.
class SavedIds {
 public:
  SavedIds(const SafetensorsFile& shard, std::size_t n, IdArrays names,
           std::vector<SavedArray> beside)
      : file_(shard.file()),
        count_(shard.count(tensor_name(n, names.ids), DType::kInt64)),
        beside_(std::move(beside)) {
    if (count_ == 0 && !shard.contains(beside_.front().name)) return;
    ids_at_ = shard.locate(tensor_name(n, names.ids), DType::kInt64, count_);
    rounds_at_ = shard.locate(tensor_name(n, names.rounds), DType::kInt64, count_);
    for (const SavedArray& array : beside_) beside_at_.push_back(array.locate(shard, count_));
  }

  /// Adds the ids that belong to this rank. It reads no rows where it has none.
  void restore(IdList& list, std::span<const Column> columns, std::size_t rank,
               std::size_t ranks) const {
    const std::size_t chunk_rows = divide_up(kChunkBytes, beside_.front().unit_bytes());
    std::vector<std::int64_t> ids;
    std::vector<std::int64_t> rounds;
    std::vector<std::byte> rows;
    for (std::size_t done = 0; done < count_; done += ids.size()) {
      ids.resize(std::min(chunk_rows, count_ - done));
      read(ids_at_, done, ids);
      const auto is_own = [&](std::int64_t id) { return shard_of_id(id, ranks) == rank; };
      if (std::ranges::none_of(ids, is_own)) continue;
      rounds.resize(ids.size());
      read(rounds_at_, done, rounds);
      std::vector<std::pair<std::size_t, std::size_t>> moves;
      for (std::size_t i = 0; i < ids.size(); ++i) {
        if (is_own(ids[i])) moves.emplace_back(i, list.insert(ids[i], rounds[i], columns));
      }
      for (std::size_t array = 0; array < beside_.size(); ++array) {
        const std::size_t row_bytes = beside_[array].unit_bytes();
        rows.resize(ids.size() * row_bytes);
        file_.read(beside_at_[array] + done * row_bytes, rows);
        for (const auto& [from, to] : moves) {
          std::memcpy(columns[array].row(to), &rows[from * row_bytes], row_bytes);
        }
      }
    }
  }

 private:
  void read(std::uint64_t array_at, std::size_t first, std::span<std::int64_t> into) const {
    file_.read(array_at + first * sizeof(std::int64_t), std::as_writable_bytes(into));
  }

  const File& file_;
  std::size_t count_;
  std::vector<SavedArray> beside_;
  std::uint64_t ids_at_ = 0;
  std::uint64_t rounds_at_ = 0;
  std::vector<std::uint64_t> beside_at_;
};

SavedIds saved_rows(const SafetensorsFile& shard, const Manifest& manifest, std::size_t n) {
  return {shard, n, kHeldArrays, saved_columns(manifest, n)};
}

SavedIds saved_counts(const SafetensorsFile& shard, std::size_t n) {
  return {shard, n, kWaitingArrays, {{tensor_name(n, kWaitingPushesArray), DType::kInt64, 1}}};
}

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
        for (const SavedArray& array : saved_columns(manifest_, n)) {
          std::ignore = array.locate(tensors, saved.part.count);
        }
      }
      if (!description.unbounded) continue;
      std::ignore = saved_rows(tensors, manifest_, n);
      std::ignore = saved_counts(tensors, n);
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
  std::vector<RowLimits> limits(keys.size());
  for (std::size_t n = 0; n < keys.size(); ++n) {
    UnboundedRows* table = keys[n].key_shard.unbounded.get();
    if (table == nullptr) continue;
    const SavedKey& saved = manifest_.keys[n];
    limits[n] = saved.limits == RowLimits{} ? table->limits() : saved.limits;
    table->clear(keys[n].key_shard.columns);
    table->initializer = saved.initializer;
    if (rank_ == 0) table->evicted = saved.evicted;
  }
  for (int shard = 0; shard < saved_ranks_; ++shard) restore_from(shard, keys);
  for (std::size_t n = 0; n < keys.size(); ++n) {
    if (const auto& table = keys[n].key_shard.unbounded) table->set_limits(limits[n]);
  }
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
    if (UnboundedRows* table = key_shard.unbounded.get()) {
      try {
        saved_rows(tensors, manifest_, n).restore(table->held, key_shard.columns, rank_, ranks_);
        saved_counts(tensors, n).restore(table->waiting, {&table->pushes, 1}, rank_, ranks_);
      } catch (const std::bad_alloc&) {
        refuse(folder_, fmt::format("has more rows of the table {} than this rank has memory for",
                                    to_string(key.description.key)));
      }
    }
    const auto copy_part = key.description.table ? copy_rows : copy_range;
    for (const SavedPart& saved : key.parts) {
      if (saved.shard != shard) continue;
      const Column* column = key_shard.columns.data();
      for (const SavedArray& array : saved_columns(manifest_, n)) {
        copy_part({tensors.file(), array.locate(tensors, saved.part.count), saved.part,
                   array.unit_bytes()},
                  key_shard.info->layout.part(rank_), column++->row(0));
      }
    }
  }
}

}  // namespace gradwire::store
