// The settings in force, and how the ranks arrive at them from their options and environments.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "collectives/device/route.hpp"
#include "common/time.hpp"
#include "gradwire/options.hpp"
#include "scheduler/window.hpp"

namespace gradwire {

struct Settings {
  PaceSettings pace{};
  Policy policy = Policy::kPriority;
  bool allreduce_by_library = false;
  bool shared_memory = true;
  gpu::Route gpu_route = gpu::Route::kAuto;
  /// Zero means never.
  Duration stall_warning = std::chrono::seconds(60);
  Duration timeout = std::chrono::seconds(1800);
  Duration peer_timeout{};
  std::string timeline{};
  std::string log_level = "warning";
};

/// Values by name, each in one canonical spelling, so that ranks can compare them as text.
using SettingTexts = std::map<std::string, std::string>;

/// What this rank has set: `options`, over the "NAME=value" entries of `environment`. Variables
/// that look meant for gradwire and are not add to `warnings`. Throws InvalidArgument.
SettingTexts read_settings(const Options& options, const std::vector<std::string>& environment,
                           std::vector<std::string>& warnings);

/// Fills in from rank 0 what `rank` left unset. Throws InvalidArgument, alike on every rank, if
/// ranks differ in a setting that they must share.
SettingTexts reconcile_settings(const std::vector<SettingTexts>& by_rank, int rank);

Settings to_settings(const SettingTexts& texts);

/// `texts`, with the default of each setting that it lacks.
SettingTexts with_defaults(SettingTexts texts);

}  // namespace gradwire
