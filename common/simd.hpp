// Chooses the instruction sets that kernels are compiled for. Include it before any Highway header.
#pragma once

// Each further target costs build time and gains nothing on kernels that memory bounds. All of
// these have vectors of a fixed size, which kernels may therefore keep in arrays and structs.
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
