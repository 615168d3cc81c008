// What graph_masks.py does to the mask of a segmenter's crop.
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { CLASSES = 256 };

// TensorFlow's ResizeNearestNeighbor, with the same float operations.
static int32_t nearest(int32_t output_index, int32_t from_size, int32_t to_size) {
  float centre = ((float)output_index + 0.5F) * ((float)from_size / (float)to_size);
  return min32((int32_t)centre, from_size - 1);
}

bool resize_mask_to_canvas(Mask mask, Box window, const Canvas *canvas) {
  const int32_t height = canvas->height, width = canvas->width;
  int32_t *columns = malloc((size_t)width * sizeof *columns);
  if (!columns) return false;
  for (int32_t x = 0; x < width; x++) {
    columns[x] = window.left + nearest(canvas->mirrored ? width - 1 - x : x, window.width, width);
  }
  uint8_t *to = canvas->bytes;
  for (int32_t y = 0; y < height; y++, to += width) {
    int32_t row = nearest(canvas->upside_down ? height - 1 - y : y, window.height, height);
    const uint8_t *from = mask.values + (ptrdiff_t)(window.top + row) * mask.width;
    for (int32_t x = 0; x < width; x++) to[x] = from[columns[x]];
  }
  free(columns);
  return true;
}

static int32_t pick_index(int32_t count, float draw) {
  return max32(0, min32((int32_t)(draw * (float)count), count - 1));
}

// Returns the next pixel that is not background, or `end`. Most of a mask is background.
static const uint8_t *skip_background(const uint8_t *at, const uint8_t *end) {
  static const uint8_t blank[sizeof(uint64_t)];
  while (end - at >= (ptrdiff_t)sizeof blank && !memcmp(at, blank, sizeof blank)) {
    at += sizeof blank;
  }
  while (at < end && !*at) at++;
  return at;
}

ptrdiff_t pick_marked_pixel(Mask mask, uint8_t ignored, const float draws[2]) {
  const uint8_t *end = mask.values + (ptrdiff_t)mask.height * mask.width;
  int32_t pixel_counts[CLASSES] = {0}, class_count = 0;
  uint8_t classes[CLASSES];  // In the order of their first pixels, as tf.unique gives them.
  for (const uint8_t *at = mask.values; (at = skip_background(at, end)) < end; at++) {
    if (*at != ignored && !pixel_counts[*at]++) classes[class_count++] = *at;
  }
  if (!class_count) return -1;
  uint8_t chosen = classes[pick_index(class_count, draws[0])];
  int32_t to_pass = pick_index(pixel_counts[chosen], draws[1]);
  const uint8_t *at = memchr(mask.values, chosen, (size_t)(end - mask.values));
  while (*at != chosen || to_pass--) at++;
  return at - mask.values;
}
