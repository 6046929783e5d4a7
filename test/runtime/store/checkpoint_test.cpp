// The checkpoint's files, written and read for all ranks by one process.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "runtime/store/checkpoint/reader.hpp"
#include "runtime/store/checkpoint/safetensors.hpp"
#include "runtime/store/model/optimizer.hpp"

// This program's calls to these three act out what an NFS client can do.
namespace {
enum class Rename : std::uint8_t { kWorks, kWorksButReportsAnError, kFails };
Rename next_rename = Rename::kWorks;
std::string missing_folder;
}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved
extern "C" int rename(const char* from, const char* to) noexcept {
  const Rename how = std::exchange(next_rename, Rename::kWorks);
  const int result = how == Rename::kFails ? -1 : renameat(AT_FDCWD, from, AT_FDCWD, to);
  if (how == Rename::kWorks) return result;
  errno = EIO;
  return -1;
}

extern "C" int stat(const char* path, struct stat* status) noexcept {
  if (missing_folder != path) return fstatat(AT_FDCWD, path, status, 0);
  errno = ENOENT;
  return -1;
}

extern "C" int mkdir(const char* path, mode_t mode) noexcept {
  if (missing_folder == path) missing_folder.clear();
  return mkdirat(AT_FDCWD, path, mode);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace gradwire::store {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

const auto kAdam = std::make_shared<const Optimizer>(resolve({.kind = OptimizerKind::kAdam}));

/// The table is longer than a chunk of the reader's.
std::vector<KeySnapshot> empty_keys(int rank, int ranks) {
  const KeyInfo infos[] = {
      {{"w", DType::kFloat16, {5, 1001}}, 0, Layout::dense(5005, ranks, ranks - 1, 256)},
      {{7, DType::kFloat32, {}}, 1, Layout::dense(1, ranks, 0, 256)},
      {{"emb", DType::kFloat32, {4501, 64}, true}, 2, Layout::table(4501, 64, ranks)}};
  std::vector<KeySnapshot> keys;
  for (const KeyInfo& info : infos) {
    keys.push_back({KeyShard(std::make_shared<KeyInfo>(info), rank)});
    keys.back().key_shard.set_optimizer(kAdam);
  }
  return keys;
}

/// Calls visit(element, its value in a checkpoint of this `version`) on all that a rank holds.
template <class Visit>
void for_each_element(std::vector<KeySnapshot>& keys, int rank, int version, Visit visit) {
  for (const KeySnapshot& key : keys) {
    const KeyShard& key_shard = key.key_shard;
    const Part part = key_shard.info->layout.part(rank);
    const std::size_t unit = key_shard.info->layout.unit_elements();
    for (std::size_t array = 0; array < 3; ++array) {
      const auto values = key_shard.columns[array].view().values<float>();
      for (std::size_t i = 0; i < values.size(); ++i) {
        const std::size_t position = (part.first + i / unit * part.stride) * unit + i % unit;
        visit(values[i], static_cast<float>(position * 3 + array + version));
      }
    }
  }
}

class Checkpoint : public testing::Test {
 protected:
  ~Checkpoint() override { fs::remove_all(folder_); }

  Manifest write_shards(int ranks, int version) {
    Manifest manifest{.optimizer = kAdam};
    for (const KeySnapshot& key : empty_keys(0, ranks)) {
      const KeyInfo& info = *key.key_shard.info;
      manifest.keys.push_back({info, {0.5, 0}, {9, 0, 4}, saved_parts(info.layout)});
    }
    manifest.generation = begin_checkpoint(folder_, manifest.descriptions(), false);
    missing_folder = std::exchange(stale_folder_, {});
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<KeySnapshot> keys = empty_keys(rank, ranks);
      for_each_element(keys, rank, version, [](float& element, float value) { element = value; });
      keys[1].residual = allocate(DType::kFloat32, {});
      keys[1].residual->values<float>()[0] = static_cast<float>(12 * (rank + 1));
      manifest.shards.push_back(write_shard(shard_path(folder_, manifest.generation, rank), keys));
    }
    return manifest;
  }
  void save(int ranks, int version) { commit_checkpoint(folder_, write_shards(ranks, version)); }

  /// Returns each rank's residual.
  std::vector<float> expect_loads(int ranks, int version) {
    std::vector<float> residuals;
    for (int rank = 0; rank < ranks; ++rank) {
      const CheckpointReader reader(folder_, rank, ranks);
      reader.verify();
      std::vector<KeySnapshot> keys = empty_keys(rank, ranks);
      reader.restore(keys);
      int wrong = 0;
      for_each_element(keys, rank, version, [&](float got, float value) { wrong += got != value; });
      EXPECT_EQ(wrong, 0) << "rank " << rank << " of " << ranks;
      EXPECT_THAT(keys[2].key_shard.progress, testing::ElementsAre(Progress{9, 0, 4}));
      EXPECT_EQ(keys[0].key_shard.multipliers.lr, 0.5);
      EXPECT_FALSE(keys[0].residual);
      residuals.push_back(keys[1].residual.value().values<float>()[0]);
    }
    return residuals;
  }
  void expect_refused(const std::string& file, const std::string& complaint) {
    EXPECT_THAT([&] { CheckpointReader(folder_, 0, 1).verify(); },
                ThrowsMessage<CheckpointError>(AllOf(HasSubstr(file), HasSubstr(complaint))));
  }

  std::string manifest_text() {
    const File file(manifest_path(folder_), File::Mode::kRead);
    return file.read_text(0, file.size());
  }
  void edit_manifest(const std::string& from, const std::string& to) {
    std::string text = manifest_text();
    std::ofstream(manifest_path(folder_)) << text.replace(text.find(from), from.size(), to);
  }

  fs::path folder_ = fs::path(testing::TempDir()) / ("gradwire-store-" + std::to_string(getpid()));
  /// What the ranks that write the next shards take to be missing.
  std::string stale_folder_;
};

TEST_F(Checkpoint, LoadsOnAnyNumberOfRanks) {
  for (const int saved : {1, 2, 4}) {
    save(saved, saved);
    for (const int loading : {1, 2, 3, 4}) expect_loads(loading, saved);
  }
}

TEST_F(Checkpoint, ResidualsStayWithTheirRanksOrAreSplitEvenly) {
  save(2, 0);
  EXPECT_THAT(expect_loads(2, 0), testing::ElementsAre(12, 24));
  EXPECT_THAT(expect_loads(3, 0), testing::ElementsAre(12, 12, 12));
}

TEST_F(Checkpoint, AnUnfinishedSaveLeavesThePreviousOneAndIsClearedByTheNext) {
  save(2, 1);
  const Manifest unfinished = write_shards(3, 2);
  expect_loads(2, 1);
  fs::resize_file(shard_path(folder_, unfinished.generation, 2), 100);
  EXPECT_THROW(commit_checkpoint(folder_, unfinished), CheckpointError);
  expect_loads(2, 1);

  write_shards(2, 3);
  save(2, 4);
  expect_loads(2, 4);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 2);
}

TEST_F(Checkpoint, UnfinishedSavesGiveUpTheirRoomBeforeTheNextOneWrites) {
  save(2, 1);
  for (int killed = 0; killed < 3; ++killed) write_shards(2, 2);
  const std::vector<fs::path> left(fs::directory_iterator(folder_), {});
  EXPECT_THAT(left, testing::UnorderedElementsAre(manifest_path(folder_), folder_ / "generation-1",
                                                  folder_ / "generation-4"));
  expect_loads(2, 1);
}

TEST_F(Checkpoint, ARenameThatReportsAnErrorLeavesAWholeCheckpoint) {
  save(2, 1);
  next_rename = Rename::kFails;
  EXPECT_THROW(save(2, 2), CheckpointError);
  expect_loads(2, 1);
  next_rename = Rename::kWorksButReportsAnError;
  save(2, 3);
  EXPECT_EQ(next_rename, Rename::kWorks);
  expect_loads(2, 3);
}

TEST_F(Checkpoint, AHostThatRemembersTheFolderAsMissingStillSaves) {
  stale_folder_ = shard_path(folder_, 1, 0).parent_path();
  save(2, 1);
  EXPECT_EQ(missing_folder, "");
  expect_loads(2, 1);
  EXPECT_THAT([&] { write_shard(shard_path(folder_, 9, 0), {}); },
              ThrowsMessage<CheckpointError>(HasSubstr("a folder that all ranks share")));
  EXPECT_FALSE(fs::exists(folder_ / "generation-9"));
}

TEST_F(Checkpoint, SavingSparesOtherProgramsFiles) {
  save(1, 0);
  const fs::path notes = shard_path(folder_, 1, 0).replace_filename("notes.txt");
  std::ofstream(notes) << "keep";
  save(1, 1);
  EXPECT_TRUE(fs::exists(notes));
  std::ofstream(manifest_path(folder_)) << R"({"name": "a web app"})";
  EXPECT_THAT([&] { save(1, 2); }, ThrowsMessage<CheckpointError>(HasSubstr("another program")));
}

TEST_F(Checkpoint, ADamagedShardIsRefusedByName) {
  save(2, 0);
  const fs::path shard = shard_path(folder_, 1, 1);
  std::fstream(shard, std::ios::in | std::ios::out).seekp(100000).put('x');
  expect_refused("shard-1.safetensors", "corrupt");
  fs::resize_file(shard, 100000);
  expect_refused("shard-1.safetensors", "truncated");
  fs::remove(shard);
  expect_refused("shard-1.safetensors", "No such file");
}

TEST_F(Checkpoint, ADamagedOrNewerManifestIsRefusedByName) {
  expect_refused("manifest.json", "No such file");
  save(1, 0);
  edit_manifest("\"rounds\": 9", "\"rounds\": 8");
  expect_refused("manifest.json", "checksum");
  edit_manifest("\"version\": 3", "\"version\": 4");
  expect_refused("manifest.json", "newer");
  fs::resize_file(manifest_path(folder_), 200);
  expect_refused("manifest.json", "truncated");
}

TEST_F(Checkpoint, AnInconsistentManifestIsRefusedDespiteItsChecksum) {
  const Manifest good = write_shards(2, 0);
  const std::function<void(Manifest&)> changes[] = {
      [](Manifest& bad) { bad.keys[0].parts[1].part.count += 1; },
      [](Manifest& bad) { bad.keys[0].parts[0].shard = 2; },
      [](Manifest& bad) { bad.keys[0].parts.pop_back(); },
      [](Manifest& bad) { bad.keys[1].description.key = "w"; },
      [](Manifest& bad) { bad.keys[2].description.shape = {4501}; },
      [](Manifest& bad) {
        bad.keys[2].description.shape = {4600, 64};
      },
      [](Manifest& bad) {
        bad.keys[2].description.shape = {1LL << 40, 1LL << 40};
      },
      [](Manifest& bad) {
        bad.optimizer =
            std::make_shared<Optimizer>(resolve({.kind = OptimizerKind::kAdam, .amsgrad = true}));
      }};
  for (const auto& change : changes) {
    Manifest bad = good;
    change(bad);
    std::ofstream(manifest_path(folder_)) << format_manifest(bad);
    expect_refused(folder_, "corrupt");
  }
}

TEST_F(Checkpoint, AMutatedManifestIsRefusedOrReadUnchanged) {
  save(1, 0);
  std::mt19937 random(0);
  const std::string good = manifest_text();
  const auto mutate = [&](std::string text, std::size_t within) {
    constexpr std::string_view kLetters = "0123456789-e.,:[]{}\" \xff";
    return text.replace(random() % within, random() % 3, 1, kLetters[random() % kLetters.size()]);
  };
  int refused = 0;
  for (int i = 0; i < 2000; ++i) {
    try {
      ASSERT_EQ(format_manifest(parse_manifest(mutate(good, good.size()), "m")), good);
    } catch (const CheckpointError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace gradwire::store
