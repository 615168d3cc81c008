// The types and functions that the files of the image kernel share. Only ops.c knows TensorFlow.
//
// Every function gives exactly the bytes of TensorFlow's own ops, or returns false. The graph then
// does the work, so damaged and unusual files fare the same with the kernel as without it.
#ifndef LOCKSTEP_KERNEL_H
#define LOCKSTEP_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A function marked ALSO_FOR is compiled twice, with and without those instructions. The loader
// picks the version that suits the processor.
#if defined(__x86_64__) && !defined(LOCKSTEP_PORTABLE)
#define HAS_X86_VARIANTS 1
#define ALSO_FOR(instructions) __attribute__((target_clones("default", instructions)))
#else
#define HAS_X86_VARIANTS 0
#define ALSO_FOR(instructions)
#endif

enum { CHANNELS = 3, MAX_HALVINGS = 3 };

typedef struct {
  const uint8_t *data;
  size_t size;
} Bytes;

typedef struct {
  int32_t top, left, height, width;
} Box;

// A view of three-byte pixels.
typedef struct {
  const uint8_t *first;  // The top left pixel.
  ptrdiff_t stride;      // Negative if the bottom row is stored first.
  int32_t height, width;
  bool is_bgr;
  void *owned;  // What to free when done with it, if anything.
} Pixels;

// A class index for each pixel, row after row.
typedef struct {
  const uint8_t *values;
  int32_t height, width;
} Mask;

// Which of TensorFlow's ways to get a window of a JPEG to copy. ops.py has the same numbers.
typedef enum {
  FAST,        // DecodeAndCropJpeg with the fast transform, and without fancy upsampling.
  ACCURATE,    // DecodeAndCropJpeg with the accurate transform.
  FROM_WHOLE,  // DecodeJpeg at its defaults, and then Slice.
} Method;

// What an image is rendered to, as floats or as bytes.
typedef struct {
  int32_t height, width;
  float *floats;   // If this is set, the fields below are ignored.
  uint8_t *bytes;  // Each byte is the float value plus `bias`, truncated.
  float bias;
  bool upside_down, mirrored;
} Canvas;

static inline int32_t min32(int32_t a, int32_t b) { return a < b ? a : b; }
static inline int32_t max32(int32_t a, int32_t b) { return a > b ? a : b; }
static inline size_t values_in(int32_t pixels) { return (size_t)pixels * CHANNELS; }

// pixels.c

// Gets the upright image's size, if the kernel can open the image. `cache_bytes` is the budget of
// the decoded cache, which 0 turns off.
bool image_size(Bytes content, size_t cache_bytes, int32_t *height, int32_t *width);
// Gets a window of the image, halved as often as its sides stay `at_least` long (0 for never).
// `decoded` is the whole image if the graph has had to decode it, and otherwise has no pixels.
bool image_window(Bytes content, Pixels decoded, Box window, Method method, int32_t at_least,
                  size_t cache_bytes, Pixels *result);

// jpeg.c

// Reads the size from a JPEG's header.
bool jpeg_size(Bytes content, int32_t *height, int32_t *width);
// Decodes a window of a JPEG at a reduced scale. The window is in pixels of the halved image, and
// NULL takes all of it.
bool jpeg_window(Bytes content, Method method, int halvings, const Box *window, Pixels *result);

// decoded_cache.c

// An image may be cached in several forms: one for each number of halvings, and this one.
enum { FROM_WHOLE_FORM = MAX_HALVINGS + 1, FORMS };

// These count the cache's users. It is emptied when the last one releases it.
void cache_hold(void);
void cache_release(void);
// Gets a view of an image that is cached in this form, valid until the cache is emptied.
bool cache_find(Bytes content, int form, Pixels *result);
bool cache_has_room(size_t more, size_t cache_bytes);
// Stores a copy of the pixels, if the budget allows.
void cache_store(Bytes content, int form, Pixels pixels, size_t cache_bytes);

// records.c

typedef struct {
  const char *path;  // All records of a file have the same pointer.
  int64_t offset;    // Where the record's header starts.
  size_t size;       // The payload's size.
  uint8_t *payload;  // The buffer that reading fills.
} Record;

enum { DAMAGED_RECORD = -1 };

// Returns whether this processor has the instructions for the checksums.
bool can_read_records(void);
// Returns whether the system has all the records in its page cache. It sorts `records`.
bool are_in_memory(Record *records, size_t count);
// Fills the payloads, with `parallelism` reads in flight. It sorts `records`.
// Returns 0, DAMAGED_RECORD or an errno.
int read_records(Record *records, size_t count, size_t parallelism, const char **failed_path);

// area.c

// Shrinks to half the size or less, by averaging over areas.
bool shrink_by_area(Pixels from, int32_t height, int32_t width, Pixels *result);

// bilinear.c

// Resizes pixels to `frame`, which may reach beyond the canvas. The rest of the canvas gets `fill`.
bool resize_to_canvas(Pixels from, Box frame, float fill, const Canvas *canvas);
// Copies floats to the canvas as (value * gain + offset), clipped to 0 to 255.
bool relight_to_canvas(const float *from, float gain, float offset, const Canvas *canvas);

// masks.c

// Resizes a window of the mask to the canvas, by nearest neighbours. The window must be within it.
bool resize_mask_to_canvas(Mask mask, Box window, const Canvas *canvas);
// Picks one of the mask's classes by the first draw, and one of its pixels by the second. Returns
// that pixel's offset, or -1 if all pixels are 0 or `ignored`.
ptrdiff_t pick_marked_pixel(Mask mask, uint8_t ignored, const float draws[2]);

#endif
