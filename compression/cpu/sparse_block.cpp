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

}  // namespace

SparseWriter::SparseWriter(Bytes block, std::size_t count) : block_(block), count_(count) {
  require_block(block.size() >= float_block_bytes(count));
  positions_.reserve(count);  // growing would copy, and fault in fresh pages each time
  if (sparse_form(count, 0) == BlockForm::kFloats) turn_dense();
}

void SparseWriter::append(const Picks& picks, std::size_t first) {
  const std::span<const std::uint16_t> picked(picks.positions.data(), picks.count);
  const std::size_t before = positions_.size();
  if (form_ != BlockForm::kFloats &&
      sparse_form(count_, before + picked.size()) == BlockForm::kFloats) {
    turn_dense();
  }
  if (form_ == BlockForm::kFloats) {
    std::byte* const values = block_.data() + kBlockHeaderBytes;
    for (const std::uint16_t i : picked) store_at(values, first + i, canonical_nan(picks.x[i]));
    return;
  }

  std::byte* const values = block_.data() + EntriesLayout(count_, 0).values;
  for (std::size_t i = 0; i < picked.size(); ++i) {
    store_at(values, before + i, canonical_nan(picks.x[picked[i]]));
  }
  positions_.insert(positions_.end(), picked.begin(), picked.end());
  for (std::uint16_t& position : std::span(positions_).subspan(before)) {
    position += static_cast<std::uint16_t>(first % kSegmentElements);
  }
  ends_.resize(first / kSegmentElements + 1, static_cast<std::uint32_t>(before));
  ends_.back() = static_cast<std::uint32_t>(positions_.size());
}

void SparseWriter::turn_dense() {
  std::vector<float> values(positions_.size());
  if (!values.empty()) {
    std::memcpy(values.data(), block_.data() + EntriesLayout(count_, 0).values,
                values.size() * sizeof(float));
  }
  std::byte* const dense = block_.data() + kBlockHeaderBytes;
  std::memset(dense, 0, count_ * sizeof(float));
  std::size_t entry = 0;
  for (std::size_t segment = 0; segment < ends_.size(); ++segment) {
    for (const std::size_t end = ends_[segment]; entry < end; ++entry) {
      store_at(dense, segment * kSegmentElements + positions_[entry], values[entry]);
    }
  }
  form_ = BlockForm::kFloats;
}

std::size_t SparseWriter::finish() {
  if (form_ == BlockForm::kFloats) {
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
