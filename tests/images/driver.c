/* Runs one kernel without Python, for CPUs that are only emulated: cases on stdin, planar images on stdout. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

static Workspace space;

static int decode_jpegs(const Kernel *kernel) {
    for (uint32_t size; fread(&size, sizeof size, 1, stdin);) {
        uint8_t *file = malloc(size);
        Jpeg jpeg;
        if (!fread(file, size, 1, stdin) || !read_jpeg(file, size, &jpeg)) return 6;
        Pixels rgb = kernel->decode_jpeg(&space, &jpeg, 0, jpeg.height);
        if (!rgb.data) return 7;
        for (int line = 0; line < 3 * rgb.height; line++) fwrite(rgb.data + line * rgb.stride, rgb.width, 1, stdout);
        free(file);
    }
    clear_workspace(&space);
    return 0;
}

int main(int count, char **arguments) {
    const Kernel *kernels[3], *kernel = NULL;
    for (int i = usable_kernels(kernels); count >= 2 && i--;)
        if (!strcmp(kernels[i]->name, arguments[1])) kernel = kernels[i];
    if (!kernel) return 2;
    if (count == 3) return decode_jpegs(kernel);
    struct {
        int32_t source_height, source_width, channels, height, width, augment;
        float parameters[PARAMETER_COUNT];
    } job;
    while (fread(&job, sizeof job, 1, stdin)) {
        size_t size = job.source_height * ((size_t)job.source_width * job.channels + 1);
        size_t plane = (size_t)job.height * job.width;
        uint8_t *lines = malloc(size), *out = malloc(3 * plane);
        if (!fread(lines, size, 1, stdin)) return 3;
        Pixels pixels = kernel->unfilter(&space, lines, job.source_height, job.source_width, job.channels);
        Target target = {out, job.height, job.width, job.width, plane};
        pixels = as_rgb(&space, pixels, job.channels);
        if (!kernel->render(&space, pixels, target, job.augment ? job.parameters : NULL, false)) return 4;
        fwrite(out, plane, 3, stdout);
        /* The image's bytes serve as a video's planes, and the result is looked up in a table of squares. */
        Frame frame = {.chroma_down = CENTRED, .chroma_across = COSITED, .matrix = {16, 9539, 13075, -3209, -6660, 16525}};
        for (int p = 0; p < 3; p++)
            frame.planes[p] = (Pixels){pixels.data, job.source_height / 2 * (p ? 1 : 2),
                                       job.source_width / 2 * (p ? 1 : 2), pixels.stride};
        if (!job.augment && job.source_height > 1 && job.source_width > 1) {
            uint32_t squares[3 * 256], *found = malloc(3 * plane * sizeof *found);
            for (uint32_t i = 0; i < 3 * 256; i++) squares[i] = i * i;
            if (!kernel->resize_planes(&space, &frame, target)) return 5;
            look_up(kernel, (Table){(uint8_t *)squares, 4}, out, found, plane, true, true);
            fwrite(found, plane * sizeof *found, 3, stdout);
            free(found);
        }
        free(lines);
        free(out);
    }
    clear_workspace(&space);
    return 0;
}
