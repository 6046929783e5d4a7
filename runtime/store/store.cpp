// KVStore's life, and the calls that a worker makes on its own: pushes and pulls.
#include "gradwire/store.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "collectives/shm/shared_memory.hpp"
#include "runtime/driver.hpp"
#include "runtime/store/collective_call.hpp"
#include "runtime/store/service/worker/access.hpp"
#include "runtime/store/service/worker/device_leg.hpp"

namespace gradwire {

using store::Transfer;
using store::Verb;

namespace {

StoreOptions checked(StoreOptions options) {
  if (options.staleness && options.mode != StoreMode::kAsync) {
    throw InvalidArgument("staleness applies to an async store: in a sync one nobody is stale");
  }
  if (options.staleness.value_or(0) < 0) {
    throw InvalidArgument(fmt::format("staleness must not be negative: {}", *options.staleness));
  }
  return options;
}

/// Gives the ranks of each host cells in common, if all of them can attach.
void share_memory(store::Client& client, store::CollectiveCall& call) {
  constexpr std::size_t kMostCellBytes = std::size_t{1} << 20;
  const Connection& connection = client.driver().connection();
  const Topology& topology = client.driver().topology();
  if (!connection.settings.shared_memory || topology.hosts() == topology.size()) return;
  const std::vector<int>& neighbours = topology.neighbours();
  const std::size_t cell_bytes = std::min(client.catalog.fragment_bytes(), kMostCellBytes);
  const std::size_t bytes = SharedCells::mapping_bytes(neighbours.size(), cell_bytes);
  const bool creates = client.rank == neighbours.front();
  std::optional<SharedMemory> segment;
  const auto keys = call.gather([&] { return creates ? segment.emplace(bytes).key() : ""; });
  const auto problems = call.gather([&] {
    return (segment ? *segment : segment.emplace(bytes, keys[neighbours.front()])).problem();
  });
  const auto failed =
      std::ranges::find_if(neighbours, [&](int rank) { return !problems[rank].empty(); });
  call.together([&] {
    if (failed == neighbours.end()) {
      client.with_service([&](store::StoreService& service) {
        service.payloads().use({segment.value().mapping(), neighbours, cell_bytes});
      });
    } else if (creates) {
      connection.log(
          Severity::kWarning,
          fmt::format("the store goes through MPI inside this host, more slowly: rank {} {}",
                      *failed, problems[*failed]));
    }
  });
}

void require_pushable(const store::Client& client, const store::KeyInfo& key) {
  const store::OptimizerPointer optimizer = client.catalog.optimizer(key);
  if (!optimizer && client.options.mode == StoreMode::kAsync) {
    throw StateError(
        fmt::format("cannot push {}: an async store applies each push with an optimizer, so call "
                    "set_optimizer first",
                    to_string(key.key)));
  }
  if (optimizer) store::require_updatable(key, *optimizer);
}

Transfer push_transfer(const store::Catalog& catalog, const store::KeyInfo& key, Verb verb,
                       std::optional<TensorView> gradient, AccessOptions options) {
  if (!gradient && options.kind == PushKind::kTerm) return empty_push_transfer(key, options);
  if (!options.compression && options.kind == PushKind::kTerm)
    options.compression = catalog.compression(key);
  return whole_transfer(key, verb, std::move(gradient), options, catalog.fragment_bytes());
}

Transfer row_transfer(const store::Client& client, const store::KeyInfo& key,
                      const TensorView& row_ids, const TensorView& rows, AccessOptions options) {
  const store::Catalog& catalog = client.catalog;
  if (!options.compression && catalog.has_own_codec(key)) {
    options.compression = catalog.compression(key);  // to be refused
  }
  gpu::Port& gpu = client.gpu();
  return row_push_transfer(key, store::fetch(row_ids, gpu), store::fetch(rows, gpu), options,
                           catalog.fragment_bytes());
}

/// Checks every access before it submits any.
std::vector<Handle> submit(store::Client& client, Verb verb, std::vector<Access> accesses,
                           bool will_wait = false) {
  const store::Catalog& catalog = client.catalog;
  std::vector<Transfer> transfers;
  std::vector<Handle> handles;
  std::set<std::size_t> pushed;
  for (auto& [name, gradient, options, row_ids] : accesses) {
    const store::KeyPointer key = catalog.at(name);
    if (row_ids && !(pushes(verb) && gradient)) {
      throw InvalidArgument(
          fmt::format("row ids for {} go with a push of their rows", to_string(name)));
    }
    // A pushpull shares its fragments only if each one carries a whole piece both ways.
    const bool covers_pieces = !key->table && (gradient || options.kind == PushKind::kStaged);
    const bool pulls_apart =
        !pushes(verb) || (verb == Verb::kPushPull && !row_ids && !covers_pieces);
    const std::optional<TensorView> like = options.out ? std::nullopt : gradient;
    if (pushes(verb)) {
      require_pushable(client, *key);
      if (!pushed.insert(key->id).second) {
        throw InvalidArgument(
            fmt::format("one push names {} twice: sum its gradients first", to_string(name)));
      }
      AccessOptions for_push = options;
      if (pulls_apart) for_push.out.reset();
      transfers.push_back(row_ids
                              ? row_transfer(client, *key, *row_ids, *gradient, std::move(for_push))
                              : push_transfer(catalog, *key, pulls_apart ? Verb::kPush : verb,
                                              std::move(gradient), std::move(for_push)));
      if (pulls_apart) add_device_leg(transfers.back(), client.gpu(), nullptr);
      options.compression.reset();
    }
    if (pulls_apart) {
      transfers.push_back(whole_transfer(*key, pushes(verb) ? Verb::kPull : verb, {}, options,
                                         catalog.fragment_bytes()));
    }
    add_device_leg(transfers.back(), client.gpu(), like && pushes(verb) ? &*like : nullptr);
    handles.push_back(client.handle(transfers.back().completion));
  }
  client.submit(std::move(transfers), will_wait);
  return handles;
}

/// For the verbs that write all of a key outside its rounds.
Handle submit_write(store::Client& client, Verb verb, Access access) {
  const store::Catalog& catalog = client.catalog;
  Transfer transfer = whole_transfer(*catalog.at(access.key), verb, access.gradient, access.options,
                                     catalog.fragment_bytes());
  add_device_leg(transfer, client.gpu(),
                 access.gradient && !access.options.out ? &*access.gradient : nullptr);
  return client.submit(std::move(transfer));
}

/// The caller may free its tensors once this throws, so one key's error waits for the others.
std::vector<TensorView> wait_all(const std::vector<Handle>& handles) {
  std::vector<TensorView> results;
  std::exception_ptr first_error;
  for (const Handle& handle : handles) {
    try {
      results.push_back(handle.wait());
    } catch (const Error&) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
  return results;
}

}  // namespace

KVStore::KVStore(Runtime& runtime, StoreOptions options)
    : client_(std::make_unique<store::Client>(runtime, checked(options))) {
  std::string arguments = options.mode == StoreMode::kSync ? "sync" : "async";
  if (options.staleness) arguments += fmt::format(", staleness={}", *options.staleness);
  store::CollectiveCall call(*client_, "KVStore");
  call.agree(arguments);
  share_memory(*client_, call);
}

KVStore::~KVStore() = default;

Handle KVStore::push_async(const Key& key, TensorView gradient, AccessOptions options) {
  return push_async({Access{key, std::move(gradient), std::move(options)}}).front();
}

void KVStore::push(const Key& key, TensorView gradient, AccessOptions options) {
  push_async(key, std::move(gradient), std::move(options)).wait();
}

Handle KVStore::pull_async(const Key& key, AccessOptions options) {
  return submit(*client_, Verb::kPull, {Access{key, {}, std::move(options)}}).front();
}

TensorView KVStore::pull(const Key& key, AccessOptions options) {
  return pull({Access{key, {}, std::move(options)}}).front();
}

Handle KVStore::pushpull_async(const Key& key, TensorView gradient, AccessOptions options) {
  return pushpull_async({Access{key, std::move(gradient), std::move(options)}}).front();
}

TensorView KVStore::pushpull(const Key& key, TensorView gradient, AccessOptions options) {
  return pushpull({Access{key, std::move(gradient), std::move(options)}}).front();
}

std::vector<Handle> KVStore::push_async(std::vector<Access> accesses) {
  return submit(*client_, Verb::kPush, std::move(accesses));
}

void KVStore::push(std::vector<Access> accesses) { wait_all(push_async(std::move(accesses))); }

std::vector<Handle> KVStore::pull_async(std::vector<Access> accesses) {
  return submit(*client_, Verb::kPull, std::move(accesses));
}

std::vector<TensorView> KVStore::pull(std::vector<Access> accesses) {
  return wait_all(submit(*client_, Verb::kPull, std::move(accesses), /*will_wait=*/true));
}

std::vector<Handle> KVStore::pushpull_async(std::vector<Access> accesses) {
  return submit(*client_, Verb::kPushPull, std::move(accesses));
}

std::vector<TensorView> KVStore::pushpull(std::vector<Access> accesses) {
  return wait_all(submit(*client_, Verb::kPushPull, std::move(accesses), /*will_wait=*/true));
}

Handle KVStore::row_sparse_push_async(const Key& key, const TensorView& row_ids,
                                      const TensorView& rows, AccessOptions options) {
  return push_async({Access{key, rows, std::move(options), row_ids}}).front();
}

void KVStore::row_sparse_push(const Key& key, const TensorView& row_ids, const TensorView& rows,
                              AccessOptions options) {
  row_sparse_push_async(key, row_ids, rows, std::move(options)).wait();
}

PendingRows KVStore::row_sparse_pull_async(const Key& key, const TensorView& row_ids,
                                           const AccessOptions& options) {
  return row_sparse_pull_async({Access{key, {}, options, row_ids}}).front();
}

std::vector<PendingRows> KVStore::row_sparse_pull_async(const std::vector<Access>& accesses) {
  const store::Catalog& catalog = client_->catalog;
  gpu::Port& gpu = client_->gpu();
  std::vector<Transfer> transfers;
  std::vector<PendingRows> pending;
  for (const auto& [key, gradient, options, row_ids] : accesses) {
    if (gradient || !row_ids) {
      throw InvalidArgument(
          fmt::format("a row-sparse pull of {} takes row ids, and no gradient", to_string(key)));
    }
    auto [ids, transfer] = row_pull_transfer(*catalog.at(key), store::fetch(*row_ids, gpu), options,
                                             catalog.fragment_bytes());
    add_device_leg(transfer, gpu, options.out ? nullptr : &*row_ids);
    pending.push_back(
        {store::place_like(ids, *row_ids, gpu), client_->handle(transfer.completion)});
    transfers.push_back(std::move(transfer));
  }
  client_->submit(std::move(transfers));
  return pending;
}

Rows KVStore::row_sparse_pull(const Key& key, const TensorView& row_ids,
                              const AccessOptions& options) {
  const PendingRows pending = row_sparse_pull_async(key, row_ids, options);
  return {pending.ids, pending.rows.wait()};
}

Handle KVStore::overwrite_async(const Key& key, TensorView value, AccessOptions options) {
  return submit_write(*client_, Verb::kOverwrite, {key, std::move(value), std::move(options)});
}

Handle KVStore::stage_async(const Key& key, TensorView gradient, AccessOptions options) {
  return submit_write(*client_, Verb::kStage, {key, std::move(gradient), std::move(options)});
}

Handle KVStore::preview_async(Access access) {
  if (client_->options.mode != StoreMode::kSync) {
    throw StateError("an async store has no rounds, and so no sum to preview");
  }
  return submit_write(*client_, Verb::kPreview, std::move(access));
}

Handle KVStore::pull_sum_async(const Key& key, AccessOptions options) {
  return submit(*client_, Verb::kSum, {Access{key, {}, std::move(options)}}).front();
}

int KVStore::pushes_waiting(const Key& key) {
  const Handle count = client_->submit(number_transfer(*client_->catalog.at(key), Verb::kWaiting));
  return static_cast<int>(count.wait().values<double>().front());
}

double KVStore::learning_rate(const Key& key) {
  const store::KeyPointer info = client_->catalog.at(key);
  if (!client_->catalog.optimizer(*info)) {
    throw StateError("the store has no learning rate: call set_optimizer first");
  }
  return client_->submit(number_transfer(*info, Verb::kRate)).wait().values<double>().front();
}

void KVStore::close() { client_->close(); }

StoreOptions KVStore::options() const { return client_->options; }

std::optional<Optimizer> KVStore::optimizer(const std::optional<Key>& key) const {
  const store::Catalog& catalog = client_->catalog;
  const auto found = key ? catalog.optimizer(*catalog.at(*key)) : catalog.chosen_optimizer(nullptr);
  return found ? std::optional(*found) : std::nullopt;
}

Compression KVStore::gradient_compression(const Key& key) const {
  return client_->catalog.compression(*client_->catalog.at(key));
}

std::vector<KeyDescription> KVStore::keys() const {
  std::vector<KeyDescription> descriptions;
  for (const store::KeyPointer& key : client_->catalog.keys()) descriptions.push_back(*key);
  return descriptions;
}

}  // namespace gradwire
