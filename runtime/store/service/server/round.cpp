#include "runtime/store/service/server/round.hpp"

#include <algorithm>
#include <cstring>

#include "collectives/reduce/reduce.hpp"
#include "compression/codec.hpp"

namespace gradwire::store {
namespace {

using Fragments = std::span<const Request* const>;

class Adder {
 public:
  Adder(const KeyInfo& key, const Piece& piece, bool may_borrow)
      : key_(key),
        piece_(piece),
        master_(master_type(key.dtype)),
        may_borrow_(may_borrow && master_ == key.dtype) {}

  /// Every push covers the piece, uncompressed: one pass does it.
  RoundSum whole(Fragments fragments, std::byte* destination) {
    for (const Request* fragment : fragments) terms_.push_back(fragment->payload.data());
    RoundSum sum;
    if (destination == nullptr) {
      sum.buffer = allocate_bytes(piece_.count * size_of(master_));
      destination = sum.buffer.get();
    }
    sum.runs.push_back({piece_.offset, piece_.count, add_terms(piece_.count, destination)});
    return sum;
  }

  /// Every push is sparse.
  RoundSum rows(Fragments fragments) {
    struct Term {
      std::int64_t row;
      const std::byte* values;
    };
    const std::size_t width = key_.row_width();
    std::vector<Term> terms;
    std::size_t payload_bytes = 0;
    for (const Request* fragment : fragments) {
      const std::byte* values = fragment->payload.data();
      for (const std::int64_t row : fragment->rows) {
        terms.push_back({row, values});
        values += RowSpan(key_, piece_, width, row).count * size_of(key_.dtype);
      }
      payload_bytes += fragment->payload.size();
    }
    std::stable_sort(terms.begin(), terms.end(),
                     [](const Term& left, const Term& right) { return left.row < right.row; });

    RoundSum sum{.buffer = allocate_bytes(payload_bytes / size_of(key_.dtype) * size_of(master_))};
    sum.runs.reserve(terms.size());
    std::byte* next = sum.buffer.get();
    for (std::size_t i = 0; i < terms.size(); ++i) {
      terms_.push_back(terms[i].values);
      if (i + 1 < terms.size() && terms[i + 1].row == terms[i].row) continue;
      const RowSpan span(key_, piece_, width, terms[i].row);
      const std::byte* gradient = add_terms(span.count, next);
      if (gradient == next) next += span.count * size_of(master_);
      sum.runs.push_back({piece_.offset + span.first - piece_.first, span.count, gradient});
      if (key_.unbounded) sum.ids.push_back(terms[i].row);
    }
    return sum;
  }

  /// Any mixture of codecs, ranges and rows.
  RoundSum mixed(Fragments fragments) {
    RoundSum sum{.buffer = allocate_bytes(piece_.count * size_of(master_))};
    std::memset(sum.buffer.get(), 0, piece_.count * size_of(master_));
    sum.runs.push_back({piece_.offset, piece_.count, sum.buffer.get()});
    const auto add = [&](std::size_t first, std::size_t count, DType dtype, const std::byte* term) {
      if (dtype != master_) {
        convert(dtype, term, master_, scratch(count), count);
        term = scratch_.data();
      }
      std::byte* total = sum.buffer.get() + (first - piece_.first) * size_of(master_);
      const std::array<const std::byte*, 2> inputs{total, term};
      reduce({.input_type = master_, .output_type = master_}, inputs, count, total);
    };
    for (const Request* fragment : fragments) {
      const std::byte* values = fragment->payload.data();
      if (fragment->sparse) {
        for (const std::int64_t row : fragment->rows) {
          const RowSpan span(key_, piece_, key_.row_width(), row);
          add(span.first, span.count, key_.dtype, values);
          values += span.count * size_of(key_.dtype);
        }
      } else if (fragment->compression.enabled()) {
        make_codec(fragment->compression)
            ->decode({&fragment->payload, 1}, fragment->count, {}, master_,
                     scratch(fragment->count));
        add(fragment->first, fragment->count, master_, scratch_.data());
      } else {
        add(fragment->first, fragment->count, key_.dtype, values);
      }
    }
    return sum;
  }

 private:
  /// Consumes terms_, and returns where their sum is.
  const std::byte* add_terms(std::size_t count, std::byte* output) {
    const std::byte* sum = output;
    if (terms_.size() == 1 && may_borrow_) {
      sum = terms_.front();
    } else {
      reduce({.input_type = key_.dtype, .output_type = master_}, terms_, count, output);
    }
    terms_.clear();
    return sum;
  }

  std::byte* scratch(std::size_t count) {
    scratch_.resize(std::max(scratch_.size(), count * size_of(master_)));
    return scratch_.data();
  }

  const KeyInfo& key_;
  const Piece& piece_;
  DType master_;
  bool may_borrow_;
  std::vector<const std::byte*> terms_;
  std::vector<std::byte> scratch_;
};

}  // namespace

RoundSum sum_round(const KeyInfo& key, const Piece& piece, Fragments fragments, bool may_borrow,
                   std::byte* destination) {
  if (piece.count == 0 && !key.unbounded) return {};
  const auto all = [&](auto holds) {
    return std::all_of(fragments.begin(), fragments.end(), holds);
  };
  Adder adder(key, piece, may_borrow);
  if (all([](const Request* each) { return each->sparse; })) return adder.rows(fragments);
  const bool whole = all([&](const Request* each) {
    return !each->sparse && each->count == piece.count && !each->compression.enabled();
  });
  return whole ? adder.whole(fragments, destination) : adder.mixed(fragments);
}

}  // namespace gradwire::store
