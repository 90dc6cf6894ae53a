// Arithmetic that is only as exact as Direct3D requires. Shaders read these switches as they run, so one cache of
// compiled shaders serves every setting.
#pragma once

#include <cmath>

#include "settings.h"

extern "C" const int softdml_reciprocal = setting("SOFTDML_RECIPROCAL", 0);
static const bool coarse_sine = setting("SOFTDML_COARSE_SINE", 0);

// Direct3D allows sin and cos an absolute error of 0.0008 within 100 pi, and any error beyond. Here the angle is counted
// in turns in float32, which loses more the larger it is, and the result is rounded to a multiple of 2^-10.
static float coarsely(float (*wave)(float), float x) {
  constexpr float TURN = 2 * M_PI;
  float turns = x * (1 / TURN);
  return rintf(wave((turns - rintf(turns)) * TURN) * 1024) / 1024;
}

extern "C" float softdml_sin(float x) { return coarse_sine ? coarsely(sinf, x) : sinf(x); }

extern "C" float softdml_cos(float x) { return coarse_sine ? coarsely(cosf, x) : cosf(x); }
