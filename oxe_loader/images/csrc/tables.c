/* Grey levels to a model's numbers, through a table for each channel. Only bits are copied, so any dtype is exact. */
#include <string.h>

#include "kernel.h"

#define INLINE static inline __attribute__((always_inline))

INLINE void copy_entry(const uint8_t *table, size_t entry, uint8_t *out, size_t place, size_t size) {
    memcpy(out + place * size, table + entry * size, size);
}

INLINE void look_up_one_plane(const Kernel *kernel, const uint8_t *restrict table, const uint8_t *restrict in,
                              uint8_t *restrict out, size_t pixels, size_t size) {
    size_t done = kernel->look_up_plane ? kernel->look_up_plane((Table){table, size}, in, out, pixels) : 0;
    _Pragma("GCC unroll 8") for (size_t i = done; i < pixels; i++) copy_entry(table, in[i], out, i, size);
}

INLINE void look_up_sized(const Kernel *kernel, const uint8_t *restrict table, const uint8_t *restrict in,
                          uint8_t *restrict out, size_t pixels, bool from_planes, bool to_planes, size_t size) {
    if (from_planes && to_planes) {
        for (size_t c = 0; c < 3; c++)
            look_up_one_plane(kernel, table + c * 256 * size, in + c * pixels, out + c * pixels * size, pixels, size);
        return;
    }
    size_t in_step = from_planes ? 1 : 3, in_plane = from_planes ? pixels : 1;
    size_t out_step = to_planes ? 1 : 3, out_plane = to_planes ? pixels : 1;
    for (size_t i = 0; i < pixels; i++, in += in_step, out += out_step * size)
        _Pragma("GCC unroll 3") for (size_t c = 0; c < 3; c++)
            copy_entry(table, 256 * c + in[c * in_plane], out, c * out_plane, size);
}

void look_up(const Kernel *kernel, Table table, const uint8_t *in, void *out, size_t pixels, bool from_planes,
             bool to_planes) {
    if (table.item_size == 4) look_up_sized(kernel, table.entries, in, out, pixels, from_planes, to_planes, 4);
    else look_up_sized(kernel, table.entries, in, out, pixels, from_planes, to_planes, 2);
}

/* Quicker than calling memcpy for so few bytes. The last copy overlaps the one before. */
INLINE void copy_line(uint8_t *restrict out, const uint8_t *restrict in, size_t size) {
    if (size < 32) return (void)memcpy(out, in, size);
    memcpy(out, in, 32), memcpy(out + size - 32, in + size - 32, 32);
    if (size > 64) memcpy(out + 32, in + 32, size - 64);
}

void look_up_patches(const Kernel *kernel, Table table, const uint8_t *in, Patches shape, uint8_t *band,
                     uint8_t *out) {
    const size_t patch = shape.patch, merge = shape.merge, side = patch * merge, pixels = side * shape.width;
    const size_t line = 4 * patch, stride = 4 * shape.width;
    for (size_t top = 0; top < shape.height; top += side) {
        for (size_t c = 0; c < 3; c++)
            look_up_one_plane(kernel, table.entries + c * 256 * 4, in + (c * shape.height + top) * shape.width,
                              band + c * pixels * 4, pixels, 4);
        for (size_t left = 0; left < shape.width; left += side)
            for (size_t square = 0; square < merge * merge; square++) {
                const uint8_t *corner = band + square / merge * patch * stride + 4 * left + square % merge * line;
                for (size_t c = 0; c < 3; c++, corner += pixels * 4)
                    for (size_t frame = 0; frame < shape.frames; frame++)
                        for (size_t y = 0; y < patch; y++, out += line) {
                            __builtin_prefetch((const void *)((uintptr_t)out + 4096), 1); /* it never faults */
                            copy_line(out, corner + y * stride, line);
                        }
            }
    }
}
