// The C ABI's collectives and residuals.
#include <algorithm>
#include <string>

#include "bindings/c/boundary.hpp"
#include "gradwire/error.hpp"
#include "gradwire/limits.hpp"

using namespace gradwire;
using namespace gradwire::c_abi;

namespace {

static_assert(GW_AVERAGE == int{static_cast<std::uint8_t>(ReduceOp::kAverage)});
static_assert(GW_PRODUCT == int{static_cast<std::uint8_t>(ReduceOp::kProduct)});

static_assert(GW_SKETCH_SIZE == kSketchSize);

constexpr gw_op_options kDefaults = GW_OP_OPTIONS_INIT;

// The arguments that every collective has.
class Call {
 public:
  Call(gw_group* group, const gw_tensor* out, const gw_op_options* options, gw_handle** handle)
      : group_(not_null(group, "group")->group),
        given_(options == nullptr ? kDefaults : read(options, "options")),
        out_(out_from(out, handle == nullptr)) {}

  [[nodiscard]] Group& group() const { return group_; }

  [[nodiscard]] ReduceOptions reducing() const {
    if (given_.op < GW_SUM || given_.op > GW_PRODUCT) {
      throw InvalidArgument(std::to_string(given_.op) + " is not an op, such as GW_SUM");
    }
    return {.name = name(),
            .priority = given_.priority,
            .out = out_,
            .op = static_cast<ReduceOp>(given_.op),
            .prescale = given_.prescale,
            .postscale = given_.postscale,
            .compression = codec()};
  }

  [[nodiscard]] OpOptions moving() const {
    if (given_.prescale != 1 || given_.postscale != 1 || codec().enabled()) {
      throw InvalidArgument("only a reduction takes a prescale, a postscale or a compression");
    }
    return {.name = name(), .priority = given_.priority, .out = out_};
  }

 private:
  [[nodiscard]] const char* name() const { return given_.name == nullptr ? "" : given_.name; }
  [[nodiscard]] Compression codec() const {
    return given_.compression == nullptr ? Compression{} : Compression::parse(given_.compression);
  }

  Group& group_;
  const gw_op_options& given_;
  std::optional<TensorView> out_;
};

// Runs `start`, which returns a Handle. After a failure the caller's handle is null.
template <class Start>
gw_status submit(gw_handle** handle, Start start) {
  if (handle != nullptr) *handle = nullptr;
  return guarded([&] { deliver(start(), handle); });
}

}  // namespace

gw_status gw_allreduce(gw_group* group, const gw_tensor* input, const gw_tensor* out,
                       const gw_op_options* options, gw_handle** handle) {
  if (handle == nullptr) {  // the blocking form spares a small tensor the coordinator's wake-up
    return guarded([&] {
      const Call call(group, out, options, handle);
      call.group().allreduce(view_from(input, "input"), call.reducing());
    });
  }
  return submit(handle, [&] {
    const Call call(group, out, options, handle);
    return call.group().allreduce_async(view_from(input, "input"), call.reducing());
  });
}

gw_status gw_allreduce_in_norm(gw_group* group, const gw_tensor* input, const gw_tensor* out,
                               const gw_op_options* options, gw_handle** handle) {
  return submit(handle, [&] {
    const Call call(group, out, options, handle);
    ReduceOptions reducing = call.reducing();
    reducing.in_norm = true;
    return call.group().allreduce_async(view_from(input, "input"), std::move(reducing));
  });
}

gw_status gw_squared_norm(gw_group* group, const char* const* members, size_t count,
                          const char* name, const gw_tensor* out, gw_handle** handle) {
  return submit(handle, [&] {
    std::vector<std::string> names;
    names.reserve(count);
    for (size_t i = 0; i < count; ++i) {
      names.emplace_back(not_null(not_null(members, "members")[i], "a member's name"));
    }
    return not_null(group, "group")
        ->group.squared_norm_async(std::move(names), name == nullptr ? "" : name,
                                   out_from(out, handle == nullptr));
  });
}

gw_status gw_add_to_sketch(const gw_group* group, const gw_tensor* sketch, const gw_tensor* tensor,
                           uint64_t seed) {
  return guarded([&] {
    not_null(group, "group")
        ->group.add_to_sketch(view_from(sketch, "sketch"), view_from(tensor, "tensor"), seed);
  });
}

gw_status gw_reduce_scatter(gw_group* group, const gw_tensor* input, const gw_tensor* out,
                            const gw_op_options* options, gw_handle** handle) {
  return submit(handle, [&] {
    const Call call(group, out, options, handle);
    return call.group().reduce_scatter_async(view_from(input, "input"), call.reducing());
  });
}

gw_status gw_broadcast(gw_group* group, const gw_tensor* input, const gw_tensor* out, int root,
                       const gw_op_options* options, gw_handle** handle) {
  return submit(handle, [&] {
    const Call call(group, out, options, handle);
    return call.group().broadcast_async(view_from(input, "input"), root, call.moving());
  });
}

gw_status gw_allgather(gw_group* group, const gw_tensor* input, const gw_tensor* out,
                       const gw_op_options* options, gw_handle** handle) {
  return submit(handle, [&] {
    const Call call(group, out, options, handle);
    return call.group().allgather_async(view_from(input, "input"), call.moving());
  });
}

gw_status gw_alltoall(gw_group* group, const gw_tensor* input, const gw_tensor* out,
                      const int64_t* splits, const gw_op_options* options, gw_handle** handle) {
  return submit(handle, [&] {
    const Call call(group, out, options, handle);
    std::vector<std::int64_t> rows;
    if (splits != nullptr) rows.assign(splits, splits + call.group().size());
    return call.group().alltoall_async(view_from(input, "input"), std::move(rows), call.moving());
  });
}

gw_status gw_send(gw_group* group, const gw_tensor* input, int to, int tag, int32_t priority,
                  gw_handle** handle) {
  return submit(handle, [&] {
    return not_null(group, "group")
        ->group.send_async(view_from(input, "input"), to, {tag, priority});
  });
}

gw_status gw_recv(gw_group* group, const gw_tensor* out, int from, int tag, gw_handle** handle) {
  return submit(handle, [&] {
    const auto sender = from == GW_ANY_RANK ? std::nullopt : std::optional(from);
    return not_null(group, "group")->group.recv_async(view_from(out, "out"), sender, tag);
  });
}

gw_status gw_set_timeout(gw_group* group, double seconds) {
  return guarded([&] { not_null(group, "group")->group.set_timeout(seconds); });
}

gw_status gw_barrier(gw_group* group, gw_handle** handle) {
  return submit(handle, [&] { return not_null(group, "group")->group.barrier_async(); });
}

gw_status gw_join(gw_group* group, int* last_rank) {
  return guarded([&] {
    const int last = not_null(group, "group")->group.join();
    if (last_rank != nullptr) *last_rank = last;
  });
}
