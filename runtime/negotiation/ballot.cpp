#include "runtime/negotiation/ballot.hpp"

#include <algorithm>

#include "common/wire.hpp"

namespace gradwire {
namespace {

void intersect(std::vector<SlotWord>& into, const std::vector<SlotWord>& other) {
  auto theirs = other.begin();
  for (SlotWord& word : into) {
    while (theirs != other.end() && theirs->index < word.index) ++theirs;
    word.bits &= theirs != other.end() && theirs->index == word.index ? theirs->bits : 0;
  }
  std::erase_if(into, [](SlotWord word) { return word.bits == 0; });
}

void write_inputs(WireWriter& writer, const Inputs& inputs) {
  writer.number(inputs.size());
  for (const auto& [rank, bytes] : inputs) {
    writer.choice(rank);
    writer.number(bytes.size());
    writer.raw(bytes);
  }
}

Inputs read_inputs(WireReader& reader, int group_size) {
  Inputs inputs;
  for (std::size_t ranks = reader.length(); ranks > 0; --ranks) {
    std::vector<std::byte>& input = inputs[reader.choice(group_size - 1)];
    const ConstBytes bytes = reader.raw(reader.length());
    input.assign(bytes.begin(), bytes.end());
  }
  return inputs;
}

}  // namespace

void Ballot::merge(const Ballot& other) {
  if (abstains) {
    ready = other.ready;
  } else if (!other.abstains) {
    intersect(ready, other.ready);
  }
  abstains = abstains && other.abstains;
  for (const auto& [slot, theirs] : other.inputs) inputs[slot].insert(theirs.begin(), theirs.end());
  for (const auto& [name, announcement] : other.announcements) {
    announcements[name].merge(announcement);
  }
  joined |= other.joined;
  left |= other.left;
  drained |= other.drained;
  position = std::max(position, other.position);
  slice_bytes = std::min(slice_bytes, other.slice_bytes);
  nccl_slice_bytes = std::min(nccl_slice_bytes, other.nccl_slice_bytes);
  shortest_wait = std::min(shortest_wait, other.shortest_wait);
}

void Ballot::write(WireWriter& writer) const {
  writer.choice(abstains);
  writer.number(ready.size());
  for (const SlotWord word : ready) {
    writer.number(word.index);
    writer.fixed(word.bits);
  }
  writer.number(inputs.size());
  for (const auto& [slot, of_slot] : inputs) {
    writer.number(slot);
    write_inputs(writer, of_slot);
  }
  writer.number(announcements.size());
  for (const auto& [name, announcement] : announcements) {
    writer.text(name);
    writer.number(announcement.order);
    writer.number(announcement.versions.size());
    for (const Version& version : announcement.versions) {
      version.descriptor.write(writer);
      version.ranks.write(writer);
    }
    write_inputs(writer, announcement.inputs);
  }
  joined.write(writer);
  left.write(writer);
  drained.write(writer);
  writer.number(position);
  writer.number(slice_bytes);
  writer.number(nccl_slice_bytes);
  writer.number(shortest_wait.microseconds + 1);  // none wraps to 0, which takes one byte
  writer.choice(shortest_wait.rank);
}

Ballot Ballot::read(WireReader& reader, int group_size) {
  Ballot ballot;
  ballot.abstains = reader.choice(true);
  ballot.ready.resize(reader.length());
  for (SlotWord& word : ballot.ready) {
    word.index = reader.number(UINT32_MAX);
    word.bits = reader.fixed<std::uint64_t>();
  }
  for (std::size_t slots = reader.length(); slots > 0; --slots) {
    Inputs& of_slot = ballot.inputs[reader.number()];
    of_slot = read_inputs(reader, group_size);
  }
  for (std::size_t names = reader.length(); names > 0; --names) {
    // They come sorted, so the hint saves the search.
    auto& all = ballot.announcements;
    Announcement& announcement = all.try_emplace(all.end(), std::string(reader.text()))->second;
    announcement.order = reader.number();
    for (std::size_t versions = reader.length(); versions > 0; --versions) {
      Descriptor descriptor = Descriptor::read(reader, group_size);
      announcement.versions.push_back({std::move(descriptor), RankSet::read(reader, group_size)});
    }
    WireReader::require(!announcement.versions.empty());
    announcement.inputs = read_inputs(reader, group_size);
  }
  ballot.joined = RankSet::read(reader, group_size);
  ballot.left = RankSet::read(reader, group_size);
  ballot.drained = RankSet::read(reader, group_size);
  ballot.position = reader.number();
  ballot.slice_bytes = reader.number();
  ballot.nccl_slice_bytes = reader.number();
  ballot.shortest_wait = {reader.number() - 1, reader.choice(group_size - 1)};
  return ballot;
}

}  // namespace gradwire
