// Seeded damage to valid inputs. A failure names its seed, and FUZZ_SEEDS=FIRST,COUNT replays it or
// runs more.
#pragma once

#include <cstdint>
#include <functional>
#include <iterator>
#include <random>
#include <string>
#include <vector>

namespace gradwire::test {

class Mutator {
 public:
  explicit Mutator(std::uint64_t seed) : random_(seed) {}

  std::size_t below(std::size_t bound) { return random_() % bound; }
  template <class Range>
  const auto& pick(const Range& range) {
    return *std::next(std::begin(range), static_cast<std::ptrdiff_t>(below(std::size(range))));
  }

  /// One to three edits, with numbers at the edges of their types, as messages spell them.
  std::string damage_bytes(std::string bytes);
  /// The same with punctuation, decimal numbers and `words`.
  std::string damage_text(std::string text, const std::vector<std::string>& words = {});

 private:
  std::string damage(std::string input, const std::function<std::string()>& token);

  std::mt19937_64 random_;
};

/// Calls `attempt` for each seed until a test fails. It returns whether its input was accepted. A
/// fuzzer whose inputs are all refused, or all accepted, has tested little, so that fails too.
void fuzz(std::uint64_t seeds_by_default, const std::function<bool(Mutator&)>& attempt);

}  // namespace gradwire::test
