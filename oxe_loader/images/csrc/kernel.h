/* The pixel kernel, free of Python. Every instruction set computes the same bytes. */
#ifndef OXE_KERNEL_H
#define OXE_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "jpeg.h"

#if !defined(__BYTE_ORDER__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel needs GCC or Clang on a little-endian machine."
#endif

#define MAX_SIDE 65535
#define MAX_LANES 32
#define TILE 128            /* bytes of a source row that the first pass takes at a time */
#define MAX_NARROW_TAPS 128 /* rounding adds up over taps, so longer filters run in float */
#define CACHED_FILTERS 64

enum { CROP_Y0, CROP_X0, CROP_Y1, CROP_X1, BRIGHTNESS, CONTRAST, SATURATION, HUE, PARAMETER_COUNT };

typedef struct {
    void *data; /* aligned to 64 bytes */
    size_t size;
} Buffer;

/* How a plane samples an axis. Chroma has a value for every two pixels: between them, or on the first. */
typedef enum { FULL, CENTRED, COSITED } Sampling;

/* Lanczos weights for one pair of lengths. For crops, each row also holds the step to the next row's weights. */
typedef struct {
    int inputs, outputs, taps, pitch;
    Sampling sampling;
    bool for_crop;
    int32_t *first;
    float *weights, *steps;
} Filter;

/* Output i is the sum over k < taps of input first[i] + k times weight [i * pitch + k]. */
typedef struct {
    int taps, pitch;
    const int32_t *first;
    const uint32_t *narrow; /* Q14, twice in each word so that a plain load broadcasts it; NULL for long filters */
    const float *wide;
} Axis;

/* One thread's scratch memory. Start from all zeros. */
typedef struct {
    Filter filters[CACHED_FILTERS];
    int oldest_filter;
    Huffman huffman[2][2];
    Buffer axes[4], widened, columns, bands, staged_lines, unfiltered, rgb, compressed, levels;
    Buffer codes, coefficients, components;
} Workspace;

typedef struct {
    const uint8_t *data;
    int height, width;
    size_t stride, plane_stride; /* a plane_stride of 0 means interleaved channels */
} Pixels;

typedef struct {
    uint8_t *data;
    int height, width;
    size_t stride, plane_stride;
} Target;

/* From a video's stored levels to RGB. The factors are Q13. */
typedef struct {
    int black, luma, red_v, green_u, green_v, blue_u;
} Matrix;

typedef struct {
    Pixels planes[3]; /* Y, U and V; the last two have one size */
    Sampling chroma_down, chroma_across;
    Matrix matrix;
} Frame;

/* 256 entries for each of red, green and blue. */
typedef struct {
    const uint8_t *entries;
    size_t item_size; /* 2 or 4 */
} Table;

typedef struct {
    const char *name;
    /* Resizes RGB pixels; with parameters, also crops and jitters them. False if memory ran out. */
    bool (*render)(Workspace *, Pixels source, Target, const float *parameters, bool flip);
    /* Undoes the filters of PNG lines with 1 to 4 bytes a pixel, into the workspace. No data if memory ran out. */
    Pixels (*unfilter)(Workspace *, const uint8_t *lines, int height, int width, int pixel_bytes);
    /* Resizes a video frame to RGB. False if memory ran out. */
    bool (*resize_planes)(Workspace *, const Frame *, Target);
    /* Looks up a plane's first levels in 256 entries, and returns how many. NULL where single loads are as fast. */
    size_t (*look_up_plane)(Table, const uint8_t *in, uint8_t *out, size_t count);
    /* Some rows of a JPEG, in the workspace; no data if it is damaged. NULL where the library's decoder is used. */
    Pixels (*decode_jpeg)(Workspace *, const Jpeg *, int first_row, int stop_row);
} Kernel;

#pragma GCC visibility push(hidden)

extern const Kernel portable_kernel, avx2_kernel, avx512_kernel;
/* Fills in the kernels that this CPU runs, slowest first, and returns their number. */
int usable_kernels(const Kernel *kernels[3]);

void *reserve(Buffer *, size_t size);
void trim_workspace(Workspace *, size_t largest_kept);
void clear_workspace(Workspace *);
Pixels as_rgb(Workspace *, Pixels, int channels);

/* `crop` is NULL or points at the start of the box on this axis; its end is two floats on. */
bool plan_axis(Workspace *, Buffer *, int inputs, int outputs, Sampling, const float *crop, Axis *);
/* The first and one past the last input that some outputs read. */
void span(const Axis *, int output, int count, int *first, int *stop);
/* One output of a long filter, for `count` <= TILE neighbouring values. Like the short ones, it halves the scale. */
void filter_wide(const int16_t *inputs, size_t stride, const float *weights, int taps, int count, int16_t *out);

/* Converts one image. Either side is three planes, or interleaved. */
void look_up(const Kernel *, Table, const uint8_t *in, void *out, size_t pixels, bool from_planes, bool to_planes);

/* A row for each square of `patch` pixels, which holds each channel `frames` times. The rows of `merge` by `merge`
 * neighbouring squares follow each other. The sides are multiples of `patch * merge`. */
typedef struct {
    size_t height, width, patch, merge, frames;
} Patches;

/* Converts one image of three planes to values of 4 bytes, in patches. `band` holds `patch * merge` lines. */
void look_up_patches(const Kernel *, Table, const uint8_t *in, Patches, uint8_t *band, uint8_t *out);

enum { FORMAT_OTHER, FORMAT_JPEG, FORMAT_PNG };
typedef struct {
    int format, height, width, channels, bits;
} Header;

/* Recognises grey and colour JPEGs, and PNGs without interlacing or a palette whose pixels take 1 to 4 bytes. */
Header read_header(const uint8_t *data, size_t size);
/* Copies a PNG's compressed data to `out`, unless that is NULL. Returns its length, or 0 if the file is cut short. */
size_t join_png_data(const uint8_t *data, size_t size, uint8_t *out, size_t capacity);

#pragma GCC visibility pop

#endif
