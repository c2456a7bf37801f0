/* The kernel on AVX2. */
#include "kernel.h"

#if defined(__x86_64__) || defined(EMULATE_X86)
#define TARGET "avx2"
#define LANES 16
#include "x86.h"

typedef uint16_t Vector __attribute__((vector_size(32), may_alias));

INLINE Vector minimum(Vector a, Vector b) { return (Vector)_mm256_min_epi16((__m256i)a, (__m256i)b); }
INLINE Vector maximum(Vector a, Vector b) { return (Vector)_mm256_max_epi16((__m256i)a, (__m256i)b); }
INLINE Vector magnitude(Vector a) { return (Vector)_mm256_abs_epi16((__m256i)a); }
INLINE Vector scale(Vector a, Vector b) { return (Vector)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b); }
INLINE Vector high_product(Vector a, Vector b) { return (Vector)_mm256_mulhi_epi16((__m256i)a, (__m256i)b); }
INLINE Vector zip_low(Vector a, Vector b) { return (Vector)_mm256_unpacklo_epi16((__m256i)a, (__m256i)b); }
INLINE Vector zip_high(Vector a, Vector b) { return (Vector)_mm256_unpackhi_epi16((__m256i)a, (__m256i)b); }
INLINE Vector widen(const uint8_t *bytes) { return (Vector)_mm256_cvtepu8_epi16(load_group(bytes)); }
INLINE bool any(Vector mask) { return _mm256_movemask_epi8((__m256i)mask); }

INLINE Vector choose(Vector mask, Vector yes, Vector no) {
    return (Vector)_mm256_blendv_epi8((__m256i)no, (__m256i)yes, (__m256i)mask);
}

INLINE Vector load_groups(const uint8_t *at, size_t stride) {
    return (Vector)_mm256_inserti128_si256(_mm256_castsi128_si256(load_group(at)), load_group(at + stride), 1);
}

INLINE void store_groups(uint8_t *at, size_t stride, Vector groups) {
    store_group(at, _mm256_castsi256_si128((__m256i)groups));
    store_group(at + stride, _mm256_extracti128_si256((__m256i)groups, 1));
}

INLINE Vector shift_in(Vector lanes, uint8_t value) {
    __m256i below = _mm256_inserti128_si256(_mm256_set1_epi16(value), _mm256_castsi256_si128((__m256i)lanes), 1);
    return (Vector)_mm256_alignr_epi8((__m256i)lanes, below, 14);
}

#include "lanes.h"
#include "render.h"
#include "planes.h"
#include "unfilter.h"
#include "jpeg_pixels.h"

const Kernel avx2_kernel = {"avx2", render, unfilter, resize_planes, NULL, decode_jpeg};
#endif
