/* Huffman codes to coefficients. Each look-up must wait for the one before, so most are made to give two values. */
#include <string.h>

#include "jpeg.h"

#if defined(__x86_64__) && !defined(EMULATE_X86)
#define QUICK_SHIFTS __attribute__((target("bmi2")))
#else
#define QUICK_SHIFTS
#endif
#define INLINE static inline __attribute__((always_inline)) QUICK_SHIFTS
#define RARELY(condition) __builtin_expect(!!(condition), 0)

/* A block is sound if it ends on its last coefficient, or with the symbol whose advance is END. */
#define LAST 63
#define DAMAGED 64
#define END 128
#define SIXTEEN_ZEROS 0xF0

#define ZIGZAG(at)                                                                                                     \
    at(0), at(1), at(8), at(16), at(9), at(2), at(3), at(10), at(17), at(24), at(32), at(25), at(18), at(11), at(4),   \
        at(5), at(12), at(19), at(26), at(33), at(40), at(48), at(41), at(34), at(27), at(20), at(13), at(6), at(7),   \
        at(14), at(21), at(28), at(35), at(42), at(49), at(56), at(57), at(50), at(43), at(36), at(29), at(22),        \
        at(15), at(23), at(30), at(37), at(44), at(51), at(58), at(59), at(52), at(45), at(38), at(31), at(39),        \
        at(46), at(53), at(60), at(61), at(54), at(47), at(55), at(62), at(63)
#define IN_RUN(place) (place / 8 * RUN_LINE + place % 8)

const uint8_t zigzag[64] = {ZIGZAG()};
/* The end of a block writes a zero. Beyond the block, that lands on its last coefficient, which is zero still. */
static const uint8_t places[256] = {ZIGZAG(IN_RUN), [LAST + 1 ... 255] = IN_RUN(LAST)};

/* A symbol is a run of zeros and the size of a value. The value's bits follow its code, and the first is its sign. */
static Step step_of(int code, int code_length, int symbol, bool is_positive) {
    int size = symbol & 15;
    return (Step){.length = (uint8_t)(code_length + size),
                  .advance = (uint8_t)(symbol ? (symbol >> 4) + 1 : END),
                  .first_advance = 1, /* a zero, where there is a zero or where the value will go */
                  .offset = (uint16_t)(-(code << size) - (is_positive ? 0 : (1 << size) - 1))};
}

static bool is_symbol(int class, int symbol) {
    if (class == DC) return symbol <= 11;
    return symbol & 15 ? (symbol & 15) <= 10 : !symbol || symbol == SIXTEEN_ZEROS;
}

/* `needs` is how many bits decide each step. */
static void pair_steps(Step *steps, const uint8_t *needs) {
    Step singles[1 << AC_BITS];
    memcpy(singles, steps, sizeof singles);
    for (int index = 0; index < 1 << AC_BITS; index++) {
        Step first = singles[index];
        if (!first.length || first.length >= AC_BITS || first.advance == END) continue;
        int left = AC_BITS - first.length, bits = index >> left, rest = (index << first.length) % (1 << AC_BITS);
        Step second = singles[rest];
        if (!second.length || needs[rest] > left) continue;
        steps[index] = (Step){.length = (uint8_t)(first.length + second.length),
                              .advance = (uint8_t)(first.advance + second.advance),
                              .first_length = first.length,
                              .first_advance = first.advance,
                              .offset = (uint16_t)(second.offset - (bits << second.length)),
                              .first_value = (uint16_t)(bits + first.offset)};
    }
}

static bool build(Huffman *table, int class, const uint8_t *definition) {
    int size = LONGEST_CODE, width = class == DC ? DC_BITS : AC_BITS;
    for (int i = 0; i < LONGEST_CODE; i++) size += definition[i];
    if (table->size == size && !memcmp(table->definition, definition, size)) return true;
    table->size = 0;
    memset(table->steps, 0, sizeof(Step) << width);
    uint8_t needs[1 << AC_BITS];
    for (int length = 1, code = 0, at = LONGEST_CODE; length <= LONGEST_CODE; length++, code *= 2) {
        int stop = code + definition[length - 1];
        if (stop >= 1 << length) return false; /* no code may be all ones */
        table->starts[length - 1] = at - code, table->stops[length - 1] = stop << (LONGEST_CODE - length);
        for (; code < stop; code++) {
            int symbol = definition[at++], signs = symbol & 15 ? 2 : 1, needed = length + signs - 1;
            if (!is_symbol(class, symbol)) return false;
            for (int sign = 0; sign < signs && needed <= width; sign++) {
                Step step = step_of(code, length, symbol, sign);
                int count = 1 << (width - needed), first = (code * signs + sign) * count;
                for (int i = first; i < first + count; i++) table->steps[i] = step, needs[i] = (uint8_t)needed;
            }
        }
    }
    if (class == AC) pair_steps(table->steps, needs);
    for (int i = 0; i < 1 << width; i++) table->lengths[i] = table->steps[i].length;
    memcpy(table->definition, definition, table->size = size);
    return true;
}

/* Drops the zero that follows each 0xFF. Returns the end of the codes, or NULL unless the image ends there. */
static uint8_t *unstuff(const uint8_t *data, const uint8_t *end, uint8_t *out) {
    for (const uint8_t *mark; (mark = memchr(data, 0xFF, end - data)) && end - mark >= 2; data = mark + 2) {
        out = (uint8_t *)memcpy(out, data, mark - data) + (mark - data);
        if (mark[1]) return mark[1] == 0xD9 ? out : NULL;
        *out++ = 0xFF;
    }
    return NULL;
}

INLINE void refill(Scan *scan) {
    uint64_t word;
    memcpy(&word, scan->next, sizeof word);
    scan->bits |= __builtin_bswap64(word) >> scan->count;
    scan->next += (63 - scan->count) >> 3;
    scan->count |= 56;
}

bool begin_scan(const Jpeg *jpeg, Huffman tables[2][2], uint8_t *codes, Scan *scan) {
    uint8_t *end = unstuff(jpeg->data, jpeg->end, codes);
    if (!end) return false;
    *scan = (Scan){.next = codes, .end = memset(end, 0, SCAN_PADDING)};
    for (int c = 0; c < 3; c++)
        for (int class = DC; class <= AC; class++) {
            int number = jpeg->tables[c][class];
            scan->tables[c][class] = &tables[class][number];
            if (!build(&tables[class][number], class, jpeg->definitions[class][number])) return false;
        }
    return true;
}

/* For a code that is too long for the table of steps. */
INLINE Step long_step(const Huffman *table, uint64_t bits, int width) {
    int length = width;
    for (int i = width - 1; i < LONGEST_CODE; i++) length += bits >> (64 - LONGEST_CODE) >= table->stops[i];
    if (length > LONGEST_CODE) return (Step){.length = 1, .advance = DAMAGED, .first_advance = 1};
    int code = (int)(bits >> (64 - length));
    return step_of(code, length, table->definition[code + table->starts[length - 1]], bits << length >> 63);
}

INLINE uint16_t take(Scan *scan, unsigned length, uint16_t offset) {
    uint16_t value = (uint16_t)((scan->bits >> (-length & 63)) + offset);
    scan->bits <<= length;
    scan->count -= length;
    return value;
}

/* Takes the step at `index`, and returns whether the block goes on. */
INLINE bool take_ac(Scan *scan, const Huffman *table, size_t index, uint16_t *block, size_t *reached) {
    Step rare;
    const Step *step = &table->steps[index];
    unsigned length = table->lengths[index];
    if (RARELY(!length)) rare = long_step(table, scan->bits, AC_BITS), step = &rare, length = rare.length;
    size_t first = *reached + step->first_advance;
    block[places[first]] = step->first_value;
    if (RARELY(first >= LAST) && step->first_length) { /* what looked like a second value is the next block's */
        take(scan, step->first_length, 0);
        *reached = first;
        return false;
    }
    *reached += step->advance;
    block[places[*reached]] = take(scan, length, step->offset);
    return *reached < LAST;
}

/* A refill leaves 64 true bits. Two steps use at most 53, so the next look-up need not wait for its refill. */
INLINE bool read_block(Scan *scan, const Huffman *const tables[2], uint16_t *prediction, uint16_t *block) {
    const Huffman *table = tables[AC];
    refill(scan);
    Step step = tables[DC]->steps[scan->bits >> (64 - DC_BITS)];
    if (RARELY(!step.length) && (step = long_step(tables[DC], scan->bits, DC_BITS)).advance == DAMAGED) return false;
    block[0] = *prediction += take(scan, step.length, step.offset);
    size_t reached = 0, index;
    do {
        index = scan->bits >> (64 - AC_BITS);
        refill(scan);
    } while (take_ac(scan, table, index, block, &reached) &&
             take_ac(scan, table, scan->bits >> (64 - AC_BITS), block, &reached));
    return reached - DAMAGED >= END - DAMAGED;
}

QUICK_SHIFTS bool read_units(const Jpeg *jpeg, Scan *shared, uint16_t *const strips[4]) {
    Scan scan = {.next = shared->next, .bits = shared->bits, .count = shared->count}; /* a copy stays in registers */
    const size_t across = jpeg->across, luma = jpeg->down * across, units = (jpeg->width - 1) / (8 * across) + 1;
    for (size_t unit = 0; unit < units; unit++) {
        if (scan.next > shared->end + sizeof scan.bits) return false;
        for (size_t i = 0; i < luma + 2; i++) {
            size_t c = i < luma ? 0 : i - luma + 1, at = c ? unit : unit * across + i % 2;
            uint16_t *run = strips[c ? c + 1 : i / 2] + at / RUN_BLOCKS * RUN_VALUES;
            uint16_t *block = run + at % 2 * (RUN_VALUES / 2) + at % RUN_BLOCKS / 2 * 8;
            if (!read_block(&scan, shared->tables[c], &shared->predictions[c], block)) return false;
        }
    }
    shared->next = scan.next, shared->bits = scan.bits, shared->count = scan.count;
    return true;
}

bool is_spent(const Scan *scan) {
    ptrdiff_t left = 8 * (scan->end - scan->next) + scan->count;
    return left >= 0 && left < 8;
}
