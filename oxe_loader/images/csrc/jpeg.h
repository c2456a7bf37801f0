/* Plain baseline JPEG, the kind that robot datasets hold: its markers and its Huffman codes (ITU-T T.81).
 *
 * Decoding takes most of a sample's time, so the kernel does it itself: faster than libjpeg-turbo, without the GIL,
 * and only for the rows of the crop. It takes only files that are beyond doubt, and gives that library's bytes. Any
 * other kind, and anything damaged, is left to the library.
 */
#ifndef OXE_JPEG_H
#define OXE_JPEG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define AC_BITS 11 /* of the data, that one look-up takes */
#define DC_BITS 8
#define LONGEST_CODE 16
#define SCAN_PADDING 2048 /* more than a unit of six blocks can read past the data's end */

/* Coefficients are laid out for vectors. A strip is a row of blocks, in runs of eight. A run has its even blocks side
 * by side, as 8 lines of 32 values, and then its odd ones. */
#define RUN_BLOCKS 8
#define RUN_LINE 32
#define RUN_VALUES (64 * RUN_BLOCKS)

enum { DC, AC };

typedef struct {
    int height, width;
    int down, across;             /* luma blocks in a unit, which also has one block of Cb and one of Cr */
    const uint8_t *quantizers[3]; /* 64 each, in zigzag order */
    int tables[3][2];             /* each component's DC and AC table: 0 or 1 */
    const uint8_t *definitions[2][2]; /* by class and table: 16 counts of codes, then their symbols */
    const uint8_t *data, *end;
} Jpeg;

/* What some bits decode to: a coefficient, and where there is room a whole one before it. */
typedef struct {
    uint8_t length, advance; /* of both together; a length of 0 means that the bits are too few */
    uint8_t first_length, first_advance;
    uint16_t offset; /* plus all the bits as a number, this gives the last coefficient */
    uint16_t first_value;
} Step;

typedef struct {
    uint8_t lengths[1 << AC_BITS]; /* the steps', which the next look-up waits for, where they load soonest */
    Step steps[1 << AC_BITS];
    uint32_t stops[LONGEST_CODE]; /* for each length, the 16 bits that follow its last code */
    int starts[LONGEST_CODE];     /* for each length, what turns a code into its symbol's place */
    uint8_t definition[LONGEST_CODE + 256];
    int size; /* of the definition; 0 if the table is not built */
} Huffman;

/* The place reached in a file's codes. */
typedef struct {
    const Huffman *tables[3][2];
    const uint8_t *next, *end;
    uint64_t bits;
    unsigned count;
    uint16_t predictions[3];
} Scan;

static inline int big16(const uint8_t *at) { return at[0] << 8 | at[1]; }

#pragma GCC visibility push(hidden)

extern const uint8_t zigzag[64]; /* each coefficient's place in a block: 8 x row + column */

/* False unless the file is YCbCr in one scan, as 4:2:0, 4:2:2 or 4:4:4, without restarts or a colour profile. */
bool read_jpeg(const uint8_t *data, size_t size, Jpeg *);
/* `codes` must hold the file's data and SCAN_PADDING. `tables` are kept from file to file, and start as zeros. */
bool begin_scan(const Jpeg *, Huffman tables[2][2], uint8_t *codes, Scan *);
/* Fills in one row of units. `strips` are zeroed: `down` of luma, then Cb and Cr. False if the codes are damaged. */
bool read_units(const Jpeg *, Scan *, uint16_t *const strips[4]);
/* Whether the codes ended with the last unit. Most damage shows only here. */
bool is_spent(const Scan *);

#pragma GCC visibility pop

#endif
