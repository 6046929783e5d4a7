// Runs a simulation's seeds: a quick fixed set, or those that SIMULATION_SEEDS=FIRST,COUNT names.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <sstream>
#include <string>

namespace gradwire::test {

/// Stops at the first failure, whose message has the setting that replays it.
template <class Run>
void for_each_seed(unsigned count, Run run) {
  unsigned first = 0;
  if (const char* chosen = std::getenv("SIMULATION_SEEDS")) {
    std::istringstream text(chosen);
    char comma = 0;
    ASSERT_TRUE(text >> first >> comma >> count && comma == ',' && text.eof() && count > 0)
        << "SIMULATION_SEEDS must be FIRST,COUNT, not '" << chosen << "'";
  }
  for (unsigned done = 0; done < count && !testing::Test::HasFailure(); ++done) {
    SCOPED_TRACE("SIMULATION_SEEDS=" + std::to_string(first + done) + ",1");
    EXPECT_NO_THROW(run(first + done));
  }
}

}  // namespace gradwire::test
