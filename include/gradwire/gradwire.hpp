// The whole C++ API.
#pragma once

#include "gradwire/compression.hpp"
#include "gradwire/dtype.hpp"
#include "gradwire/error.hpp"
#include "gradwire/group.hpp"
#include "gradwire/handle.hpp"
#include "gradwire/limits.hpp"
#include "gradwire/options.hpp"
#include "gradwire/residuals.hpp"
#include "gradwire/runtime.hpp"
#include "gradwire/store.hpp"
#include "gradwire/tensor.hpp"
