#include "test/support/cases.hpp"

#include <array>
#include <cstring>

#include "collectives/algorithms/shards.hpp"
#include "test/compression/reference.hpp"

namespace gradwire::test {
namespace {

template <class Visit>
auto with_element(const TensorView& tensor, std::size_t i, Visit visit) {
  switch (tensor.dtype) {
    case DType::kFloat64:
      return visit(static_cast<double*>(tensor.data)[i]);
    case DType::kInt8:
      return visit(static_cast<std::int8_t*>(tensor.data)[i]);
    case DType::kInt16:
      return visit(static_cast<std::int16_t*>(tensor.data)[i]);
    case DType::kInt32:
      return visit(static_cast<std::int32_t*>(tensor.data)[i]);
    case DType::kInt64:
      return visit(static_cast<std::int64_t*>(tensor.data)[i]);
    default:
      return visit(static_cast<std::uint8_t*>(tensor.data)[i]);
  }
}

bool adds_in_float(DType dtype) { return is_half(dtype) || dtype == DType::kFloat32; }

// The cases' integers are small, so a double holds them and their products exactly.
double get(const TensorView& tensor, std::size_t i) {
  if (adds_in_float(tensor.dtype)) {
    return load_float(tensor.dtype, static_cast<const std::byte*>(tensor.data), i);
  }
  return with_element(tensor, i, [](auto value) { return static_cast<double>(value); });
}

void set(const TensorView& tensor, std::size_t i, double value) {
  if (adds_in_float(tensor.dtype)) {
    store_float(static_cast<float>(value), tensor.dtype, static_cast<std::byte*>(tensor.data), i);
  } else if (tensor.dtype == DType::kFloat64) {
    static_cast<double*>(tensor.data)[i] = value;
  } else {
    const auto whole = static_cast<std::int64_t>(std::floor(value));
    const std::int64_t stored = tensor.dtype == DType::kBool && whole != 0 ? 1 : whole;
    std::memcpy(static_cast<std::byte*>(tensor.data) + i * size_of(tensor.dtype), &stored,
                size_of(tensor.dtype));
  }
}

TensorView reduced(const Case& made, const std::vector<std::vector<int>>& hosts, int ranks) {
  const TensorView& first = made.calls[0].input;
  const ReduceOptions& options = made.calls[0].options;
  const auto rounded = [&](double x) { return adds_in_float(first.dtype) ? float(x) : x; };
  const auto add = [&](std::optional<double>& sum, double x) {
    sum = !sum                               ? x
          : options.op == ReduceOp::kMin     ? std::min(*sum, x)
          : options.op == ReduceOp::kMax     ? std::max(*sum, x)
          : options.op == ReduceOp::kProduct ? rounded(*sum * x)
                                             : rounded(*sum + x);
  };
  TensorView result = allocate(first.dtype, first.shape);
  for (std::size_t i = 0; i < first.count(); ++i) {
    std::optional<double> total;
    for (const std::vector<int>& host : hosts) {
      std::optional<double> partial;
      for (const int rank : host) {
        if (rank >= std::ssize(made.calls)) continue;
        add(partial, rounded(rounded(options.prescale) * get(made.calls[rank].input, i)));
      }
      if (partial) add(total, *partial);
    }
    const double mean = options.op == ReduceOp::kAverage ? rounded(*total / ranks) : *total;
    set(result, i, rounded(options.postscale) * mean);
  }
  return result;
}

struct Rows {
  const TensorView* tensor;
  std::int64_t first;
  std::int64_t count;
};

TensorView concatenate(const std::vector<Rows>& parts) {
  const TensorView& model = *parts[0].tensor;
  const auto row_bytes = static_cast<std::int64_t>(model.shape[1] * size_of(model.dtype));
  Shape shape{0, model.shape[1]};
  for (const Rows& part : parts) shape[0] += part.count;
  TensorView result = allocate(model.dtype, shape);
  auto* place = static_cast<std::byte*>(result.data);
  for (const Rows& part : parts) {
    place = std::copy_n(static_cast<std::byte*>(part.tensor->data) + part.first * row_bytes,
                        part.count * row_bytes, place);
  }
  return result;
}

TensorView expected_for(const Case& made, const TensorView& sum, int rank, int ranks) {
  if (made.kind == OpKind::kAllreduce) return sum;
  std::vector<Rows> parts;
  if (made.kind == OpKind::kReduceScatter) {
    const std::int64_t share = sum.shape[0] / ranks;
    const std::int64_t odd = sum.shape[0] % ranks;
    parts.push_back(
        {&sum, rank * share + std::min<std::int64_t>(rank, odd), share + (rank < odd ? 1 : 0)});
  }
  for (int sender = 0; sender < std::ssize(made.calls); ++sender) {
    const auto& [input, options, splits, expected] = made.calls[sender];
    if (made.kind == OpKind::kAlltoall) {
      const std::int64_t first = std::accumulate(splits.begin(), splits.begin() + rank, 0L);
      parts.push_back({&input, first, splits[rank]});
    } else if (made.kind == OpKind::kAllgather ||
               (made.kind == OpKind::kBroadcast && sender == made.root)) {
      parts.push_back({&input, 0, input.shape[0]});
    }
  }
  return concatenate(parts);
}

}  // namespace

CaseMaker::CaseMaker(std::vector<int> host_ids, unsigned seed, std::int64_t most_elements,
                     bool exact_sums)
    : host_ids_(std::move(host_ids)),
      random_(seed),
      most_elements_(most_elements),
      exact_sums_(exact_sums),
      residuals_(host_ids_.size()) {
  std::map<int, std::size_t> numbers;
  for (int rank = 0; rank < std::ssize(host_ids_); ++rank) {
    const std::size_t host = numbers.emplace(host_ids_[rank], numbers.size()).first->second;
    hosts_.resize(numbers.size());
    hosts_[host].push_back(rank);
  }
  groups_ = hosts_;
  const std::size_t ranks = host_ids_.size();
  if (ranks <= 32 || hosts_.size() < ranks) return;
  groups_.assign((ranks + 31) / 32, {});
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    groups_[rank * groups_.size() / ranks].push_back(static_cast<int>(rank));
  }
}

TensorView CaseMaker::random_tensor(DType dtype, const Shape& shape) {
  TensorView tensor = allocate(dtype, shape);
  for (std::size_t i = 0; i < tensor.count(); ++i) {
    const double sign = random_() % 2 == 0 || dtype == DType::kUInt8 ? 1 : -1;
    const bool whole = exact_sums_ || !is_floating(dtype);
    const double size = whole ? random_() % 7 + (is_floating(dtype) ? 1 : 0)
                              : static_cast<double>(random_() + 1.0) / 3e9 + 0.01;
    set(tensor, i, sign * size);
  }
  return tensor;
}

void CaseMaker::choose_buffers(Case& made, Call& call) {
  const bool may_be_in_place = made.kind == OpKind::kAllreduce || made.kind == OpKind::kBroadcast;
  const unsigned choice = random_() % 5;
  const Shape& shape = call.expected.shape;
  if (choice < 2 && may_be_in_place) {
    call.options.out = call.input;
  } else if (choice < 4) {
    call.options.out = allocate(call.input.dtype, shape);
    if (choice == 3) call.options.out->strides = {1, std::max<std::int64_t>(shape[0], 1)};
  }
  if (random_() % 3 == 0) {
    made.memory.push_back(std::move(call.input.owner));
    if (call.options.out) made.memory.push_back(std::move(call.options.out->owner));
  }
}

// Each host's proxy rounds the sum of its ranks, and the owner that of the hosts.
std::vector<float> CaseMaker::rounded_on_the_way(
    const ReduceOptions& options, const std::vector<std::vector<std::vector<float>>>& sent,
    int present) {
  const bool has_proxies = hosts_.size() > 1;
  const Shards shards(sent[0][0].size(), static_cast<int>(host_ids_.size()), options.name);
  std::vector<float> result;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    const Range range = shards.elements(shard);
    if (range.count == 0) continue;
    const auto rounded_by = [&](int rank, const std::vector<reference::Values>& terms) {
      std::span<float> kept;
      if (rank < present)
        kept = std::span(residuals_[rank][options.name]).subspan(range.offset, range.count);
      return reference::rounded_sum(options.compression, terms, kept);
    };
    const int owner = shards.owner(shard);
    const auto& home = *std::ranges::find_if(
        hosts_, [&](const auto& ranks) { return std::ranges::count(ranks, owner) > 0; });
    const auto place = static_cast<std::size_t>(std::ranges::find(home, owner) - home.begin());
    std::vector<reference::Values> terms;
    for (std::size_t host = 0; host < hosts_.size(); ++host) {
      std::vector<reference::Values> own;
      for (const reference::Values& values : sent[host]) {
        own.emplace_back(values.data() + range.offset, values.data() + range.end());
      }
      if (has_proxies && own.size() > 1) own = {rounded_by(hosts_[host][place % own.size()], own)};
      terms.insert(terms.end(), own.begin(), own.end());
    }
    std::ranges::copy(rounded_by(owner, terms), std::back_inserter(result));
  }
  return result;
}

void CaseMaker::expect_compressed(Case& made, int present) {
  const TensorView& first = made.calls[0].input;
  const ReduceOptions& options = made.calls[0].options;
  std::vector<std::vector<reference::Values>> sent;
  for (const std::vector<int>& host : hosts_) {
    sent.emplace_back();
    for (const int rank : host) {
      reference::Values values(first.count());
      if (rank < present && !values.empty()) {
        for (std::size_t i = 0; i < values.size(); ++i)
          values[i] = float(get(made.calls[rank].input, i));
        reference::Values& residual = residuals_[rank][options.name];
        if (options.compression.keeps_residual() && residual.size() != values.size()) residual = {};
        values = reference::send(options.compression, values, residual, float(options.prescale));
      }
      sent.back().push_back(values);
    }
  }
  if (options.compression.integer_bits() > 0 && host_ids_.size() > 2) {
    sent = {{rounded_on_the_way(options, sent, present)}};
  }
  const Finish finish{options.op == ReduceOp::kAverage ? std::ssize(host_ids_) : 1,
                      static_cast<float>(options.postscale)};
  const reference::Values values =
      reference::result(options.compression, sent, finish, first.dtype);
  const TensorView expected = allocate(first.dtype, first.shape);
  for (std::size_t i = 0; i < values.size(); ++i) set(expected, i, values[i]);
  for (Call& call : made.calls) call.expected = expected;
}

Case CaseMaker::make(const std::string& name, int present) {
  const int ranks = static_cast<int>(host_ids_.size());
  unsigned& seed = description_seeds_[name];
  if (seed == 0 || random_() % 2 == 0) seed = random_();
  std::mt19937 pick(seed);

  Case made{.kind = pick() % 2 == 0 ? OpKind::kAllreduce : static_cast<OpKind>(pick() % 5)};
  if (made.kind == OpKind::kAlltoall && present < ranks) made.kind = OpKind::kAllgather;
  made.root = static_cast<int>(pick() % present);
  const DType dtype = pick() % 2 == 0 ? DType::kFloat32 : static_cast<DType>(pick() % 10);
  const bool reduces = made.kind == OpKind::kAllreduce || made.kind == OpKind::kReduceScatter;
  ReduceOptions options{.name = name,
                        .op = static_cast<ReduceOp>(pick() % (pick() % 2 == 0 ? 2 : 5))};
  if (dtype == DType::kBool && options.op == ReduceOp::kAverage) options.op = ReduceOp::kSum;
  // The product of more integers than this could outgrow the reference's double.
  if (!is_floating(dtype) && options.op == ReduceOp::kProduct && ranks > 20) {
    options.op = ReduceOp::kMax;
  }
  if (is_floating(dtype) && pick() % 3 == 0) {
    options.prescale = exact_sums_ ? 0.5 : 0.3;
    options.postscale = 1.7;
    if (options.op == ReduceOp::kProduct && present < ranks) options.prescale = 1;
  }
  if (made.kind == OpKind::kAllreduce && adds_in_float(dtype) && !name.empty() &&
      options.op <= ReduceOp::kAverage && pick() % 3 == 0) {
    constexpr std::array kCodecs = {"fp16",      "bf16", "2bit:0.5", "threshold:1.2",
                                    "topk:0.05", "int8", "int4",     "int2"};
    options.compression = Compression::parse(kCodecs.at(pick() % kCodecs.size()));
  }

  const std::int64_t width = 1 + static_cast<std::int64_t>(pick() % 3);
  const std::int64_t most_rows = std::array{3L, 60L, most_elements_ / width}.at(pick() % 3);
  const auto some_rows = [&](std::int64_t most) {
    return static_cast<std::int64_t>(pick() % (most + 1));
  };
  const std::int64_t common_rows = some_rows(most_rows);
  for (int rank = 0; rank < present; ++rank) {
    std::vector<std::int64_t> splits;
    std::int64_t rows =
        made.kind == OpKind::kAllgather ? some_rows(most_rows / ranks + 1) : common_rows;
    if (made.kind == OpKind::kAlltoall) {
      for (int peer = 0; peer < ranks; ++peer) splits.push_back(some_rows(most_rows / ranks + 1));
      rows = std::accumulate(splits.begin(), splits.end(), 0L);
    }
    options.priority = static_cast<int>(pick() % 4);
    made.calls.push_back({random_tensor(dtype, {rows, width}), options, splits});
  }
  made.description = to_string(Descriptor{.kind = made.kind,
                                          .dtype = dtype,
                                          .shape = made.calls[0].input.shape,
                                          .op = options.op,
                                          .prescale = options.prescale,
                                          .compression = options.compression,
                                          .root = made.root});

  if (options.compression.enabled()) {
    expect_compressed(made, present);
  } else {
    const auto& order = made.kind == OpKind::kAllreduce ? groups_ : hosts_;
    const TensorView sum = reduces ? reduced(made, order, ranks) : TensorView{};
    for (int rank = 0; rank < present; ++rank) {
      made.calls[rank].expected = expected_for(made, sum, rank, ranks);
    }
  }
  for (Call& call : made.calls) choose_buffers(made, call);
  return made;
}

std::string difference(const TensorView& result, const TensorView& expected) {
  if (result.dtype != expected.dtype || result.shape != expected.shape) {
    return "shape " + to_string(result.shape) + " instead of " + to_string(expected.shape);
  }
  const TensorView dense = allocate(result.dtype, result.shape);
  copy(result, dense);
  const auto* got = static_cast<const std::byte*>(dense.data);
  const auto* wrong =
      std::mismatch(got, got + dense.bytes(), static_cast<const std::byte*>(expected.data)).first;
  if (wrong == got + dense.bytes()) return {};
  const std::size_t i = static_cast<std::size_t>(wrong - got) / size_of(dense.dtype);
  return "element " + std::to_string(i) + " is " + std::to_string(get(dense, i)) + " instead of " +
         std::to_string(get(expected, i));
}

}  // namespace gradwire::test
