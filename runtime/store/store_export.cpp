// How one worker reads a store's keys out: a table's counts and ids, and a file of the values.
#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <random>

#include "common/text.hpp"
#include "runtime/store/checkpoint/safetensors.hpp"
#include "runtime/store/client.hpp"
#include "runtime/store/service/worker/access.hpp"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

/// The rows that are on their way at a time, in so many pulls. They must fill a long link.
constexpr std::size_t kPullBytes = std::size_t{4} << 20;
constexpr std::size_t kPullsUnderWay = 4;

/// For each shard, the rows that it holds and has evicted.
TensorView count_rows(store::Client& client, const store::KeyInfo& table) {
  if (!table.table) {
    throw InvalidArgument(fmt::format("{} is a dense key, not a table", to_string(table.key)));
  }
  return client.submit(number_transfer(table, store::Verb::kRowCounts)).wait();
}

void append(store::File& file, const TensorView& tensor) {
  file.append({store::address(tensor), tensor.bytes()});
}

/// Appends the rows of `ids`, or with none those of a fixed table.
void append_rows(store::File& file, KVStore& store, const store::KeyInfo& table,
                 const std::optional<TensorView>& ids) {
  const std::size_t rows = ids ? ids->count() : table.shape[0];
  const std::size_t step = divide_up(kPullBytes, table.row_width() * size_of(table.dtype) + 32);
  std::deque<Handle> pulls;
  for (std::size_t first = 0; first < rows || !pulls.empty();) {
    if (first == rows || pulls.size() == kPullsUnderWay) {
      append(file, pulls.front().wait());
      pulls.pop_front();
      continue;
    }
    std::vector<std::int64_t> some(std::min(step, rows - first));
    if (ids) {
      std::ranges::copy(ids->values<std::int64_t>().subspan(first, some.size()), some.begin());
    } else {
      std::iota(some.begin(), some.end(), first);
    }
    pulls.push_back(store.row_sparse_pull_async(table.key, view(some)).rows);
    first += some.size();
  }
}

std::string plain_name(const Key& key) {
  return std::visit([](const auto& name) { return fmt::format("{}", name); }, key.name);
}

void write_values(store::File& file, KVStore& store, const std::vector<store::KeyPointer>& keys) {
  store::NamedTensors tensors;
  std::map<std::string, std::function<void()>> writers{{"__metadata__", nullptr}};
  for (const store::KeyPointer& key : keys) {
    const auto add = [&](std::string_view suffix, DType dtype, Shape shape, auto write) {
      const std::string name = plain_name(key->key).append(suffix);
      if (!writers.emplace(name, write).second) {
        throw InvalidArgument(
            fmt::format("an export cannot have two tensors named '{}': put {} in another file",
                        name, to_string(key->key)));
      }
      tensors.emplace_back(name, TensorView{.dtype = dtype, .shape = std::move(shape)});
    };
    if (!key->table) {
      add("", key->dtype, key->shape, [&] { append(file, store.pull(key->key)); });
      continue;
    }
    const auto ids = key->unbounded ? std::optional(store.row_ids(key->key)) : std::nullopt;
    if (ids) add(".ids", DType::kInt64, ids->shape, [&, ids] { append(file, *ids); });
    add(".weight", key->dtype, {ids ? ids->shape[0] : key->shape[0], key->shape[1]},
        [&, ids] { append_rows(file, store, *key, ids); });
  }
  begin_safetensors(file, tensors, {{"format", "gradwire-values"}, {"version", "1"}});
  for (const auto& [name, tensor] : tensors) writers.at(name)();
  file.sync();
}

}  // namespace

RowCounts KVStore::row_counts(const Key& table) {
  const TensorView by_shard = count_rows(*client_, *client_->catalog.at(table));
  const std::span<const double> numbers = by_shard.values<double>();
  RowCounts counts;
  for (std::size_t i = 0; i < numbers.size(); i += 2) {
    counts.held += static_cast<std::int64_t>(numbers[i]);
    counts.evicted += static_cast<std::int64_t>(numbers[i + 1]);
  }
  counts.admitted = counts.held + counts.evicted;
  return counts;
}

TensorView KVStore::row_ids(const Key& table) {
  const store::KeyPointer info = client_->catalog.at(table);
  if (!info->unbounded) {
    throw InvalidArgument(fmt::format("only a table with no fixed size lists its ids, and {} is {}",
                                      to_string(table), describe(*info)));
  }
  const TensorView counts = count_rows(*client_, *info);
  std::vector<std::size_t> rows(client_->size);
  for (std::size_t shard = 0; shard < rows.size(); ++shard) {
    rows[shard] = static_cast<std::size_t>(counts.values<double>()[2 * shard]);
  }
  TensorView ids =
      client_->submit(ids_transfer(*info, rows, client_->catalog.fragment_bytes())).wait();
  const std::span<std::int64_t> all = ids.values<std::int64_t>();
  std::ranges::sort(all);
  ids.shape = {std::unique(all.begin(), all.end()) - all.begin()};
  return ids;
}

void KVStore::export_values(const std::string& path, const std::optional<std::vector<Key>>& keys) {
  check_path(path);
  const std::vector<store::KeyPointer> chosen = client_->catalog.keys(keys);
  std::error_code error;
  if (fs::path(path).filename().empty() || fs::is_directory(path, error)) {
    throw InvalidArgument(fmt::format("an export needs the name of a file, not '{}'", path));
  }
  // Several ranks may be writing the same file.
  const fs::path draft = fmt::format("{}.{:08x}.draft", path, std::random_device()());
  try {
    store::File file(draft, store::File::Mode::kWrite);
    write_values(file, *this, chosen);
    fs::rename(draft, path, error);
    if (error) store::refuse(path, "cannot be replaced: " + error.message());
  } catch (...) {
    fs::remove(draft, error);
    throw;
  }
}

}  // namespace gradwire
