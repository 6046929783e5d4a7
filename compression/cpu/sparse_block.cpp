#include "compression/cpu/sparse_block.hpp"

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

std::size_t write_sparse_block(std::span<const Entry> entries, std::size_t offset,
                               std::size_t count, Bytes block) {
  if (sparse_form(count, entries.size()) == BlockForm::kFloats) {
    std::byte* const values = write_header(block, {BlockForm::kFloats}, float_block_bytes(count));
    std::memset(values, 0, count * sizeof(float));
    for (const Entry entry : entries) {
      store_at(values, entry.index - offset, canonical_nan(entry.value));
    }
    return float_block_bytes(count);
  }

  const EntriesLayout layout(count, entries.size());
  write_header(block, {BlockForm::kEntries, entries.size()}, layout.bytes);
  std::size_t i = 0;
  for (std::size_t segment = 0; segment < layout.segments; ++segment) {
    const std::size_t first = offset + segment * kSegmentElements;
    for (; i < entries.size() && entries[i].index < first + kSegmentElements; ++i) {
      const Entry entry = entries[i];
      store_at(block.data() + layout.values, i, canonical_nan(entry.value));
      store_at(block.data() + layout.positions, i, static_cast<std::uint16_t>(entry.index - first));
    }
    store_at(block.data() + layout.ends, segment, static_cast<std::uint32_t>(i));
  }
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
