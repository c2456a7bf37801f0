/* What the kernel builds from an instruction set's few operations.
 *
 * The passes work on bands of LANES rows. A band is transposed, so that a vector holds one channel of one column,
 * with a row in each 16-bit lane. Filtering along a row and colour changes then need no shuffles.
 *
 * A vector is made of groups of 8 lanes. Before including this, a file defines LANES, INLINE, the type Vector, and:
 *   minimum, maximum, magnitude   on signed lanes
 *   scale(a, b)                   (a * b + 2^14) >> 15
 *   choose(mask, yes, no), any(mask)
 *   zip_low, zip_high             interleave the lanes of two vectors, within each group
 *   load_groups, store_groups     move group g from or to the 16 bytes at `at + g * stride`
 *   widen(bytes)                  LANES bytes, one in each lane
 *   shift_in(vector, value)       moves each lane up by one, and puts the value in lane 0
 */
#include <string.h>

typedef int16_t SignedVector __attribute__((vector_size(2 * LANES)));
typedef int32_t Pairs __attribute__((vector_size(2 * LANES)));
typedef uint32_t UnsignedPairs __attribute__((vector_size(2 * LANES)));
typedef float FloatPairs __attribute__((vector_size(2 * LANES)));

#define UNROLLED _Pragma("GCC unroll 16")

INLINE Vector splat(int value) { return (Vector){0} + (uint16_t)value; }
INLINE Vector splat_pair(uint32_t pair) { return (Vector)((UnsignedPairs){0} + pair); }
INLINE Vector greater(Vector a, Vector b) { return (Vector)((SignedVector)a > (SignedVector)b); }
INLINE Vector equal(Vector a, Vector b) { return (Vector)(a == b); }
INLINE Vector clamp(Vector value, Vector low, Vector high) { return minimum(maximum(value, low), high); }
INLINE int at_most(int value, int limit) { return value < limit ? value : limit; }

INLINE void zip_halves(const Vector in[8], Vector out[8]) {
    UNROLLED for (int i = 0; i < 4; i++) {
        out[2 * i] = zip_low(in[i], in[i + 4]);
        out[2 * i + 1] = zip_high(in[i], in[i + 4]);
    }
}

INLINE void transpose(const Vector in[8], Vector out[8]) {
    Vector once[8], twice[8];
    zip_halves(in, once);
    zip_halves(once, twice);
    zip_halves(twice, out);
}

/* Turns 16 bytes of each of LANES rows into 8 columns of 16 bits. */
INLINE void read_columns(const uint8_t *rows, size_t stride, Vector columns[8]) {
    Vector loaded[8];
    UNROLLED for (int i = 0; i < 8; i++) loaded[i] = load_groups(rows + i * stride, 8 * stride);
    transpose(loaded, columns);
}

/* Turns 16 columns of values below 256 into 8 rows of 16 bytes, within each group. */
INLINE void pack_columns(const Vector columns[16], Vector rows[8]) {
    Vector packed[8];
    UNROLLED for (int i = 0; i < 8; i++) packed[i] = columns[2 * i] | columns[2 * i + 1] << 8;
    transpose(packed, rows);
}

/* Writes such columns as 16 bytes of each of LANES rows. */
INLINE void write_columns(const Vector columns[16], uint8_t *rows, size_t stride) {
    Vector transposed[8];
    pack_columns(columns, transposed);
    UNROLLED for (int i = 0; i < 8; i++) store_groups(rows + i * stride, 8 * stride, transposed[i]);
}
