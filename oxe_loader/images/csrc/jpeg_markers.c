/* Reads a JPEG's markers, up to its scan. Whatever libjpeg would refuse, warn of or read otherwise is refused. */
#include <string.h>

#include "jpeg.h"

#define NARROWEST 8   /* libjpeg does not smooth the chroma of very narrow images */
#define LONGEST 65500 /* its limit */

enum { BASELINE = 0xC0, HUFFMAN = 0xC4, SCAN = 0xDA, QUANTIZERS = 0xDB, RESTARTS = 0xDD, COMMENT = 0xFE };
enum { JFIF = 0xE0, PROFILE = 0xE2, ADOBE = 0xEE, LAST_APPLICATION = 0xEF };

typedef struct {
    const uint8_t *components, *quantizers[4];
    bool is_jfif;
} Seen;

static bool read_quantizers(const uint8_t *at, int size, Seen *seen) {
    for (; size >= 65 && *at < 4; at += 65, size -= 65) seen->quantizers[*at] = at + 1;
    return !size;
}

static bool read_definitions(const uint8_t *at, int size, Jpeg *jpeg) {
    while (size > LONGEST_CODE && !(*at & ~0x11)) {
        int symbols = 0;
        for (int length = 1; length <= LONGEST_CODE; length++) symbols += at[length];
        if (symbols > 256) return false;
        jpeg->definitions[*at >> 4][*at & 1] = at + 1;
        if ((size -= 1 + LONGEST_CODE + symbols) > 0) at += 1 + LONGEST_CODE + symbols;
    }
    return !size;
}

/* A component is its name, its blocks across and down, and its quantizer. */
static bool read_frame(const uint8_t *at, int size, Jpeg *jpeg, Seen *seen) {
    if (seen->components || size != 6 + 3 * 3 || at[0] != 8 || at[5] != 3) return false;
    jpeg->height = big16(at + 1), jpeg->width = big16(at + 3);
    const uint8_t *luma = seen->components = at + 6, *blue = luma + 3, *red = luma + 6;
    jpeg->across = luma[1] >> 4, jpeg->down = luma[1] & 15;
    return jpeg->height >= 1 && jpeg->height <= LONGEST && jpeg->width >= NARROWEST && jpeg->width <= LONGEST &&
           (luma[1] == 0x22 || luma[1] == 0x21 || luma[1] == 0x11) && blue[1] == 0x11 && red[1] == 0x11;
}

static bool read_scan(const uint8_t *at, int size, Jpeg *jpeg, const Seen *seen) {
    if (!seen->components || size != 1 + 3 * 2 + 3 || *at != 3 || memcmp(at + 7, "\0\x3F\0", 3)) return false;
    int first_name = seen->is_jfif ? seen->components[0] : 1; /* without JFIF, other names can mean RGB */
    for (int c = 0; c < 3; c++) {
        const uint8_t *component = seen->components + 3 * c, name = at[1 + 2 * c], tables = at[2 + 2 * c];
        if (component[0] != first_name + c || name != component[0] || component[2] > 3 || tables & ~0x11) return false;
        int dc = jpeg->tables[c][DC] = tables >> 4, ac = jpeg->tables[c][AC] = tables & 1;
        jpeg->quantizers[c] = seen->quantizers[component[2]];
        if (!jpeg->quantizers[c] || !jpeg->definitions[DC][dc] || !jpeg->definitions[AC][ac]) return false;
    }
    return true;
}

static bool read_segment(int marker, const uint8_t *at, int size, Jpeg *jpeg, Seen *seen) {
    switch (marker) {
    case BASELINE: return read_frame(at, size, jpeg, seen);
    case HUFFMAN: return read_definitions(at, size, jpeg);
    case QUANTIZERS: return read_quantizers(at, size, seen);
    case SCAN: return read_scan(at, size, jpeg, seen);
    case RESTARTS: return size == 2 && !big16(at);
    case JFIF: return size < 14 || memcmp(at, "JFIF", 5) || (seen->is_jfif = at[5] == 1);
    case PROFILE:
    case ADOBE: return false;
    default: return marker == COMMENT || (marker > JFIF && marker <= LAST_APPLICATION);
    }
}

/* A block takes at least two bits. Without this, a damaged size would have memory set aside for nothing. */
static bool can_hold_luma(const Jpeg *jpeg) {
    return (int64_t)jpeg->height * jpeg->width / 64 <= 4 * (int64_t)(jpeg->end - jpeg->data);
}

bool read_jpeg(const uint8_t *data, size_t size, Jpeg *jpeg) {
    Seen seen = {0};
    *jpeg = (Jpeg){.end = data + size};
    if (size < 2 || big16(data) != 0xFFD8) return false;
    for (const uint8_t *at = data + 2; jpeg->end - at >= 4 && at[0] == 0xFF;) {
        int marker = at[1], length = big16(at + 2);
        if (length < 2 || length > jpeg->end - at - 2 || !read_segment(marker, at + 4, length - 2, jpeg, &seen)) break;
        jpeg->data = at += 2 + length;
        if (marker == SCAN) return can_hold_luma(jpeg);
    }
    return false;
}
