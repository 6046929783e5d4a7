#include "compression/cpu/sparse_block.hpp"

#include <algorithm>

#include "compression/format/sparse.hpp"

namespace gradwire {
namespace {

static_assert(kSegmentElements % kTileElements == 0, "a tile lies within one segment");

/// Whether positions [begin, end) rise strictly and stay below `limit`.
bool in_order(const std::byte* positions, std::size_t begin, std::size_t end, std::size_t limit) {
  if (begin == end) return true;
  std::uint16_t falls = 0;  // no early exit, so that the loop vectorises
  for (std::size_t i = begin + 1; i < end; ++i) {
    falls |= static_cast<std::uint16_t>(load_at<std::uint16_t>(positions, i) <=
                                        load_at<std::uint16_t>(positions, i - 1));
  }
  return falls == 0 && load_at<std::uint16_t>(positions, end - 1) < limit;
}

template <class Use>
void pick_tiles(const Gradient& run, std::uint32_t least_magnitude, const Use& use) {
  Picks picks;
  for (std::size_t first = 0; first < run.count; first += kTileElements) {
    pick(part_of(run, first, std::min(kTileElements, run.count - first)), least_magnitude,
         Picked::kSent, picks);
    use(picks);
  }
}

}  // namespace

SparseWriter::SparseWriter(Bytes block, std::size_t count) : block_(block), count_(count) {
  require_block(block.size() >= float_block_bytes(count));
  positions_.reserve(count);  // growing would copy, and fault in fresh pages each time
}

void SparseWriter::append(const Picks& picks) {
  if (form_ == BlockForm::kEntries &&
      sparse_form(elements_ + picks.elements, entries_ + picks.count) == BlockForm::kFloats) {
    turn_dense();
  }
  if (form_ == BlockForm::kEntries) return append_entries(picks);
  const FloatArray tile{reinterpret_cast<const std::byte*>(picks.x.data())};
  sum_arrays({&tile, 1}, picks.elements, {block_.data() + float_block_bytes(elements_)});
  elements_ += picks.elements;
  entries_ += picks.count;
}

void SparseWriter::append_large(const Gradient& run, std::uint32_t least_magnitude) {
  pick_tiles(run, least_magnitude, [&](const Picks& picks) { append(picks); });
}

void SparseWriter::append_entries(const Picks& picks) {
  const std::span<const std::uint16_t> picked = picks.picked();
  std::byte* const values =
      block_.data() + EntriesLayout(count_, entries_).values + entries_ * sizeof(float);
  for (std::size_t i = 0; i < picked.size(); ++i) {
    store_at(values, i, canonical_nan(picks.x[picked[i]]));
  }
  positions_.insert(positions_.end(), picked.begin(), picked.end());
  const auto tile_start = static_cast<std::uint16_t>(elements_ % kSegmentElements);
  for (std::uint16_t& position : std::span(positions_).last(picked.size())) position += tile_start;
  entries_ += picked.size();
  ends_.resize(elements_ / kSegmentElements + 1);
  ends_.back() = static_cast<std::uint32_t>(entries_);
  elements_ += picks.elements;
}

void SparseWriter::turn_dense() {
  std::vector<float> values(positions_.size());
  if (!values.empty()) {
    std::memcpy(values.data(), block_.data() + EntriesLayout(count_, 0).values,
                values.size() * sizeof(float));
  }
  std::byte* const dense = block_.data() + kBlockHeaderBytes;
  std::memset(dense, 0, elements_ * sizeof(float));
  std::size_t entry = 0;
  for (std::size_t segment = 0; segment < ends_.size(); ++segment) {
    for (const std::size_t end = ends_[segment]; entry < end; ++entry) {
      store_at(dense, segment * kSegmentElements + positions_[entry], values[entry]);
    }
  }
  form_ = BlockForm::kFloats;
}

void SparseWriter::turn_sparse() {
  const std::vector<std::byte> dense(block_.data() + kBlockHeaderBytes,
                                     block_.data() + float_block_bytes(elements_));
  const Gradient run{dense.data(), DType::kFloat32, elements_};
  *this = SparseWriter(block_, count_);
  pick_tiles(run, kLeastNonzeroMagnitude, [&](const Picks& picks) { append_entries(picks); });
}

std::size_t SparseWriter::finish() {
  const BlockForm shorter = sparse_form(count_, entries_);
  if (form_ == BlockForm::kFloats && shorter == BlockForm::kEntries) turn_sparse();
  if (form_ == BlockForm::kEntries && shorter == BlockForm::kFloats) turn_dense();
  if (form_ == BlockForm::kFloats) {
    std::fill(block_.data() + float_block_bytes(elements_),
              block_.data() + float_block_bytes(count_), std::byte{0});
    write_header(block_, {form_}, float_block_bytes(count_));
    return float_block_bytes(count_);
  }
  const EntriesLayout layout(count_, positions_.size());
  write_header(block_, {form_, positions_.size()}, layout.bytes);
  ends_.resize(layout.segments, static_cast<std::uint32_t>(positions_.size()));
  std::ranges::copy(std::as_bytes(std::span(ends_)), block_.data() + layout.ends);
  std::ranges::copy(std::as_bytes(std::span(positions_)), block_.data() + layout.positions);
  return layout.bytes;
}

SparseReader::SparseReader(ConstBytes block, std::size_t count) {
  const BlockHeader header = read_header(block);
  if (header.form == BlockForm::kFloats) {
    require_block(header.number == 0 && block.size() == float_block_bytes(count));
    values_ = block.data() + kBlockHeaderBytes;
    return;
  }

  const EntriesLayout layout(count, header.number);
  require_block(header.form == BlockForm::kEntries && block.size() == layout.bytes);
  ends_ = block.data() + layout.ends;
  values_ = block.data() + layout.values;
  positions_ = block.data() + layout.positions;
  std::size_t begin = 0;
  for (std::size_t segment = 0; segment < layout.segments; ++segment) {
    const std::size_t end = load_at<std::uint32_t>(ends_, segment);
    require_block(begin <= end && end <= header.number &&
                  in_order(positions_, begin, end, count - segment * kSegmentElements));
    begin = end;
  }
  require_block(begin == header.number);
}

void SparseReader::add_to(std::span<float> tile, std::size_t first) {
  if (positions_ == nullptr) {
    for (std::size_t i = 0; i < tile.size(); ++i) tile[i] += load_at<float>(values_, first + i);
    return;
  }
  const std::size_t end = load_at<std::uint32_t>(ends_, first / kSegmentElements);
  std::size_t entry = next_entry_;
  for (; entry < end; ++entry) {
    const std::size_t i = load_at<std::uint16_t>(positions_, entry) - first % kSegmentElements;
    if (i >= tile.size()) break;
    tile[i] += load_at<float>(values_, entry);
  }
  next_entry_ = entry;
}

}  // namespace gradwire
