#include "runtime/settings.hpp"

#include <gmock/gmock.h>

#include "gradwire/error.hpp"

namespace gradwire {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

SettingTexts read(const std::vector<std::string>& environment, const Options& options = {}) {
  std::vector<std::string> warnings;
  return read_settings(options, environment, warnings);
}

TEST(Settings, SizesTakeSuffixesInAnyCase) {
  for (const char* text : {"1048576", "1M", "1024k", "1MiB", "1 mb", " 0.0009765625G "}) {
    EXPECT_EQ(parse_bytes(text), 1 << 20) << text;
  }
  for (const char* text : {"", "M", "-1", "1.5", "12Q", "1KK", "1ib", "1e30", "nan", "1,024"}) {
    EXPECT_THROW(parse_bytes(text), InvalidArgument) << text;
  }
}

TEST(Settings, AMalformedValueIsRefusedByName) {
  for (const std::string entry : {"GRADWIRE_SLICE_BYTES=0", "GRADWIRE_SLICE_BYTES=9G",
                                  "GRADWIRE_SCHEDULE=lifo", "GRADWIRE_TIMEOUT_SECONDS=-1",
                                  "GRADWIRE_TIMEOUT_SECONDS=nan", "GRADWIRE_SHARED_MEMORY=2"}) {
    EXPECT_THAT([&] { read({entry}); },
                ThrowsMessage<InvalidArgument>(HasSubstr(entry.substr(0, entry.find('=')))));
  }
  EXPECT_THROW(read({}, {.schedule = "lifo"}), InvalidArgument);
}

TEST(Settings, OptionsWinOverVariablesAndStrangersAreWarnedOf) {
  std::vector<std::string> warnings;
  const Settings settings =
      to_settings(read_settings({.slice_bytes = 4096},
                                {"GRADWIRE_SLICE_BYTES=1M", "GRADWIRE_SCHEDULE=FIFO",
                                 "GRADWIRE_SLIZE=1", "HOROVOD_TIMELINE=t", "PATH=/bin"},
                                warnings));
  EXPECT_EQ(settings.pace.slice_bytes, 4096);
  EXPECT_EQ(settings.policy, Policy::kFifo);
  EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr("GRADWIRE_SLIZE"),
                                             HasSubstr("set GRADWIRE_TIMELINE")));
}

TEST(Settings, RanksInheritFromRankZeroAndMayNotConflict) {
  const SettingTexts first = read({"GRADWIRE_SLICE_BYTES=1M", "GRADWIRE_LOG_LEVEL=info"});
  const SettingTexts alike = read({"GRADWIRE_SLICE_BYTES=1024K", "GRADWIRE_LOG_LEVEL=off"});
  EXPECT_EQ(reconcile_settings({first, {}, alike}, 1), first);
  EXPECT_EQ(reconcile_settings({first, {}, alike}, 2).at("log_level"), "off");
  EXPECT_THAT(
      [&] {
        reconcile_settings({first, {}, read({"GRADWIRE_SLICE_BYTES=2M"})}, 0);
      },
      ThrowsMessage<InvalidArgument>(AllOf(HasSubstr("GRADWIRE_SLICE_BYTES"),
                                           HasSubstr("ranks 0, 1: '1048576'; rank 2: '2097152'"))));
}

}  // namespace
}  // namespace gradwire
