// Getting a window of an image's pixels by the cheapest route: as stored, cached, or decoded.
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { EXIF_SEARCH_BYTES = 4096, BMP_HEADER_BYTES = 54, MAX_BMP_BYTES = 1 << 28 };
// Where a BMP's header holds each field.
enum { BMP_DATA_OFFSET_AT = 10, BMP_WIDTH_AT = 18, BMP_HEIGHT_AT = 22, BMP_BIT_DEPTH_AT = 28 };

// Looks for an EXIF orientation tag that is not upright, in either byte order. This is true of
// every file that decode.py turns, and perhaps of a few others.
static bool may_need_turning(Bytes content) {
  const uint8_t *end =
      content.data + (content.size < EXIF_SEARCH_BYTES ? content.size : EXIF_SEARCH_BYTES);
  for (const uint8_t *at = content.data; (at = memchr(at, 0x12, (size_t)(end - at))); at++) {
    if (end - at > 8 && at[8] >= 2 &&
        (!memcmp(at, "\x12\0\3\0\0\0\1\0", 8) || !memcmp(at, "\x12\1\3\0\1\0\0\0", 8))) {
      return true;
    }
  }
  return false;
}

static bool is_upright_jpeg(Bytes content) {
  return content.size > 3 && !memcmp(content.data, "\xFF\xD8\xFF", 3) && !may_need_turning(content);
}

static int32_t int32_at(Bytes content, size_t offset) {
  int32_t number;
  memcpy(&number, content.data + offset, sizeof number);
  return number;
}

// Views the pixels of a 24-bit BMP in place. `pack --decoded` stores those: raw rows, behind a
// header that lets any other reader open them.
static bool view_bmp(Bytes content, Pixels *result) {
  if (content.size <= BMP_HEADER_BYTES || content.size > MAX_BMP_BYTES ||
      memcmp(content.data, "BM", 2) != 0 ||
      int32_at(content, BMP_DATA_OFFSET_AT) != BMP_HEADER_BYTES ||
      int32_at(content, BMP_BIT_DEPTH_AT) != 8 * CHANNELS) {
    return false;
  }
  int32_t width = int32_at(content, BMP_WIDTH_AT), height = int32_at(content, BMP_HEIGHT_AT);
  if (width < 1 || height < 1 || width > MAX_BMP_BYTES) return false;
  ptrdiff_t stride = ((ptrdiff_t)width * CHANNELS + 3) / 4 * 4;
  if ((size_t)(BMP_HEADER_BYTES + stride * height) != content.size || may_need_turning(content)) {
    return false;
  }
  *result = (Pixels){content.data + content.size - stride, -stride, height, width, true, NULL};
  return true;
}

// Gets the pixels of an image that is not an upright JPEG, if that needs no decoding.
static bool pixels_without_decoding(Bytes content, size_t cache_bytes, Pixels *result) {
  return view_bmp(content, result) || (cache_bytes && cache_find(content, 0, result));
}

static bool crop(Pixels whole, Box window, Pixels *result) {
  if (window.height > whole.height - window.top || window.width > whole.width - window.left) {
    return false;
  }
  *result = whole;
  result->first += window.top * whole.stride + (ptrdiff_t)window.left * CHANNELS;
  result->height = window.height;
  result->width = window.width;
  return true;
}

// Gets a whole JPEG from the cache, decoding it first if there is room. ACCURATE is not cached,
// since its fancy upsampling makes the edges of a crop differ from the same pixels of the whole.
static bool cached_jpeg(Bytes content, Method method, int halvings, size_t cache_bytes,
                        Pixels *result) {
  if (!cache_bytes || method == ACCURATE) return false;
  int form = method == FROM_WHOLE ? FROM_WHOLE_FORM : halvings;
  if (cache_find(content, form, result)) return true;
  int32_t height, width;
  Pixels whole;
  if (!jpeg_size(content, &height, &width)) return false;
  size_t size = (size_t)((height >> halvings) + 1) * (size_t)((width >> halvings) + 1) * CHANNELS;
  if (!cache_has_room(content.size + size, cache_bytes)) return false;
  if (!jpeg_window(content, method, halvings, NULL, &whole)) return false;
  cache_store(content, form, whole, cache_bytes);
  free(whole.owned);
  return cache_find(content, form, result);
}

bool image_size(Bytes content, size_t cache_bytes, int32_t *height, int32_t *width) {
  if (is_upright_jpeg(content)) return jpeg_size(content, height, width);
  Pixels whole;
  if (!pixels_without_decoding(content, cache_bytes, &whole)) return false;
  *height = whole.height;
  *width = whole.width;
  return true;
}

bool image_window(Bytes content, Pixels decoded, Box window, Method method, int32_t at_least,
                  size_t cache_bytes, Pixels *result) {
  if (window.top < 0 || window.left < 0 || window.height < 1 || window.width < 1) return false;
  int32_t shorter = min32(window.height, window.width);
  int halvings = 0;
  while (at_least && halvings < MAX_HALVINGS && shorter >> (halvings + 1) >= at_least) halvings++;
  Box halved = {window.top >> halvings, window.left >> halvings, window.height >> halvings,
                window.width >> halvings};

  Pixels whole = decoded;
  if (decoded.height) {
    // A user's own decoder may give other pixels than decode.py, whose pixels the cache holds.
    if (cache_bytes && content.size && method != FROM_WHOLE) {
      cache_store(content, 0, decoded, cache_bytes);
    }
  } else if (is_upright_jpeg(content)) {
    return cached_jpeg(content, method, halvings, cache_bytes, &whole)
               ? crop(whole, halved, result)
               : jpeg_window(content, method, halvings, &halved, result);
  } else if (!pixels_without_decoding(content, cache_bytes, &whole)) {
    return false;
  }
  return crop(whole, window, result) &&
         (!halvings || shrink_by_area(*result, halved.height, halved.width, result));
}
