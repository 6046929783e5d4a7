#include "test/scale/timed_job.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace gradwire::test {
namespace {

std::vector<int> place(int ranks, int ranks_per_host) {
  std::vector<int> host_ids = own_hosts(ranks);
  for (int& id : host_ids) id /= ranks_per_host;
  return host_ids;
}

}  // namespace

TimedJob::TimedJob(int ranks, int ranks_per_host, const LinkModel& links, std::size_t most_elements)
    : cluster_(place(ranks, ranks_per_host), {.shared_memory = false}, links),
      buffer_(allocate(DType::kFloat32, {static_cast<std::int64_t>(most_elements)})) {
  cluster_.network().drop_payloads();
  std::memset(buffer_.data, 0, buffer_.bytes());
  const double hosts = cluster_.coordinator(0).topology().hosts();
  seconds_per_element_ = 2 * (hosts - 1) / hosts * sizeof(float) / links.bytes_per_second;
}

TimedJob::Collective TimedJob::submit(const std::string& name, std::size_t elements, int priority,
                                      bool in_norm) {
  TensorView tensor = buffer_;
  tensor.shape = {static_cast<std::int64_t>(elements)};
  Collective collective(cluster_.size());
  for (int rank = 0; rank < cluster_.size(); ++rank) {
    collective[rank] = cluster_.submit(
        rank, make_allreduce(
                  tensor, {.name = name, .priority = priority, .out = tensor, .in_norm = in_norm}));
  }
  return collective;
}

TimedJob::Collective TimedJob::submit_norm(const bench::Model& model) {
  std::vector<std::string> members;
  members.reserve(model.size());
  for (const bench::Layer& layer : model) members.push_back(layer.name);
  Collective collective(cluster_.size());
  for (int rank = 0; rank < cluster_.size(); ++rank) {
    collective[rank] = cluster_.submit(rank, make_norm(members, "the gradients' norm", {}));
  }
  return collective;
}

void TimedJob::wait(const Collective& collective) {
  for (const OperationPtr& operation : collective) {
    if (!cluster_.run_until([&] { return operation->done(); }, std::chrono::minutes(10))) {
      throw std::runtime_error(quote_name(operation->name) + " never ends");
    }
    if (operation->error()) std::rethrow_exception(operation->error());
  }
}

template <class Run>
Cost TimedJob::measure(Run run) {
  const auto so_far = [&](int rank) {
    return Cost{0, static_cast<double>(cluster_.network().messages_sent(rank)),
                static_cast<double>(cluster_.coordinator(rank).stats().negotiation_bytes)};
  };
  std::vector<Cost> before(cluster_.size());
  for (int rank = 0; rank < cluster_.size(); ++rank) before[rank] = so_far(rank);
  const TimePoint start = cluster_.now();
  run();
  Cost cost{to_seconds(cluster_.now() - start)};
  cluster_.settle();
  for (int rank = 0; rank < cluster_.size(); ++rank) {
    const Cost after = so_far(rank);
    cost.messages = std::max(cost.messages, after.messages - before[rank].messages);
    cost.negotiation_bytes =
        std::max(cost.negotiation_bytes, after.negotiation_bytes - before[rank].negotiation_bytes);
  }
  return cost;
}

Cost TimedJob::negotiate(int tensors) {
  return measure([&] {
    std::vector<Collective> all(tensors);
    for (int i = 0; i < tensors; ++i) all[i] = submit("empty/" + std::to_string(i), 0);
    for (const Collective& collective : all) wait(collective);
  });
}

Cost TimedJob::allreduce(std::size_t elements) {
  return measure([&] { wait(submit(std::to_string(elements), elements)); });
}

Cost TimedJob::step(const bench::Model& model, bool clips) {
  return measure([&] {
    // Layers aim at this time, so that the rounding to ticks does not add up.
    TimePoint clock = cluster_.now();
    const auto compute = [&](double seconds) {
      clock += from_seconds(seconds);
      cluster_.run_for(clock - cluster_.now());
    };
    std::vector<Collective> gradients(model.size());
    for (std::size_t i = model.size(); i-- > 0;) {
      compute(model[i].backward_seconds);
      gradients[i] = submit(model[i].name, model[i].elements, -static_cast<int>(i), clips);
    }
    if (clips) {
      wait(submit_norm(model));
      clock = cluster_.now();
    }
    for (std::size_t i = 0; i < model.size(); ++i) {
      const TimePoint before = cluster_.now();
      wait(gradients[i]);
      if (cluster_.now() > before) clock = cluster_.now();
      compute(model[i].forward_seconds);
    }
  });
}

}  // namespace gradwire::test
