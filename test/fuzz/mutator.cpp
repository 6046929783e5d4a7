#include "test/fuzz/mutator.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "common/wire.hpp"

#if defined(__SANITIZE_ADDRESS__)
// A finding then raises SIGABRT, whose handler names the seed.
extern "C" const char* __asan_default_options() { return "abort_on_error=1"; }
extern "C" const char* __ubsan_default_options() { return "abort_on_error=1"; }
#endif

namespace gradwire::test {
namespace {

constexpr unsigned kSecondsForOneSeed = 60;

std::string replay_line;

void name_seed_and_die(int signal) {
  std::ignore = write(STDERR_FILENO, replay_line.data(), replay_line.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

std::string Mutator::damage(std::string input, const std::function<std::string()>& token) {
  for (std::size_t edits = below(2) == 0 ? 1 : 1 + below(3); edits > 0; --edits) {
    const std::size_t at = below(input.size() + 1);
    const std::size_t kind = below(10);
    if (kind < 3 && at < input.size()) {
      input[at] = static_cast<char>(kind == 0 ? random_() : input[at] ^ (1U << below(8)));
    } else if (kind == 3) {
      input.erase(at, below(4) == 0 ? std::string::npos : 1 + below(8));
    } else if (kind == 4) {
      const std::size_t from = below(input.size() + 1);
      input.insert(at, input.substr(from, 1 + below(32)));
    } else {
      const std::size_t replaced = kind < 8 ? 1 : below(9);
      input.replace(at, replaced, token());
    }
  }
  return input;
}

std::string Mutator::damage_bytes(std::string bytes) {
  return damage(std::move(bytes), [this] {
    constexpr std::array kEdges{7, 8, 16, 31, 32, 56, 62, 63};
    const std::uint64_t edge = std::uint64_t{1} << pick(kEdges);
    const std::array<std::uint64_t, 6> numbers{0, below(4), below(16), edge - 1, edge, UINT64_MAX};
    WireWriter writer;
    writer.number(pick(numbers));
    return std::string(reinterpret_cast<const char*>(writer.bytes().data()), writer.bytes().size());
  });
}

std::string Mutator::damage_text(std::string text, const std::vector<std::string>& words) {
  static const std::vector<std::string> kTokens{
      "0",     "1",      "-1",   "-0",     "0.5",        "1e308",
      "1e999", "1e-320", "nan",  "inf",    "4294967296", "9223372036854775808",
      "true",  "null",   "[]",   "{}",     " ",          "\t",
      ",",     ":",      "=",    ".",      "\"",         "\\",
      "%s",    "\xff",   "\xc3", {"\0", 1}};
  return damage(std::move(text),
                [&] { return pick(words.empty() || below(2) == 0 ? kTokens : words); });
}

void fuzz(std::uint64_t seeds_by_default, const std::function<bool(Mutator&)>& attempt) {
  std::uint64_t first = 0;
  std::uint64_t count = seeds_by_default;
  if (const char* chosen = std::getenv("FUZZ_SEEDS")) {
    const std::string range = chosen;
    ASSERT_NE(range.find(','), std::string::npos) << "FUZZ_SEEDS must be FIRST,COUNT";
    first = std::stoull(range);
    count = std::stoull(range.substr(range.find(',') + 1));
  }
  for (const int signal : {SIGABRT, SIGALRM}) std::signal(signal, name_seed_and_die);

  std::uint64_t accepted = 0;
  for (std::uint64_t seed = first; seed < first + count && !testing::Test::HasFailure(); ++seed) {
    replay_line = "replay with FUZZ_SEEDS=" + std::to_string(seed) + ",1\n";
    SCOPED_TRACE(replay_line);
    alarm(kSecondsForOneSeed);
    Mutator mutator(seed);
    EXPECT_NO_THROW(accepted += attempt(mutator) ? 1 : 0);
  }
  alarm(0);
  if (count < 1000 || testing::Test::HasFailure()) return;
  EXPECT_GT(accepted, count / 100);
  EXPECT_LT(accepted, count - count / 100);
}

}  // namespace gradwire::test
