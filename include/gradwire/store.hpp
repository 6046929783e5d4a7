// The parameter server. Every rank is a worker, and its coordinator serves one shard of the keys.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "gradwire/compression.hpp"
#include "gradwire/error.hpp"
#include "gradwire/handle.hpp"
#include "gradwire/store_optimizer.hpp"
#include "gradwire/tensor.hpp"

namespace gradwire {

class Runtime;
namespace store {
class Client;
}

/// A checkpoint could not be written, or is missing, damaged or too new. Every rank gets this.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// A string or an integer. 3 and "3" are different keys.
struct Key {
  // NOLINTBEGIN(google-explicit-constructor): a key is written as its name
  Key(std::string text) : name(std::move(text)) {}
  Key(const char* text) : name(std::string(text)) {}
  template <std::integral Integer>
  Key(Integer number) : name(static_cast<std::int64_t>(number)) {}
  // NOLINTEND(google-explicit-constructor)

  bool operator==(const Key&) const = default;
  bool operator<(const Key& other) const { return name < other.name; }

  std::variant<std::int64_t, std::string> name;
};

/// 3, or 'w' with its quotes.
std::string to_string(const Key& key);

enum class StoreMode : std::uint8_t {
  /// A key is updated once a round, from one push of each worker.
  kSync,
  /// Each push is applied on arrival.
  kAsync,
};

struct StoreOptions {
  StoreMode mode = StoreMode::kSync;
  /// For kAsync: a pull waits while its worker is more than this many pushes ahead of the slowest.
  std::optional<std::int64_t> staleness{};
};

/// As a table's number of rows: any 64-bit id has a row, which appears when it is pushed.
inline constexpr std::nullopt_t kUnbounded = std::nullopt;

/// Which ids of an unbounded table hold a row. The others read as their first values.
struct RowLimits {
  /// An id takes a row in this many-th round that pushes it. Its earlier gradients are dropped.
  std::int64_t admit_after = 1;
  /// A row goes after this many rounds in which nobody has pushed it.
  std::optional<std::int64_t> evict_after_rounds{};
  /// Beyond this many, the rows that were pushed longest ago go.
  std::optional<std::int64_t> max_rows{};

  bool operator==(const RowLimits&) const = default;
};

struct RowCounts {
  std::int64_t held = 0;
  /// Since the table was made, also before a checkpoint.
  std::int64_t admitted = 0;
  std::int64_t evicted = 0;
};

struct TableOptions {
  /// "zeros", "normal:STD", or "uniform:A" for values between -A and A.
  std::string init = "zeros";
  std::uint64_t seed = 0;
  DType dtype = DType::kFloat32;
  /// A row that starts as zeros whatever `init` says, such as an embedding's padding.
  std::optional<std::int64_t> zero_row{};
  RowLimits limits{};
  /// Pretrained rows, in `dtype` and the same on every rank: those of `weight_ids`, or else of the
  /// ids 0, 1, 2, and so on.
  std::optional<TensorView> weight{};
  std::optional<TensorView> weight_ids{};
};

/// The values that `options.init` and `options.seed` draw for one row of a table.
TensorView draw_row(std::int64_t row, std::int64_t width, const TableOptions& options);

/// What a dense push brings to its round.
enum class PushKind : std::uint8_t {
  /// Its gradient, as one term of the sum.
  kTerm,
  /// The term that this worker last sent ahead with stage_async. It names no gradient.
  kStaged,
  /// The sum itself, in place of every worker's term. Of several, the lowest rank's holds.
  kSum,
};

struct SaveOptions {
  /// Whether to replace a checkpoint that is damaged, is newer, or has keys that this store lacks.
  bool overwrite = false;
};

struct LoadOptions {
  /// Whether to refuse a checkpoint that lacks one of this store's keys.
  bool strict = true;
};

struct AccessOptions {
  /// Higher goes first. One key's pushes and pulls keep their order whatever their priorities.
  int priority = 0;
  /// Receives what is pulled, and may be the gradient of a pushpull. If unset, it is allocated
  /// where the gradient or the row ids are: on the host or on the GPU.
  std::optional<TensorView> out{};
  /// For a dense push: replaces the codec that set_gradient_compression chose.
  std::optional<Compression> compression{};
  /// Only a kTerm is compressed.
  PushKind kind = PushKind::kTerm;
  /// For a push to a dense key: has the shards keep the sum of its round, for pull_sum_async.
  bool keep_sum = false;
};

/// One key's part in a call on a list of keys.
struct Access {
  Key key;
  /// A push without one adds nothing to its round. If no worker has one, the key stays as it is.
  std::optional<TensorView> gradient{};
  AccessOptions options{};
  /// Makes a push a row-sparse one of the rows in `gradient`, which pulls nothing.
  std::optional<TensorView> row_ids{};
};

/// The sorted, unique int64 ids of a row-sparse pull, and their rows.
struct Rows {
  TensorView ids;
  TensorView rows;
};
struct PendingRows {
  TensorView ids;
  Handle rows;
};

struct KeyDescription {
  Key key;
  DType dtype = DType::kFloat32;
  Shape shape{};
  /// Whether init_rows made it.
  bool table = false;
  /// Whether it did so with kUnbounded. Its shape is then [0, width].
  bool unbounded = false;
};

/// Any thread may call any method. A call that is refused changes nothing on any shard.
///
/// The collective calls are made by every rank in the same order with the same arguments. Each
/// takes effect after the rounds that all workers have pushed, and before any later push.
class KVStore {
 public:
  /// Collective.
  explicit KVStore(Runtime& runtime, StoreOptions options = {});
  /// Without close(), this worker counts as lost: a round that needs it fails with PeerError.
  ~KVStore();
  KVStore(const KVStore&) = delete;
  KVStore& operator=(const KVStore&) = delete;

  /// Collective. Makes a dense key with rank 0's value. Half types keep float32 masters.
  void init(const Key& key, const TensorView& value);
  /// Collective. Builds a [rows, width] table on its shards. A row depends on the seed and its id.
  void init_rows(const Key& key, std::optional<std::int64_t> rows, std::int64_t width,
                 const TableOptions& options = {});
  /// Collective. Replaces an unbounded table's limits, from its next round on.
  void set_row_limits(const Key& key, const RowLimits& limits);
  /// Those in force. Any other key has the defaults.
  RowLimits row_limits(const Key& key);

  /// Collective. With no optimizer, a round's sum replaces the value. An optimizer of the same
  /// kind as the last one keeps its state. With `keys` it is theirs alone, and otherwise that of
  /// every key that has none of its own.
  void set_optimizer(const Optimizer& optimizer,
                     const std::optional<std::vector<Key>>& keys = std::nullopt);
  /// Collective. Changes the rate that the schedule starts from: of the store's optimizer, or of
  /// `keys`, which then have one of their own.
  void set_learning_rate(double lr, const std::optional<std::vector<Key>>& keys = std::nullopt);
  /// Collective.
  void set_multipliers(const std::vector<Key>& keys, Multipliers multipliers);
  /// Collective. Chooses the codec for dense pushes: of every key, or of `keys`.
  void set_gradient_compression(const Compression& compression,
                                const std::optional<std::vector<Key>>& keys = std::nullopt);

  /// A push ends once its gradient is on its way: it waits for other workers only when this one is
  /// far ahead. If its round then fails, the key's next pull gets the error.
  Handle push_async(const Key& key, TensorView gradient, AccessOptions options = {});
  void push(const Key& key, TensorView gradient, AccessOptions options = {});
  /// A pull sees this worker's earlier pushes: in kSync, exactly their rounds.
  Handle pull_async(const Key& key, AccessOptions options = {});
  TensorView pull(const Key& key, AccessOptions options = {});
  Handle pushpull_async(const Key& key, TensorView gradient, AccessOptions options = {});
  TensorView pushpull(const Key& key, TensorView gradient, AccessOptions options = {});

  /// The same on lists, with a handle or a result for each key. clip_norm spans one list.
  std::vector<Handle> push_async(std::vector<Access> accesses);
  void push(std::vector<Access> accesses);
  std::vector<Handle> pull_async(std::vector<Access> accesses);
  std::vector<TensorView> pull(std::vector<Access> accesses);
  std::vector<Handle> pushpull_async(std::vector<Access> accesses);
  std::vector<TensorView> pushpull(std::vector<Access> accesses);

  /// `row_ids` holds integers in any shape and order, and `rows` a row for each. Repeated rows are
  /// summed. Both are copied before the call returns.
  Handle row_sparse_push_async(const Key& key, const TensorView& row_ids, const TensorView& rows,
                               AccessOptions options = {});
  void row_sparse_push(const Key& key, const TensorView& row_ids, const TensorView& rows,
                       AccessOptions options = {});
  PendingRows row_sparse_pull_async(const Key& key, const TensorView& row_ids,
                                    const AccessOptions& options = {});
  Rows row_sparse_pull(const Key& key, const TensorView& row_ids,
                       const AccessOptions& options = {});
  /// The rows of several keys in one trip. Each access has row ids.
  std::vector<PendingRows> row_sparse_pull_async(const std::vector<Access>& accesses);

  /// Like a pull, these three follow this worker's pushes, and need no call from any other.
  RowCounts row_counts(const Key& table);
  /// The ids that hold a row in an unbounded table, ascending, as int64.
  TensorView row_ids(const Key& table);
  /// Replaces `path` with a safetensors file of the values of `keys`, or of all. A dense key has
  /// its own name, a table "KEY.weight" and, if it is unbounded, "KEY.ids". Only the ids and a few
  /// rows are in memory at a time.
  void export_values(const std::string& path,
                     const std::optional<std::vector<Key>>& keys = std::nullopt);

  /// Replaces the value that the key's next update, or the next save, starts from, and keeps the
  /// optimizer's state. Pulls until then still see the last update's result, so that all workers
  /// get the same. If several workers overwrite a key, the lowest rank's value holds.
  Handle overwrite_async(const Key& key, TensorView value, AccessOptions options = {});
  /// Sends a dense key's gradient ahead, uncompressed. It waits on the shards for a kStaged push,
  /// and has no effect without one. Staging again replaces it.
  Handle stage_async(const Key& key, TensorView gradient, AccessOptions options = {});
  /// In kSync, the sum that a dense key's next round would have, with no update. It waits until
  /// every other worker has made this call too, or has pushed that round.
  Handle preview_async(Access access);
  /// The summed gradient of this worker's last round, if a push asked to keep it, and else zeros.
  Handle pull_sum_async(const Key& key, AccessOptions options = {});
  /// How many other workers have pushed the key's next round, and so wait for this one.
  int pushes_waiting(const Key& key);

  /// The rate of the key's next update. Like a pull, it follows this worker's pushes.
  double learning_rate(const Key& key);

  /// Collective, on a folder that all ranks share. The checkpoint there is replaced atomically.
  void save(const std::string& folder, SaveOptions options = {});
  /// Collective, for hosts that share no disk: each rank writes its shard into a new folder of its
  /// own. Those folders, merged, are a checkpoint once the returned text is their `manifest.json`.
  [[nodiscard]] std::string save_shard(const std::string& folder);
  /// Collective. Restores the optimizers, the codecs and the saved keys, making those it must.
  void load(const std::string& folder, LoadOptions options = {});

  /// Waits for this worker's operations, after which it holds no round up. Its shard serves until
  /// every worker has closed. Calling it again does nothing.
  void close();

  [[nodiscard]] StoreOptions options() const;
  /// The store's, or the one that updates `key`.
  [[nodiscard]] std::optional<Optimizer> optimizer(const std::optional<Key>& key = {}) const;
  /// The codec of the key's dense pushes.
  [[nodiscard]] Compression gradient_compression(const Key& key) const;
  /// In the order in which they were made.
  [[nodiscard]] std::vector<KeyDescription> keys() const;

 private:
  std::unique_ptr<store::Client> client_;
};

}  // namespace gradwire
