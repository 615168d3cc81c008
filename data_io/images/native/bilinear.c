// TensorFlow's ResizeBilinear. It does the same float operations in the same order, to get the same
// bits. Each input row is first stretched to the output's width, and two such rows are then
// blended.
#include <stdlib.h>
#include <string.h>

#include "rows.h"

enum { MAX_TAP_STEP = 3, PAIR_BYTES = 2 * CHANNELS, ALIGNMENT = 64, ROWS_AHEAD = 4 };

// An output pixel lies `weight` of the way from the input pixel at `index` to the next.
typedef struct {
  int32_t index;
  float weight;
} Tap;

// The state of resizing one image.
typedef struct {
  Pixels from;
  Stretch stretch;
  int32_t left, width;  // The columns of the canvas that the frame covers.
  // If a lane's 16 bytes cannot hold its pixels, each tap's two are first copied into `gathered`.
  bool is_gathered;
  Tap *taps;
  uint8_t *gathered;
  float fill;
  float *rows[2];  // The last even input row that was stretched, and the last odd one.
  int32_t row_numbers[2];
} Stretcher;

// One allocation, cut into equal parts that each hold a row of floats.
typedef struct {
  uint8_t *memory;
  size_t part_bytes, taken;
} Scratch;

static Scratch new_scratch(int32_t width, size_t parts) {
  size_t part_bytes =
      ((values_in(width) + ROW_PADDING) * sizeof(float) / ALIGNMENT + 1) * ALIGNMENT;
  uint8_t *memory = aligned_alloc(ALIGNMENT, parts * part_bytes);
  return (Scratch){memory ? memset(memory, 0, parts * part_bytes) : NULL, part_bytes, 0};
}

static void *take_part(Scratch *scratch) {
  return scratch->memory + scratch->part_bytes * scratch->taken++;
}

static Tap tap_for(int32_t output_index, int32_t from_size, int32_t to_size) {
  float centre = ((float)output_index + 0.5F) * ((float)from_size / (float)to_size) - 0.5F;
  if (centre < 0) return (Tap){0, 0};
  int32_t index = (int32_t)centre;
  return index < from_size - 1 ? (Tap){index, centre - (float)index} : (Tap){from_size - 1, 0};
}

// Works out which input bytes make each value of a stretched row. All rows use this one plan.
static void plan_stretch(Stretcher *self, Box frame) {
  // A shuffle index of 0x80 gives a zero byte, so each value's upper three bytes are cleared.
  const uint32_t zero_upper_bytes = 0x80808000U;
  const int32_t row_bytes = self->from.width * CHANNELS;
  self->is_gathered = row_bytes < LANE_BYTES;
  for (int32_t x = 0; x < self->width; x++) {
    self->taps[x] = tap_for(self->left - frame.left + x, self->from.width, frame.width);
    self->is_gathered |= x && self->taps[x].index - self->taps[x - 1].index > MAX_TAP_STEP;
  }
  Stretch *stretch = &self->stretch;
  for (size_t i = 0; i < stretch->values; i++) {
    int32_t x = (int32_t)(i / CHANNELS), channel = (int32_t)(i % CHANNELS);
    Tap tap = self->taps[x];
    int32_t pixel = self->is_gathered ? x * PAIR_BYTES : tap.index * CHANNELS;
    int32_t *start = &stretch->starts[i / LANE_VALUES];
    if (i % LANE_VALUES == 0) {
      *start = self->is_gathered ? pixel : min32(pixel, row_bytes - LANE_BYTES);
    }
    uint32_t offset = (uint32_t)(pixel - *start + (self->from.is_bgr ? 2 - channel : channel));
    stretch->firsts[i] = zero_upper_bytes | offset;
    stretch->seconds[i] = zero_upper_bytes | (tap.weight > 0 ? offset + CHANNELS : offset);
    stretch->weights[i] = tap.weight;
  }
}

// Returns input row `y`, stretched to the frame, as a whole row of the canvas.
static const float *stretched_row(Stretcher *self, int32_t y) {
  float *row = self->rows[y % 2], *within = row + values_in(self->left);
  if (self->row_numbers[y % 2] == y) return row;
  self->row_numbers[y % 2] = y;
  const uint8_t *from = self->from.first + y * self->from.stride;
  // The image is seldom in any cache, and the processor cannot foresee the jumps between its rows.
  const uint8_t *upcoming_row =
      self->from.first + min32(y + ROWS_AHEAD, self->from.height - 1) * self->from.stride;
  for (size_t i = 0; i < values_in(self->from.width); i += ALIGNMENT)
    __builtin_prefetch(upcoming_row + i);
  for (int32_t x = 0; self->is_gathered && x < self->width; x++) {
    const uint8_t *pixel = from + values_in(self->taps[x].index);
    uint8_t *pair = self->gathered + (ptrdiff_t)x * PAIR_BYTES;
    memcpy(pair, pixel, CHANNELS);
    if (self->taps[x].weight > 0) memcpy(pair + CHANNELS, pixel + CHANNELS, CHANNELS);
  }
  row_loops()->stretch(self->is_gathered ? self->gathered : from, &self->stretch, within);
  for (size_t i = 0; i < ROW_PADDING; i++) within[self->stretch.values + i] = self->fill;
  return row;
}

ALSO_FOR("avx2")
static void blend(const float *above, const float *below, float weight, size_t count,
                  float *restrict to) {
  for (size_t i = 0; i < count; i++) to[i] = above[i] + (below[i] - above[i]) * weight;
}

// Blends two rows into row `y` of the canvas, with the canvas's flips.
static void write_row(const float *above, const float *below, float weight, int32_t y,
                      const Canvas *canvas, uint8_t *unmirrored) {
  size_t count = values_in(canvas->width);
  if (canvas->floats) {
    blend(above, below, weight, count, canvas->floats + (size_t)y * count);
    return;
  }
  uint8_t *to = canvas->bytes + (size_t)(canvas->upside_down ? canvas->height - 1 - y : y) * count;
  row_loops()->blend_to_bytes(above, below, weight, canvas->bias, count,
                              canvas->mirrored ? unmirrored : to);
  if (canvas->mirrored) row_loops()->mirror(unmirrored, canvas->width, to);
}

bool resize_to_canvas(Pixels from, Box frame, float fill, const Canvas *canvas) {
  const int32_t left = max32(frame.left, 0);
  const int32_t width = min32(frame.left + frame.width, canvas->width) - left;
  if (width < 1 || frame.height < 1) return false;
  Scratch scratch = new_scratch(canvas->width, 10);
  if (!scratch.memory) return false;
  Stretcher self = {
      .from = from, .left = left, .width = width, .fill = fill, .row_numbers = {-1, -1}};
  self.stretch = (Stretch){values_in(width), take_part(&scratch), take_part(&scratch),
                           take_part(&scratch), take_part(&scratch)};
  self.taps = take_part(&scratch);
  self.gathered = take_part(&scratch);
  self.rows[0] = take_part(&scratch);
  self.rows[1] = take_part(&scratch);
  float *blank = take_part(&scratch);
  uint8_t *unmirrored = take_part(&scratch);
  for (size_t i = 0; i < values_in(canvas->width); i++) {
    blank[i] = self.rows[0][i] = self.rows[1][i] = fill;
  }
  plan_stretch(&self, frame);
  for (int32_t y = 0; y < canvas->height; y++) {
    if (y < frame.top || y - frame.top >= frame.height) {
      write_row(blank, blank, 0, y, canvas, unmirrored);
      continue;
    }
    Tap tap = tap_for(y - frame.top, from.height, frame.height);
    const float *above = stretched_row(&self, tap.index);
    write_row(above, stretched_row(&self, tap.index + (tap.weight > 0)), tap.weight, y, canvas,
              unmirrored);
  }
  free(scratch.memory);
  return true;
}

ALSO_FOR("avx2")
static void relight(const float *from, float gain, float offset, size_t count, float *restrict to) {
  for (size_t i = 0; i < count; i++) {
    float value = from[i] * gain + offset;
    value = value < 255 ? value : 255;
    to[i] = value > 0 ? value : 0;
  }
}

bool relight_to_canvas(const float *from, float gain, float offset, const Canvas *canvas) {
  Scratch scratch = new_scratch(canvas->width, 2);
  if (!scratch.memory) return false;
  float *row = take_part(&scratch);
  uint8_t *unmirrored = take_part(&scratch);
  for (int32_t y = 0; y < canvas->height; y++, from += values_in(canvas->width)) {
    relight(from, gain, offset, values_in(canvas->width), row);
    write_row(row, row, 0, y, canvas, unmirrored);
  }
  free(scratch.memory);
  return true;
}
