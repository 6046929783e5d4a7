// The C ABI's runtime, groups and handles.
#include <algorithm>
#include <numeric>
#include <span>
#include <string>

#include "bindings/c/boundary.hpp"
#include "gradwire/error.hpp"

using namespace gradwire;
using namespace gradwire::c_abi;

namespace {

Options options_from(const gw_options* options) {
  Options result;
  if (options == nullptr) return result;
  const gw_options& given = read(options, "options");
  if (given.communicator != nullptr) result.communicator = *given.communicator;
  for (const char* const* entry = given.settings; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    const std::size_t equals = setting.find('=');
    if (equals == std::string_view::npos) {
      throw InvalidArgument("the setting '" + std::string(setting) + "' must read name=value");
    }
    result.set(setting.substr(0, equals), setting.substr(equals + 1));
  }
  return result;
}

template <class Object, class Query>
int query(const Object* object, Query ask) noexcept {
  int answer = -1;
  guarded([&] { answer = ask(*not_null(object, "the argument")); });
  return answer;
}

}  // namespace

gw_status gw_init(const gw_options* options, gw_runtime** runtime) {
  return guarded([&] {
    *not_null(runtime, "runtime") = nullptr;
    *runtime = new gw_runtime(options_from(options));
  });
}

gw_status gw_shutdown(gw_runtime* runtime) {
  return guarded([&] { not_null(runtime, "runtime")->runtime.shutdown(); });
}

gw_status gw_abort(gw_runtime* runtime, const char* reason) {
  return guarded([&] { not_null(runtime, "runtime")->runtime.abort(not_null(reason, "reason")); });
}

void gw_runtime_destroy(gw_runtime* runtime) { delete runtime; }

gw_group* gw_world(gw_runtime* runtime) { return runtime == nullptr ? nullptr : &runtime->world; }

int gw_rank(const gw_group* group) {
  return query(group, [](const gw_group& self) { return self.group.rank(); });
}

int gw_size(const gw_group* group) {
  return query(group, [](const gw_group& self) { return self.group.size(); });
}

int gw_local_rank(const gw_runtime* runtime) {
  return query(runtime, [](const gw_runtime& self) { return self.runtime.local_rank(); });
}

int gw_local_size(const gw_runtime* runtime) {
  return query(runtime, [](const gw_runtime& self) { return self.runtime.local_size(); });
}

int gw_cross_rank(const gw_runtime* runtime) {
  return query(runtime, [](const gw_runtime& self) { return self.runtime.cross_rank(); });
}

int gw_cross_size(const gw_runtime* runtime) {
  return query(runtime, [](const gw_runtime& self) { return self.runtime.cross_size(); });
}

gw_status gw_new_group(gw_runtime* runtime, const int* ranks, size_t count, gw_group** group) {
  return guarded([&] {
    *not_null(group, "group") = nullptr;
    const std::span members(not_null(ranks, "ranks"), count);
    *group = new gw_group{
        not_null(runtime, "runtime")->runtime.new_group({members.begin(), members.end()})};
  });
}

gw_status gw_remove_group(gw_runtime* runtime, gw_group* group) {
  return guarded(
      [&] { not_null(runtime, "runtime")->runtime.remove_group(not_null(group, "group")->group); });
}

void gw_group_destroy(gw_group* group) {
  if (group != nullptr && !group->is_world) delete group;
}

gw_status gw_get_stats(const gw_runtime* runtime, gw_stats* stats) {
  return guarded([&] {
    const Stats counters = not_null(runtime, "runtime")->runtime.stats();
    const int last = counters.most_often_last();
    const double cases =
        std::accumulate(counters.times_last.begin(), counters.times_last.end(), 0.0);
    write(stats,
          {.struct_size = sizeof(gw_stats),
           .bytes_sent = counters.bytes_sent,
           .bytes_sent_between_hosts = counters.bytes_sent_between_hosts,
           .bytes_before_compression = counters.bytes_before_compression,
           .bytes_after_compression = counters.bytes_after_compression,
           .operations = counters.operations,
           .seconds_blocked = counters.seconds_blocked,
           .most_often_last = last,
           .share_last = last < 0 ? 0 : static_cast<double>(counters.times_last[last]) / cases},
          "stats");
  });
}

gw_status gw_handle_wait(const gw_handle* handle) {
  return guarded([&] { not_null(handle, "handle")->handle.wait(); });
}

gw_status gw_handle_wait_on(const gw_handle* handle, void* stream) {
  return guarded([&] { not_null(handle, "handle")->handle.wait_on(stream); });
}

gw_status gw_handle_test(const gw_handle* handle, int* done) {
  return guarded([&] { *not_null(done, "done") = not_null(handle, "handle")->handle.done(); });
}

gw_status gw_handle_output(gw_handle* handle, gw_tensor* output) {
  return guarded([&] {
    TensorView result = not_null(handle, "handle")->handle.wait();
    const std::scoped_lock lock(handle->output_mutex);
    if (!handle->output) handle->output = std::move(result);
    write(output, describe(*handle->output), "output");
  });
}

gw_status gw_handle_received_splits(const gw_handle* handle, int64_t* splits, size_t count) {
  return guarded([&] {
    const std::vector<std::int64_t> rows = not_null(handle, "handle")->handle.received_splits();
    if (rows.size() != count) {
      throw InvalidArgument("the operation has " + std::to_string(rows.size()) + " splits, not " +
                            std::to_string(count));
    }
    std::copy(rows.begin(), rows.end(), not_null(splits, "splits"));
  });
}

gw_status gw_handle_sender(const gw_handle* handle, int* sender) {
  return guarded(
      [&] { *not_null(sender, "sender") = not_null(handle, "handle")->handle.sender(); });
}

gw_status gw_handle_on_done(const gw_handle* handle, gw_callback callback, void* context) {
  return guarded([&] {
    if (callback == nullptr) refuse_null("callback");
    // A copy, since a callback that runs at once may destroy the handle.
    const Handle operation = not_null(handle, "handle")->handle;
    operation.on_done([callback, context](const std::exception_ptr& error) {
      const Failure outcome = classify(error);
      callback(outcome.status, outcome.message, context);
    });
  });
}

void gw_handle_destroy(gw_handle* handle) { delete handle; }
