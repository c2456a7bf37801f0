/* Finds the images that the fast path takes. Whatever looks odd is left to the Python code, which names the cause. */
#include <string.h>

#include "kernel.h"

static uint32_t big32(const uint8_t *at) { return (uint32_t)big16(at) << 16 | big16(at + 2); }

static uint32_t crc32(const uint8_t *data, size_t size) {
    uint32_t crc = ~0u;
    while (size--) {
        crc ^= *data++;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
    }
    return ~crc;
}

static Header jpeg_header(const uint8_t *data, size_t size) {
    for (size_t at = 2; at + 10 <= size && data[at] == 0xFF; at += 2 + big16(data + at + 2)) {
        uint8_t marker = data[at + 1];
        if (marker >= 0xC0 && marker <= 0xC2) {
            if (data[at + 4] != 8 || (data[at + 9] != 1 && data[at + 9] != 3)) break;
            return (Header){FORMAT_JPEG, big16(data + at + 5), big16(data + at + 7), data[at + 9], 8};
        }
        bool is_table = marker == 0xC4 || marker == 0xDB || marker == 0xDD;
        if (!is_table && (marker < 0xE0 || marker == 0xFF)) break;
    }
    return (Header){0};
}

static Header png_header(const uint8_t *data) {
    static const int channels_of_type[] = {1, 0, 3, 0, 2, 0, 4};
    uint32_t width = big32(data + 16), height = big32(data + 20);
    int bits = data[24], channels = data[25] <= 6 ? channels_of_type[data[25]] : 0;
    bool is_plain = channels && (bits == 8 || (bits == 16 && channels == 1)) && !data[26] && !data[27] && !data[28];
    if (!is_plain || width > MAX_SIDE || height > MAX_SIDE || crc32(data + 12, 17) != big32(data + 29))
        return (Header){0};
    return (Header){FORMAT_PNG, (int)height, (int)width, channels, bits};
}

Header read_header(const uint8_t *data, size_t size) {
    if (size >= 2 && data[0] == 0xFF && data[1] == 0xD8) return jpeg_header(data, size);
    if (size >= 33 && !memcmp(data, "\x89PNG\r\n\x1a\n\0\0\0\rIHDR", 16)) return png_header(data);
    return (Header){0};
}

/* Chunk checksums are not read: the compressed stream's own checksum covers the pixels. */
size_t join_png_data(const uint8_t *data, size_t size, uint8_t *out, size_t capacity) {
    size_t total = 0;
    for (size_t at = 8; at + 12 <= size;) {
        size_t length = big32(data + at);
        if (length > size - at - 12) break;
        if (!memcmp(data + at + 4, "IEND", 4)) return total;
        if (!memcmp(data + at + 4, "IDAT", 4)) {
            if (out && length > capacity - total) break;
            if (out) memcpy(out + total, data + at + 8, length);
            total += length;
        }
        at += 12 + length;
    }
    return 0;
}
