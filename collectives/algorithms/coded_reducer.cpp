#include "collectives/algorithms/coded_reducer.hpp"

#include <cstring>

#include "common/wire.hpp"

namespace gradwire {
namespace {

using Length = std::uint32_t;

// Calls visit(run, blocks) for each run, with that run's block from every list.
template <class Visit>
void read_lists(std::span<const CodedRun> runs, Reducer::Blocks lists, Traffic& traffic,
                Visit visit) {
  const TimePoint start = std::chrono::steady_clock::now();  // only for the counters
  std::vector<WireReader> readers(lists.begin(), lists.end());
  std::vector<ConstBytes> blocks(lists.size());
  for (const CodedRun& run : runs) {
    for (std::size_t i = 0; i < readers.size(); ++i) {
      blocks[i] = readers[i].raw(readers[i].fixed<Length>());
    }
    visit(run, Reducer::Blocks(blocks));
  }
  for (const WireReader& reader : readers) reader.finish();
  traffic.in_codecs += std::chrono::steady_clock::now() - start;
}

}  // namespace

std::vector<std::vector<CodedRun>> sort_into_parts(std::span<const CodedRun> runs, int parts) {
  std::vector<std::vector<CodedRun>> sorted(static_cast<std::size_t>(parts));
  for (std::size_t origin = 0; origin < runs.size(); ++origin) {
    if (runs[origin].range.count == 0) continue;
    const auto part = static_cast<std::size_t>(parts == 1 ? 0 : runs[origin].owner);
    sorted[part].emplace_back(runs[origin]).origin = origin;
  }
  return sorted;
}

CodedReducer::CodedReducer(Exchange& exchange, const CodedReduction& reduction,
                           std::span<const CodedRun> runs, int parts)
    : exchange_(exchange), reduction_(reduction), parts_(sort_into_parts(runs, parts)) {}

Bytes CodedReducer::room_for(int part, Level level) {
  const int ranks = level == Level::kRank ? 1 : exchange_.fabric().route.size();
  std::size_t bytes = 0;
  for (const CodedRun& run : runs_of(part)) {
    bytes += sizeof(Length) + reduction_.codec->max_block_bytes(run.range.count, ranks);
  }
  return exchange_.scratch(bytes);
}

template <class Write>
ConstBytes CodedReducer::write_list(int part, Level level, Blocks lists, Write write) {
  const Bytes room = room_for(part, level);
  std::size_t used = 0;
  read_lists(runs_of(part), lists, exchange_.traffic(), [&](const CodedRun& run, Blocks blocks) {
    const auto length =
        static_cast<Length>(write(run, blocks, room.subspan(used + sizeof(Length))));
    std::memcpy(&room[used], &length, sizeof(Length));
    used += sizeof(Length) + length;
  });
  return room.first(used);
}

ConstBytes CodedReducer::contribute(int part) {
  return write_list(part, Level::kRank, {}, [this](const CodedRun& run, Blocks, Bytes room) {
    if (run.encoder == nullptr) return reduction_.codec->encode_zeros(run.range.count, room);
    const std::size_t length = run.encoder->encode(run.range.offset, run.range.count, room);
    exchange_.traffic().bytes_before_compression += run.range.count * size_of(reduction_.dtype);
    exchange_.traffic().bytes_after_compression += length;
    return length;
  });
}

ConstBytes CodedReducer::merge(int part, Blocks ranks) {
  return write_list(part, Level::kHost, ranks,
                    [this](const CodedRun& run, Blocks blocks, Bytes room) {
                      return reduction_.codec->merge(blocks, run.range.count, room, run.residual);
                    });
}

void CodedReducer::finish(int part, Blocks blocks) {
  read_lists(runs_of(part), blocks, exchange_.traffic(),
             [this](const CodedRun& run, Blocks of_run) {
               if (run.output == nullptr) return;
               reduction_.codec->decode(of_run, run.range.count, reduction_.finish,
                                        reduction_.dtype, run.output);
             });
}

ConstBytes CodedReducer::conclude(int part, Blocks blocks) {
  const ConstBytes concluded =
      write_list(part, Level::kAll, blocks, [this](const CodedRun& run, Blocks of_run, Bytes room) {
        return reduction_.codec->conclude(of_run, run.range.count, reduction_.finish, room,
                                          run.residual);
      });
  accept(part, concluded);
  return concluded;
}

void CodedReducer::accept(int part, ConstBytes concluded) { finish(part, {&concluded, 1}); }

}  // namespace gradwire
