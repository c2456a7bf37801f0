/* The kernel on AVX-512. */
#include "kernel.h"

#if defined(__x86_64__) || defined(EMULATE_X86)
#define TARGET "avx512f,avx512bw"
#define LANES 32
#include "x86.h"

typedef uint16_t Vector __attribute__((vector_size(64), may_alias));

INLINE Vector minimum(Vector a, Vector b) { return (Vector)_mm512_min_epi16((__m512i)a, (__m512i)b); }
INLINE Vector maximum(Vector a, Vector b) { return (Vector)_mm512_max_epi16((__m512i)a, (__m512i)b); }
INLINE Vector magnitude(Vector a) { return (Vector)_mm512_abs_epi16((__m512i)a); }
INLINE Vector scale(Vector a, Vector b) { return (Vector)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b); }
INLINE Vector high_product(Vector a, Vector b) { return (Vector)_mm512_mulhi_epi16((__m512i)a, (__m512i)b); }
INLINE Vector zip_low(Vector a, Vector b) { return (Vector)_mm512_unpacklo_epi16((__m512i)a, (__m512i)b); }
INLINE Vector zip_high(Vector a, Vector b) { return (Vector)_mm512_unpackhi_epi16((__m512i)a, (__m512i)b); }
INLINE bool any(Vector mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }

INLINE Vector choose(Vector mask, Vector yes, Vector no) {
    return (Vector)_mm512_mask_blend_epi16(_mm512_movepi16_mask((__m512i)mask), (__m512i)no, (__m512i)yes);
}

INLINE Vector widen(const uint8_t *bytes) {
    return (Vector)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i *)bytes));
}

INLINE Vector load_groups(const uint8_t *at, size_t stride) {
    __m512i groups = _mm512_inserti32x4(_mm512_castsi128_si512(load_group(at)), load_group(at + stride), 1);
    groups = _mm512_inserti32x4(groups, load_group(at + 2 * stride), 2);
    return (Vector)_mm512_inserti32x4(groups, load_group(at + 3 * stride), 3);
}

INLINE void store_groups(uint8_t *at, size_t stride, Vector groups) {
    store_group(at, _mm512_castsi512_si128((__m512i)groups));
    store_group(at + stride, _mm512_extracti32x4_epi32((__m512i)groups, 1));
    store_group(at + 2 * stride, _mm512_extracti32x4_epi32((__m512i)groups, 2));
    store_group(at + 3 * stride, _mm512_extracti32x4_epi32((__m512i)groups, 3));
}

INLINE Vector shift_in(Vector lanes, uint8_t value) {
    const Vector from = {0,  0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14,
                         15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30};
    return (Vector)_mm512_mask_permutexvar_epi16(_mm512_set1_epi16(value), ~1u, (__m512i)from, (__m512i)lanes);
}

#include "lanes.h"
#include "render.h"
#include "planes.h"
#include "unfilter.h"
#include "jpeg_pixels.h"

/* Eight registers hold 256 entries of 16 bits. */
INLINE __m512i look_up_words(const __m512i table[8], __m512i levels) {
    __m512i quarters[4];
    UNROLLED for (int i = 0; i < 4; i++)
        quarters[i] = _mm512_permutex2var_epi16(table[2 * i], levels, table[2 * i + 1]);
    Vector odd = (Vector)levels << 9, upper = (Vector)levels << 8;
    return (__m512i)choose(upper, choose(odd, (Vector)quarters[3], (Vector)quarters[2]),
                           choose(odd, (Vector)quarters[1], (Vector)quarters[0]));
}

OUTLINE size_t look_up_plane(Table table, const uint8_t *in, uint8_t *out, size_t count) {
    const Vector evens = {0,  2,  4,  6,  8,  10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                          32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60, 62};
    __m512i low[8], high[8]; /* each entry's halves */
    UNROLLED for (int i = 0; i < 8; i++) {
        const uint8_t *entries = table.entries + i * LANES * table.item_size;
        __m512i first = low[i] = high[i] = _mm512_loadu_si512(entries);
        if (table.item_size == 2) continue;
        __m512i second = _mm512_loadu_si512(entries + 64);
        low[i] = _mm512_permutex2var_epi16(first, (__m512i)evens, second);
        high[i] = _mm512_permutex2var_epi16(first, (__m512i)(evens + 1), second);
    }
    const __m512i unzipped = _mm512_set_epi64(7, 3, 6, 2, 5, 1, 4, 0); /* zipping works within groups */
    size_t done = 0;
    for (; done + LANES <= count; done += LANES, out += LANES * table.item_size) {
        __m512i levels = (__m512i)widen(in + done);
        if (table.item_size == 2) {
            _mm512_storeu_si512(out, look_up_words(low, levels));
            continue;
        }
        levels = _mm512_permutexvar_epi64(unzipped, levels);
        Vector lows = (Vector)look_up_words(low, levels), highs = (Vector)look_up_words(high, levels);
        _mm512_storeu_si512(out, (__m512i)zip_low(lows, highs));
        _mm512_storeu_si512(out + 64, (__m512i)zip_high(lows, highs));
    }
    return done;
}

const Kernel avx512_kernel = {"avx512", render, unfilter, resize_planes, look_up_plane, decode_jpeg};
#endif
