/* The kernel on the compiler's generic vectors, for any CPU. */
#include <string.h>

#include "kernel.h"

#define LANES 8
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))

typedef uint16_t Vector __attribute__((vector_size(16), may_alias));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Vector){__VA_ARGS__})
#endif

INLINE Vector choose(Vector mask, Vector yes, Vector no) { return (mask & yes) | (~mask & no); }
INLINE Vector zip_low(Vector a, Vector b) { return SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11); }
INLINE Vector zip_high(Vector a, Vector b) { return SHUFFLE(a, b, 4, 12, 5, 13, 6, 14, 7, 15); }

#ifdef __aarch64__ /* compilers do not find these instructions by themselves */
#include <arm_neon.h>
INLINE Vector minimum(Vector a, Vector b) { return (Vector)vminq_s16((int16x8_t)a, (int16x8_t)b); }
INLINE Vector maximum(Vector a, Vector b) { return (Vector)vmaxq_s16((int16x8_t)a, (int16x8_t)b); }
INLINE Vector scale(Vector a, Vector b) { return (Vector)vqrdmulhq_s16((int16x8_t)a, (int16x8_t)b); }
INLINE Vector widen(const uint8_t *bytes) { return (Vector)vmovl_u8(vld1_u8(bytes)); }
#else
/* A loop that is not unrolled first becomes one instruction. */
#define EACH_LANE(expression)                                                                 \
    int16_t x[LANES], y[LANES], lanes[LANES];                                                 \
    memcpy(x, &a, sizeof a), memcpy(y, &b, sizeof b);                                         \
    _Pragma("GCC unroll 1") for (int i = 0; i < LANES; i++) lanes[i] = (int16_t)(expression); \
    memcpy(&a, lanes, sizeof a);                                                              \
    return a
INLINE Vector minimum(Vector a, Vector b) { EACH_LANE(x[i] < y[i] ? x[i] : y[i]); }
INLINE Vector maximum(Vector a, Vector b) { EACH_LANE(x[i] > y[i] ? x[i] : y[i]); }
INLINE Vector high_product(Vector a, Vector b) { EACH_LANE(x[i] * y[i] >> 16); }
INLINE Vector scale(Vector a, Vector b) { return (high_product(a, b) << 1) + (((a * b >> 14) + 1) >> 1); }
INLINE Vector widen(const uint8_t *bytes) {
    uint8_t __attribute__((vector_size(8))) narrow;
    memcpy(&narrow, bytes, sizeof narrow);
    return __builtin_convertvector(narrow, Vector);
}
#endif

INLINE Vector magnitude(Vector a) { return maximum(a, -a); }

INLINE bool any(Vector mask) {
    uint64_t halves[2];
    memcpy(halves, &mask, sizeof mask);
    return halves[0] | halves[1];
}

INLINE Vector load_groups(const uint8_t *at, size_t stride) {
    (void)stride;
    Vector loaded;
    memcpy(&loaded, at, sizeof loaded);
    return loaded;
}

INLINE void store_groups(uint8_t *at, size_t stride, Vector groups) {
    (void)stride;
    memcpy(at, &groups, sizeof groups);
}

INLINE Vector shift_in(Vector lanes, uint8_t value) {
    return SHUFFLE((Vector){0}, lanes, 7, 8, 9, 10, 11, 12, 13, 14) | (Vector){value};
}

#include "lanes.h"
#include "render.h"
#include "planes.h"
#include "unfilter.h"

const Kernel portable_kernel = {"portable", render, unfilter, resize_planes, NULL, NULL};
