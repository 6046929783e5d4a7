// Runs a test on every SIMD level that both this build and this machine have.
#pragma once

#include "common/simd.hpp"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <string>

namespace gradwire {

class OnEachSimdLevel : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

inline std::string simd_level_name(const testing::TestParamInfo<std::int64_t>& level) {
  return hwy::TargetName(level.param);
}

}  // namespace gradwire

#define GRADWIRE_ON_EACH_SIMD_LEVEL(suite)                                                      \
  INSTANTIATE_TEST_SUITE_P(Simd, suite, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
                           gradwire::simd_level_name)
