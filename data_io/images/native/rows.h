// The inner loops of resizing, each over one row. A loop may read and write up to ROW_PADDING
// values beyond the end of a scratch row, but never beyond a row of an image.
#ifndef LOCKSTEP_ROWS_H
#define LOCKSTEP_ROWS_H

#include "kernel.h"

enum { LANE_VALUES = 4, LANE_BYTES = 16, ROW_PADDING = 32 };

// How to stretch a row. Its values are taken in lanes of four, each from 16 bytes of the input.
typedef struct {
  size_t values;
  int32_t *starts;  // For each lane, where its bytes start in the input row.
  // For each value, the offsets of its two inputs within those bytes, as shuffle instructions take
  // them, and the weight of the second input.
  uint32_t *firsts, *seconds;
  float *weights;
} Stretch;

typedef struct {
  void (*stretch)(const uint8_t *from, const Stretch *plan, float *to);
  // Writes each byte as (above + (below - above) * weight + bias), truncated.
  void (*blend_to_bytes)(const float *above, const float *below, float weight, float bias,
                         size_t count, uint8_t *to);
  void (*mirror)(const uint8_t *from, int32_t width, uint8_t *to);
} RowLoops;

// Returns the fastest loops that this processor can run.
const RowLoops *row_loops(void);

#endif
