// TensorFlow's ResizeArea. It does the same float operations in the same order, to get the same
// bits.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

typedef float Colour __attribute__((vector_size(4 * sizeof(float))));

// The input pixels that one output pixel covers along an axis. It covers the first and the last
// only in part.
typedef struct {
  int32_t first, last;
  float first_weight, last_weight;
} Span;

// Returns how much of the input pixel at `index` lies between `start` and `end`.
static float coverage(int32_t index, float start, float end, float scale) {
  float low = (float)index, high = (float)(index + 1);
  if (low < start) return high > end ? scale : high - start;
  return high > end ? end - low : 1;
}

static Span span_for(int32_t output_index, float scale) {
  float start = (float)output_index * scale, end = (float)(output_index + 1) * scale;
  int32_t first = (int32_t)start, last = (int32_t)ceilf(end) - 1;
  return (Span){first, last, coverage(first, start, end, scale), coverage(last, start, end, scale)};
}

ALSO_FOR("avx2")
static void bytes_to_floats(const uint8_t *restrict from, size_t count, float *restrict to) {
  for (size_t i = 0; i < count; i++) to[i] = from[i];
}

static Colour colour_at(const float *row, int32_t x) {
  Colour colour;
  memcpy(&colour, row + values_in(x), sizeof colour);
  return colour;
}

// Adds one input row, times `weight`, to the sums of a row of output pixels.
static void add_spans(const float *row, int32_t last_x, const Span *spans, int32_t count,
                      float weight, Colour *sums) {
  for (int32_t i = 0; i < count; i++) {
    Span span = spans[i];
    Colour sum = colour_at(row, span.first) * span.first_weight;
    for (int32_t x = span.first + 1; x < span.last; x++) sum += colour_at(row, min32(x, last_x));
    sums[i] += (sum + colour_at(row, min32(span.last, last_x)) * span.last_weight) * weight;
  }
}

bool shrink_by_area(Pixels from, int32_t height, int32_t width, Pixels *result) {
  float y_scale = (float)from.height / (float)height, x_scale = (float)from.width / (float)width;
  float scale = (float)(1.0 / (y_scale * x_scale));
  uint8_t *pixels = malloc((size_t)height * values_in(width)), *next = pixels;
  float *row = calloc(values_in(from.width) + 1, sizeof *row);
  Span *spans = malloc((size_t)width * sizeof *spans);
  Colour *sums = malloc((size_t)width * sizeof *sums);
  bool has_memory = pixels && row && spans && sums;
  for (int32_t x = 0; has_memory && x < width; x++) spans[x] = span_for(x, x_scale);
  for (int32_t y = 0; has_memory && y < height; y++) {
    Span rows = span_for(y, y_scale);
    memset(sums, 0, (size_t)width * sizeof *sums);
    for (int32_t i = rows.first; i <= rows.last; i++) {
      float weight = i == rows.first ? rows.first_weight : i == rows.last ? rows.last_weight : 1;
      bytes_to_floats(from.first + min32(i, from.height - 1) * from.stride, values_in(from.width),
                      row);
      add_spans(row, from.width - 1, spans, width, weight, sums);
    }
    for (int32_t x = 0; x < width; x++) {
      Colour mean = sums[x] * scale + 0.5F;
      for (int channel = 0; channel < CHANNELS; channel++) *next++ = (uint8_t)(int)mean[channel];
    }
  }
  *result = (Pixels){pixels, (ptrdiff_t)values_in(width), height, width, from.is_bgr, pixels};
  free(row);
  free(spans);
  free(sums);
  if (!has_memory) free(pixels);
  return has_memory;
}
