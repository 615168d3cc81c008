// The loops of rows.h, in portable C and with AVX2.
#include "rows.h"

#include <string.h>

static void stretch(const uint8_t *from, const Stretch *plan, float *to) {
  for (size_t i = 0; i < plan->values; i++) {
    const uint8_t *lane = from + plan->starts[i / LANE_VALUES];
    float a = lane[(uint8_t)plan->firsts[i]], b = lane[(uint8_t)plan->seconds[i]];
    to[i] = a + (b - a) * plan->weights[i];
  }
}

static void blend_to_bytes(const float *above, const float *below, float weight, float bias,
                           size_t count, uint8_t *to) {
  for (size_t i = 0; i < count; i++) {
    to[i] = (uint8_t)(int32_t)(above[i] + (below[i] - above[i]) * weight + bias);
  }
}

static void mirror(const uint8_t *from, int32_t width, uint8_t *to) {
  for (int32_t x = 0; x < width; x++) {
    memcpy(to + values_in(x), from + values_in(width - 1 - x), CHANNELS);
  }
}

#if HAS_X86_VARIANTS
#include <immintrin.h>

#define AVX2 static __attribute__((target("avx2")))

AVX2 inline __m256 shuffle_to_floats(__m256i bytes, const uint32_t *places) {
  return _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, _mm256_loadu_si256((const void *)places)));
}

AVX2 void stretch_avx2(const uint8_t *from, const Stretch *plan, float *to) {
  const Stretch local_plan = *plan;
  const int32_t *starts = local_plan.starts;
  for (size_t i = 0; i < local_plan.values; i += 8, starts += 2) {
    __m256i bytes = _mm256_inserti128_si256(
        _mm256_castsi128_si256(_mm_loadu_si128((const void *)(from + starts[0]))),
        _mm_loadu_si128((const void *)(from + starts[1])), 1);
    __m256 a = shuffle_to_floats(bytes, local_plan.firsts + i),
           b = shuffle_to_floats(bytes, local_plan.seconds + i);
    _mm256_storeu_ps(to + i, a + (b - a) * _mm256_loadu_ps(local_plan.weights + i));
  }
}

AVX2 void blend_to_bytes_avx2(const float *above, const float *below, float weight, float bias,
                              size_t count, uint8_t *to) {
  const __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  size_t done = 0;
  for (; done + 32 <= count; done += 32) {
    __m256i quarters[4];
    for (size_t i = 0; i < 4; i++) {
      __m256 a = _mm256_loadu_ps(above + done + 8 * i);
      __m256 b = _mm256_loadu_ps(below + done + 8 * i);
      quarters[i] = _mm256_cvttps_epi32(a + (b - a) * weight + bias);
    }
    __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(quarters[0], quarters[1]),
                                        _mm256_packs_epi32(quarters[2], quarters[3]));
    _mm256_storeu_si256((void *)(to + done), _mm256_permutevar8x32_epi32(bytes, in_order));
  }
  blend_to_bytes(above + done, below + done, weight, bias, count - done, to + done);
}

// Mirrors five pixels at a time.
AVX2 void mirror_avx2(const uint8_t *from, int32_t width, uint8_t *to) {
  const __m128i reversed = _mm_setr_epi8(12, 13, 14, 9, 10, 11, 6, 7, 8, 3, 4, 5, 0, 1, 2, 15);
  for (; width > 5; width -= 5, to += values_in(5)) {
    __m128i five = _mm_loadu_si128((const void *)(from + values_in(width - 5)));
    _mm_storeu_si128((void *)to, _mm_shuffle_epi8(five, reversed));
  }
  mirror(from, width, to);
}
#endif

const RowLoops *row_loops(void) {
#if HAS_X86_VARIANTS
  static const RowLoops with_avx2 = {stretch_avx2, blend_to_bytes_avx2, mirror_avx2};
  if (__builtin_cpu_supports("avx2")) return &with_avx2;
#endif
  static const RowLoops portable = {stretch, blend_to_bytes, mirror};
  return &portable;
}
