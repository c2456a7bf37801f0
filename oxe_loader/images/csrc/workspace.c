/* Scratch memory, and the choice of kernels. */
#define _POSIX_C_SOURCE 200809L
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

int usable_kernels(const Kernel *kernels[3]) {
    int count = 0;
    kernels[count++] = &portable_kernel;
#if defined(EMULATE_X86)
    kernels[count++] = &avx2_kernel;
    kernels[count++] = &avx512_kernel;
#elif defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) kernels[count++] = &avx2_kernel;
    if (count == 2 && __builtin_cpu_supports("avx512bw")) kernels[count++] = &avx512_kernel;
#endif
    return count;
}

static void release(Buffer *buffer) {
    free(buffer->data);
    *buffer = (Buffer){0};
}

void *reserve(Buffer *buffer, size_t size) {
#ifdef EXACT_BUFFERS /* so that a sanitizer sees every overrun */
    if (size != buffer->size) release(buffer);
#endif
    if (size > buffer->size) {
        release(buffer);
        void *data;
        if (posix_memalign(&data, 64, size)) return NULL;
        *buffer = (Buffer){memset(data, 0, size), size};
    }
    return buffer->data;
}

void trim_workspace(Workspace *space, size_t largest_kept) {
    Buffer *buffers[] = {&space->axes[0],    &space->axes[1],      &space->axes[2],    &space->axes[3],
                         &space->widened,    &space->columns,      &space->bands,      &space->staged_lines,
                         &space->unfiltered, &space->rgb,          &space->compressed, &space->levels,
                         &space->codes,      &space->coefficients, &space->components};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++)
        if (buffers[i]->size > largest_kept) release(buffers[i]);
}

void clear_workspace(Workspace *space) {
    trim_workspace(space, 0);
    for (int i = 0; i < CACHED_FILTERS; i++) free(space->filters[i].first);
    memset(space, 0, sizeof *space);
}

Pixels as_rgb(Workspace *space, Pixels source, int channels) {
    if (channels == 3 || !source.data) return source;
    size_t stride = (size_t)source.width * 3;
    uint8_t *rgb = reserve(&space->rgb, stride * source.height + 1); /* each pixel is written as four bytes */
    for (int y = 0; rgb && y < source.height; y++) {
        const uint8_t *in = source.data + y * source.stride;
        uint8_t *out = rgb + y * stride;
        for (int x = 0; x < source.width; x++, in += channels, out += 3) {
            uint32_t grey = *in * 0x010101u;
            memcpy(out, channels == 4 ? in : (const uint8_t *)&grey, 4);
        }
    }
    return (Pixels){rgb, source.height, source.width, stride};
}
