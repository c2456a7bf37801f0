/* Resize, crop and colour, band by band. Grey levels are times 128 on the way in, 64 between the passes, then 32. */
#include "color.h"

#define TILE_VECTORS (TILE / LANES)
#define ACCUMULATORS (TILE_VECTORS < 8 ? TILE_VECTORS : 8)

typedef struct {
    Pixels source;
    int channels;
    Axis down, across;
    int first_byte, tiles; /* the part of each source row that the crop needs */
} Plan;

/* The address may lie outside the image: a prefetch never faults. */
INLINE void prefetch(const void *base, size_t offset, size_t bytes) {
    for (size_t i = 0; i < bytes; i += 64) __builtin_prefetch((const void *)((uintptr_t)base + offset + i));
}

INLINE void widen_tile(Pixels source, int channels, int byte, int first_row, int rows, Vector *out) {
    size_t size = (source.height - 1) * source.stride + (size_t)source.width * channels;
    size_t at = first_row * source.stride + byte;
    for (int row = 0; row < rows; row++, at += source.stride, out += TILE_VECTORS) {
        uint8_t padded[TILE];
        const uint8_t *in = source.data + at;
        prefetch(in, TILE, TILE); /* the CPU does not foresee a walk down so many rows */
        if (__builtin_expect(at + TILE > size, 0)) in = memcpy(memset(padded, 0, TILE), in, size - at);
        UNROLLED for (int i = 0; i < TILE_VECTORS; i++) out[i] = widen(in + i * LANES) << 7;
    }
}

/* `count` neighbouring vectors of one output, from inputs that lie `stride` vectors apart. */
INLINE void filter(const Axis *axis, int output, const Vector *in, int stride, int count, Vector *out) {
    size_t row = (size_t)output * axis->pitch;
    if (__builtin_expect(!axis->narrow, 0)) {
        Vector totals[8];
        const float *weights = axis->wide + row;
        filter_wide((const int16_t *)in, stride * LANES, weights, axis->taps, count * LANES, (int16_t *)totals);
        UNROLLED for (int i = 0; i < count; i++) out[i] = totals[i];
        return;
    }
    const uint32_t *weights = axis->narrow + row;
    Vector totals[8], weight = splat_pair(weights[0]);
    UNROLLED for (int i = 0; i < count; i++) totals[i] = scale(in[i], weight);
    for (int k = 1; k < axis->taps; k++) {
        in += stride;
        weight = splat_pair(weights[k]);
        UNROLLED for (int i = 0; i < count; i++) totals[i] += scale(in[i], weight);
    }
    UNROLLED for (int i = 0; i < count; i++) out[i] = totals[i];
}

/* Filters a band's rows out of the source, and leaves them transposed in every `step`th of `columns`. */
OUTLINE bool filter_down(Workspace *space, const Plan *plan, int top, int rows, Vector *columns, int step) {
    const Axis down = plan->down;
    int first, stop;
    span(&down, top, rows, &first, &stop);
    Vector *widened = reserve(&space->widened, (size_t)(stop - first) * TILE * 2);
    if (!widened) return false;
    Vector tile[LANES][TILE_VECTORS];
    memset(tile + rows, 0, (LANES - rows) * sizeof *tile);
    for (int t = 0; t < plan->tiles; t++) {
        widen_tile(plan->source, plan->channels, plan->first_byte + t * TILE, first, stop - first, widened);
        for (int row = 0; row < rows; row++) {
            const Vector *in = widened + (size_t)(down.first[top + row] - first) * TILE_VECTORS;
            for (int i = 0; i < TILE_VECTORS; i += ACCUMULATORS)
                filter(&down, top + row, in + i, TILE_VECTORS, ACCUMULATORS, tile[row] + i);
        }
        for (int i = 0; i < TILE; i += 8) {
            Vector turned[8];
            read_columns((uint8_t *)tile + 2 * i, sizeof *tile, turned);
            UNROLLED for (int k = 0; k < 8; k++) columns[(t * TILE + i + k) * step] = turned[k];
        }
    }
    return true;
}

/* The columns come out interleaved, whether the source is or not. */
INLINE bool filter_colors_down(Workspace *space, const Plan *plan, int top, int rows, Vector *columns) {
    if (!plan->source.plane_stride) return filter_down(space, plan, top, rows, columns, 1);
    Plan plane = *plan;
    plane.channels = 1, plane.first_byte /= 3, plane.tiles /= 3;
    for (int c = 0; c < 3; c++) {
        plane.source.data = plan->source.data + c * plan->source.plane_stride;
        if (!filter_down(space, &plane, top, rows, columns + c, 3)) return false;
    }
    return true;
}

/* Gives whole grey levels. */
OUTLINE void filter_across(const Plan *plan, const Vector *columns, int width, Vector *band) {
    const Axis across = plan->across;
    for (int x = 0; x < width; x++, band += 3) {
        Vector color[3];
        filter(&across, x, columns + (3 * across.first[x] - plan->first_byte), 3, 3, color);
        UNROLLED for (int c = 0; c < 3; c++) band[c] = clamp(scale(color[c], splat(1024)), splat(0), splat(255));
    }
}

/* Gives brightened levels times 128, and adds up the first `rows` lanes for the contrast's mean. */
OUTLINE void filter_across_and_brighten(const Plan *plan, const Vector *columns, int width, Vector *band, int shift,
                                        int rows, uint64_t sums[3]) {
    const Axis across = plan->across;
    const Vector low = splat(shift > 0 ? shift : 0), high = splat(at_most(WHITE + shift, WHITE));
    UnsignedPairs even[3] = {{0}}, odd[3] = {{0}};
    for (int x = 0; x < width;) {
        Vector partial[3] = {{0}}; /* eight columns fit 16 bits */
        for (int stop = at_most(x + 8, width); x < stop; x++, band += 3) {
            Vector color[3];
            filter(&across, x, columns + (3 * across.first[x] - plan->first_byte), 3, 3, color);
            UNROLLED for (int c = 0; c < 3; c++) {
                Vector level = clamp(color[c] + splat(shift), low, high);
                partial[c] += level;
                band[c] = level << 2;
            }
        }
        UNROLLED for (int c = 0; c < 3; c++) {
            even[c] += (UnsignedPairs)partial[c] & 0xFFFF;
            odd[c] += (UnsignedPairs)partial[c] >> 16;
        }
    }
    for (int c = 0; c < 3; c++)
        for (int row = 0; row < rows; row++) sums[c] += row & 1 ? odd[c][row / 2] : even[c][row / 2];
}

INLINE void write_block(const Vector columns[16], uint8_t *out, size_t stride, int rows, int bytes) {
    uint8_t block[LANES][16];
    bool is_whole = rows == LANES && bytes >= 16;
    write_columns(columns, is_whole ? out : (uint8_t *)block, is_whole ? stride : 16);
    for (int row = 0; !is_whole && bytes > 0 && row < rows; row++)
        memcpy(out + row * stride, block[row], at_most(bytes, 16));
}

INLINE void prefetch_next_lines(const uint8_t *out, Target target, int rows) {
    for (int plane = 0; plane < (target.plane_stride ? 3 : 1); plane++)
        for (int row = 0; row < rows; row++) prefetch(out, plane * target.plane_stride + row * target.stride + 64, 1);
}

/* Jitters a band, if that is planned, and turns it back into rows, 16 pixels at a time. */
OUTLINE void write_band(const Vector *band, const Jitter *planned, bool flip, Target target, int top, int rows) {
    const Jitter jitter = planned ? *planned : (Jitter){.inputs = {0, 1, 2}, .outputs = {0, 1, 2}};
    const bool planar = target.plane_stride;
    Vector block[3 * 16] = {{0}}, *outs[3];
    int inputs[3], step = planar ? 1 : 3;
    for (int c = 0; c < 3; c++) {
        inputs[c] = flip ? 2 - jitter.inputs[c] : jitter.inputs[c];
        outs[c] = block + jitter.outputs[c] * (planar ? 16 : 1);
    }
    for (int left = 0; left < target.width; left += 16, band += 3 * 16) {
        int count = at_most(target.width - left, 16);
        uint8_t *out = target.data + top * target.stride + left * step;
        if (!planar || left % 64 == 0) prefetch_next_lines(out, target, rows);
        if (planned) {
            /* Two short loops keep the CPU fuller than one long chain of dependent steps. */
            Hsv colors[16];
            for (int x = 0; x < count; x++) {
                const Vector *in = band + 3 * x;
                colors[x] = contrast_and_hue(&jitter, in[inputs[0]], in[inputs[1]], in[inputs[2]]);
            }
            for (int x = 0; x < count; x++) {
                Vector color[3];
                saturate(&jitter, colors[x], color);
                UNROLLED for (int c = 0; c < 3; c++) outs[c][x * step] = color[c];
            }
        } else {
            for (int x = 0; x < count; x++)
                UNROLLED for (int c = 0; c < 3; c++) outs[c][x * step] = band[3 * x + inputs[c]];
        }
        for (int part = 0; part < 3; part++) {
            int bytes = planar ? count : 3 * count - 16 * part;
            if (bytes > 0)
                write_block(block + 16 * part, out + part * (planar ? target.plane_stride : 16), target.stride, rows,
                            bytes);
        }
    }
}

OUTLINE bool render(Workspace *space, Pixels source, Target target, const float *parameters, bool flip) {
    Plan plan = {.source = source, .channels = 3};
    const float *crop_y = parameters ? parameters + CROP_Y0 : NULL, *crop_x = parameters ? parameters + CROP_X0 : NULL;
    if (!plan_axis(space, &space->axes[0], source.height, target.height, FULL, crop_y, &plan.down) ||
        !plan_axis(space, &space->axes[1], source.width, target.width, FULL, crop_x, &plan.across))
        return false;
    int first, stop;
    span(&plan.across, 0, target.width, &first, &stop);
    plan.first_byte = 3 * first;
    plan.tiles = source.plane_stride ? 3 * ((stop - first + TILE - 1) / TILE) : (3 * (stop - first) + TILE - 1) / TILE;

    /* Contrast needs the whole image's mean, so with jitter every band is kept until that is known. */
    size_t band_size = (size_t)target.width * 3, kept = parameters ? (target.height + LANES - 1) / LANES : 1;
    Vector *columns = reserve(&space->columns, (size_t)plan.tiles * TILE * sizeof(Vector));
    Vector *bands = reserve(&space->bands, kept * band_size * sizeof(Vector));
    if (!columns || !bands) return false;
    uint64_t sums[3] = {0};
    for (int top = 0; top < target.height; top += LANES) {
        int rows = at_most(target.height - top, LANES);
        if (!filter_colors_down(space, &plan, top, rows, columns)) return false;
        if (parameters) {
            int shift = (int)lrint(parameters[BRIGHTNESS] * (double)WHITE);
            Vector *band = bands + top / LANES * band_size;
            filter_across_and_brighten(&plan, columns, target.width, band, shift, rows, sums);
        } else {
            filter_across(&plan, columns, target.width, bands);
            write_band(bands, NULL, flip, target, top, rows);
        }
    }
    if (!parameters) return true;
    const uint64_t rgb_sums[3] = {sums[flip ? 2 : 0], sums[1], sums[flip ? 0 : 2]};
    Jitter jitter = plan_jitter(parameters, rgb_sums, (uint64_t)target.height * target.width);
    for (int top = (int)(kept - 1) * LANES; top >= 0; top -= LANES) /* the last bands are still in the cache */
        write_band(bands + top / LANES * band_size, &jitter, flip, target, top, at_most(target.height - top, LANES));
    return true;
}
