#include "runtime/store/checkpoint/manifest.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "runtime/store/model/optimizer.hpp"

namespace gradwire::store {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kFormat = "gradwire-store";
constexpr int kMaxDepth = 8;
constexpr std::int64_t kMaxCount = std::int64_t{1} << 60;

/// Over the compact text with sorted fields, so that reformatting the file does no harm.
std::uint32_t checksum(const Json& json) {
  const std::string text = json.dump();
  Fingerprint fingerprint;
  fingerprint.add(std::as_bytes(std::span(text)));
  return fingerprint.crc32;
}

void require(bool holds, std::string_view complaint) {
  if (!holds) throw InvalidArgument(std::string(complaint));
}

bool is_ours(const Json& json) {
  return json.is_object() && json.contains("format") && json["format"] == kFormat;
}

std::int64_t read_count(const Json& json) {
  require(json.is_number_unsigned() && json.get<std::uint64_t>() <= kMaxCount,
          "a count is out of range");
  return json.get<std::int64_t>();
}

Json write_codec(const std::optional<Compression>& compression) {
  return compression ? Json(to_string(*compression)) : Json();
}

std::optional<Compression> read_codec(const Json& owner) {
  const Json codec = owner.value("compression", Json());
  if (codec.is_null()) return std::nullopt;
  return Compression::parse(codec.get<std::string>());
}

// set_learning_rate may have moved the rate from a piecewise schedule's own, so both name it.
Json write_optimizer(const OptimizerPointer& optimizer) {
  if (!optimizer) return {};
  Json json = Json::parse(to_string(*optimizer));
  json["lr"] = optimizer->lr.value();
  return json;
}

OptimizerPointer read_optimizer(const Json& owner) {
  const Json json = owner.value("optimizer", Json());
  if (json.is_null()) return nullptr;
  Optimizer optimizer = Optimizer::parse(json.dump());
  optimizer.lr = json.at("lr").get<double>();
  return std::make_shared<const Optimizer>(std::move(optimizer));
}

Json write_unbounded(const SavedKey& key) {
  const auto or_null = [](std::optional<std::int64_t> number) {
    return number ? Json(*number) : Json();
  };
  return {{"init", key.initializer.spec()},
          {"seed", key.initializer.seed()},
          {"zero_row", or_null(key.initializer.zero_row())},
          {"admit_after", key.limits.admit_after},
          {"evict_after_rounds", or_null(key.limits.evict_after_rounds)},
          {"max_rows", or_null(key.limits.max_rows)},
          {"evicted", key.evicted}};
}

void read_unbounded(const Json& json, SavedKey& key) {
  const auto integer = [&](const char* name) {
    const Json& number = json.at(name);
    require(number.is_null() || number.is_number_integer(), "a table's setting is no integer");
    return number.is_null() ? std::nullopt : std::optional(number.get<std::int64_t>());
  };
  KeyDescription& table = key.description;
  table.unbounded = true;
  require(table.table && table.shape[0] == 0 && table.shape[1] > 0 && is_floating(table.dtype),
          "an unbounded table has a wrong shape or type");
  key.initializer = {json.at("init").get<std::string>(),
                     static_cast<std::uint64_t>(integer("seed").value_or(0)), integer("zero_row")};
  key.limits = {integer("admit_after").value_or(0), integer("evict_after_rounds"),
                integer("max_rows")};
  validate(table, key.limits);
  key.evicted = read_count(json.at("evicted"));
}

Json write_key(const SavedKey& key) {
  const KeyDescription& description = key.description;
  Json json{{"key", std::visit([](const auto& name) { return Json(name); }, description.key.name)},
            {"dtype", to_string(description.dtype)},
            {"shape", description.shape},
            {"table", description.table},
            {"lr_multiplier", key.multipliers.lr},
            {"weight_decay_multiplier", key.multipliers.weight_decay},
            {"compression", write_codec(key.compression)},
            {"optimizer", write_optimizer(key.optimizer)},
            {"rounds", key.progress.rounds},
            {"pushes", key.progress.pushes},
            {"updates", key.progress.updates}};
  if (description.unbounded) json["unbounded"] = write_unbounded(key);
  if (description.table) return json;
  Json& parts = json["parts"] = Json::array();
  for (const auto& [shard, part] : key.parts) {
    parts.push_back({{"shard", shard}, {"first", part.first}, {"count", part.count}});
  }
  return json;
}

std::vector<SavedPart> read_dense_parts(const Json& json, std::size_t elements, int shards) {
  std::vector<SavedPart> parts;
  std::size_t covered = 0;
  for (const Json& part : json) {
    const std::int64_t shard = read_count(part.at("shard"));
    const auto first = static_cast<std::size_t>(read_count(part.at("first")));
    const auto count = static_cast<std::size_t>(read_count(part.at("count")));
    require(shard < shards && first == covered && count <= elements - covered,
            "a key's parts do not fit together");
    parts.push_back({static_cast<int>(shard), {first, 1, count}});
    covered += count;
  }
  require(covered == elements, "a key's parts do not cover it");
  return parts;
}

SavedKey read_key(const Json& json, int shards) {
  const Json& name = json.at("key");
  require(name.is_string() || name.is_number_integer(), "a key is neither text nor an integer");
  SavedKey key{{.key = name.is_string() ? Key(name.get<std::string>()) : name.get<std::int64_t>(),
                .dtype = parse_dtype(json.at("dtype").get<std::string>()),
                .table = json.at("table").get<bool>()}};
  Shape& shape = key.description.shape;
  for (const Json& extent : json.at("shape")) shape.push_back(read_count(extent));
  std::uint64_t anything = 0;
  validate(TensorView{.data = &anything, .shape = shape});

  key.multipliers = {json.at("lr_multiplier").get<double>(),
                     json.at("weight_decay_multiplier").get<double>()};
  require_non_negative("lr_multiplier", key.multipliers.lr);
  require_non_negative("weight_decay_multiplier", key.multipliers.weight_decay);
  key.progress = {read_count(json.at("rounds")), read_count(json.at("pushes")),
                  read_count(json.at("updates"))};
  key.compression = read_codec(json);
  const DType dtype = key.description.dtype;
  require(!key.compression || !key.compression->enabled() ||
              (!key.description.table && (dtype == DType::kFloat32 || is_half(dtype))),
          "a key has a codec that cannot carry it");
  if (key.description.table) {
    require(shape.size() == 2, "a table does not have two dimensions");
    key.parts = saved_parts(Layout::table(shape[0], shape[1], shards));
  } else {
    key.parts = read_dense_parts(json.at("parts"), element_count(shape), shards);
  }
  key.optimizer = read_optimizer(json);
  if (json.contains("unbounded")) read_unbounded(json["unbounded"], key);
  return key;
}

Manifest read_manifest(const Json& json) {
  Manifest manifest{.generation = read_count(json.at("generation")),
                    .optimizer = read_optimizer(json),
                    .compression = read_codec(json)};
  for (const Json& shard : json.at("shards")) {
    manifest.shards.push_back({static_cast<std::uint64_t>(read_count(shard.at("bytes"))),
                               static_cast<std::uint32_t>(read_count(shard.at("crc32")))});
  }
  require(!manifest.shards.empty(), "it lists no shard");
  std::set<Key> seen;
  for (const Json& key : json.at("keys")) {
    manifest.keys.push_back(read_key(key, static_cast<int>(manifest.shards.size())));
    require(seen.insert(manifest.keys.back().description.key).second, "it lists a key twice");
  }
  return manifest;
}

}  // namespace

std::vector<SavedPart> saved_parts(const Layout& layout) {
  std::vector<SavedPart> parts;
  for (int shard = 0; shard < static_cast<int>(layout.ranks()); ++shard) {
    if (const Part part = layout.part(shard); part.count > 0) parts.push_back({shard, part});
  }
  std::sort(parts.begin(), parts.end(), [](const SavedPart& left, const SavedPart& right) {
    return left.part.first < right.part.first;
  });
  return parts;
}

std::vector<KeyDescription> Manifest::descriptions() const {
  std::vector<KeyDescription> all;
  all.reserve(keys.size());
  for (const SavedKey& key : keys) all.push_back(key.description);
  return all;
}

std::string name_unmatched(const std::vector<KeyDescription>& keys,
                           const std::vector<KeyDescription>& others) {
  constexpr std::size_t kMostNamed = 5;
  std::set<std::pair<Key, std::string>> known;
  for (const KeyDescription& other : others) known.emplace(other.key, describe(other));
  std::vector<std::string> names;
  for (const KeyDescription& key : keys) {
    if (!known.contains({key.key, describe(key)})) names.push_back(to_string(key.key));
  }
  if (names.size() <= kMostNamed) return fmt::format("{}", fmt::join(names, ", "));
  return fmt::format("{} and {} more", fmt::join(std::span(names).first(kMostNamed), ", "),
                     names.size() - kMostNamed);
}

std::string format_manifest(const Manifest& manifest) {
  Json json{{"format", kFormat},
            {"version", kCheckpointVersion},
            {"generation", manifest.generation},
            {"optimizer", write_optimizer(manifest.optimizer)},
            {"compression", write_codec(manifest.compression)},
            {"keys", Json::array()}};
  for (const Fingerprint& shard : manifest.shards) {
    json["shards"].push_back({{"bytes", shard.bytes}, {"crc32", shard.crc32}});
  }
  for (const SavedKey& key : manifest.keys) json["keys"].push_back(write_key(key));
  const std::uint32_t crc32 = checksum(json);
  json["crc32"] = crc32;
  return json.dump(1) + "\n";
}

Manifest parse_manifest(std::string_view text, const std::filesystem::path& path) {
  try {
    Json json = Json::parse(text, [](int depth, Json::parse_event_t, Json&) {
      require(depth <= kMaxDepth, "it is nested too deeply");
      return true;
    });
    if (!is_ours(json)) refuse(path, "is not the manifest of a gradwire checkpoint");
    if (const std::int64_t version = read_count(json.at("version")); version > kCheckpointVersion) {
      refuse(path, fmt::format("has version {}, newer than the {} that this gradwire reads: "
                               "upgrade gradwire",
                               version, kCheckpointVersion));
    }
    const std::int64_t crc32 = read_count(json.at("crc32"));
    json.erase("crc32");
    require(crc32 == checksum(json), "its checksum is wrong");
    return read_manifest(json);
  } catch (const Json::exception& error) {
    refuse(path, fmt::format("is truncated or corrupt: {}", error.what()));
  } catch (const InvalidArgument& error) {
    refuse(path, fmt::format("is corrupt: {}", error.what()));
  }
}

bool is_foreign_manifest(std::string_view text) {
  const Json json = Json::parse(text, nullptr, false);
  return !json.is_discarded() && !is_ours(json);
}

bool fits_manifest(const std::string& text) {
  // Only valid text comes out the same whether bad bytes are replaced or dropped.
  const Json json = text;
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) ==
         json.dump(-1, ' ', false, Json::error_handler_t::ignore);
}

}  // namespace gradwire::store
