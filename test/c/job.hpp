// The runtime that the C ABI's tests share, and their shorthands.
#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "gradwire/gradwire.h"

namespace gradwire::c_test {

inline gw_runtime* runtime = nullptr;

class Job : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    const char* const settings[] = {"slice_bytes=64K", "timeout_seconds=60", nullptr};
    gw_options options = GW_OPTIONS_INIT;
    options.settings = settings;
    ASSERT_EQ(gw_init(&options, &runtime), GW_OK) << gw_last_error();
  }
  static void TearDownTestSuite() { gw_runtime_destroy(runtime); }

 public:
  gw_group* world = gw_world(runtime);
  int rank = gw_rank(world);
  int size = gw_size(world);
  /// 0 + 1 + ... over the ranks.
  float rank_sum = static_cast<float>(size * (size - 1)) / 2;
};

// NOLINTBEGIN(readability-identifier-naming): spelt like GoogleMock's own matchers
MATCHER(Succeeds, "") {
  *result_listener << gw_last_error();
  return arg == GW_OK;
}

MATCHER_P(IsRefusedFor, cause, "") {
  *result_listener << gw_last_error();
  return arg == GW_INVALID_ARGUMENT && testing::Value(gw_last_error(), testing::HasSubstr(cause));
}
// NOLINTEND(readability-identifier-naming)

/// A vector of floats, and the gw_tensor that views it.
struct Floats {
  Floats(std::initializer_list<float> initial) : values(initial) {}
  Floats(const Floats&) = delete;

  std::vector<float> values;
  std::int64_t length = static_cast<std::int64_t>(values.size());
  gw_tensor tensor = GW_TENSOR_INIT(values.data(), GW_FLOAT32, 1, &length);
};

template <class T>
std::vector<T> elements(const gw_tensor& tensor) {
  std::int64_t count = 1;
  for (int i = 0; i < tensor.ndim; ++i) count *= tensor.shape[i];
  const auto* first = static_cast<const T*>(tensor.data);
  return {first, first + count};
}

/// Waits for the result, and destroys the handle.
inline std::vector<float> take_output(gw_handle* handle) {
  const std::unique_ptr<gw_handle, decltype(&gw_handle_destroy)> owned(handle, gw_handle_destroy);
  gw_tensor output = GW_TENSOR_INIT(nullptr, 0, 0, nullptr);
  if (gw_handle_output(handle, &output) == GW_OK) return elements<float>(output);
  ADD_FAILURE() << gw_last_error();
  return {};
}

}  // namespace gradwire::c_test
