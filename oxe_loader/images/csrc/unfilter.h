/* Undoes PNG's line filters.
 *
 * A byte depends on those to its left, above, and above left, so a line cannot be split among lanes. Instead each
 * lane takes a line of its own, one pixel behind the line above it: at step t, lane r is at pixel t - r.
 */
enum { FILTER_NONE, FILTER_SUB, FILTER_UP, FILTER_AVERAGE, FILTER_PAETH };

/* The Paeth predictor is also Sub, Up and None once the neighbours that those ignore are zero. */
typedef struct {
    Vector uses_left, uses_above, uses_corner, averages;
} LineFilters;

INLINE Vector predict(const LineFilters *filters, Vector left, Vector above, Vector corner) {
    left &= filters->uses_left, above &= filters->uses_above, corner &= filters->uses_corner;
    Vector both = left + above, low = minimum(left, above), high = maximum(left, above);
    Vector threshold = corner + corner + corner - both;
    Vector paeth = choose(greater(threshold, low), choose(greater(high, threshold), corner, low), high);
    return choose(filters->averages, both >> 1, paeth);
}

INLINE void unfilter_band(const uint8_t *lines, size_t line_size, uint8_t *out, size_t stride, int steps,
                          const int pixel_bytes) {
    Vector types, lane;
    for (int row = 0; row < LANES; row++) types[row] = lines[row * line_size], lane[row] = (uint16_t)row;
    const Vector averages = equal(types, splat(FILTER_AVERAGE)), paeth = equal(types, splat(FILTER_PAETH));
    const LineFilters filters = {equal(types, splat(FILTER_SUB)) | averages | paeth,
                                 equal(types, splat(FILTER_UP)) | averages | paeth, paeth, averages};
    const uint8_t *line_above = out - stride;
    Vector left[4] = {{0}}, corner[4] = {{0}};
    for (int step = 0; step < steps; step += 16) {
        Vector bytes[4 * 16];
        size_t at = (size_t)step * pixel_bytes;
        for (int part = 0; part < pixel_bytes; part++) {
            Vector pairs[8], *split = bytes + 16 * part;
            read_columns(lines + 1 + at + 16 * part, line_size - pixel_bytes, pairs);
            UNROLLED for (int i = 0; i < 8; i++) split[2 * i] = pairs[i], split[2 * i + 1] = pairs[i] >> 8;
        }
        /* A lane that has not reached its line yet must stay zero. */
        for (int i = 0; step < LANES && i < 16 * pixel_bytes; i++)
            bytes[i] &= greater(splat(step + i / pixel_bytes + 1), lane);
        for (int i = 0; i < 16 * pixel_bytes; i += pixel_bytes) {
            UNROLLED for (int c = 0; c < pixel_bytes; c++) {
                Vector above = shift_in(left[c], line_above[at + i + c]);
                bytes[i + c] = left[c] = (bytes[i + c] + predict(&filters, left[c], above, corner[c])) & 0xFF;
                corner[c] = above;
            }
        }
        for (int part = 0; part < pixel_bytes; part++)
            write_columns(bytes + 16 * part, out + at + 16 * part, stride - pixel_bytes);
    }
}

OUTLINE Pixels unfilter(Workspace *space, const uint8_t *lines, int height, int width, int pixel_bytes) {
    int steps = (width + LANES - 1 + 15) & ~15, bands = (height + LANES - 1) / LANES;
    size_t line_size = (size_t)width * pixel_bytes + 1, size = height * line_size;
    size_t band_reach = (LANES - 1) * (line_size - pixel_bytes) + 1 + (size_t)steps * pixel_bytes;
    /* What lanes write before and after their line falls between the rows. A row of zeros lies above the first. */
    size_t stride = (size_t)steps * pixel_bytes;
    uint8_t *out = reserve(&space->unfiltered, ((size_t)bands * LANES + 1) * stride);
    if (!out) return (Pixels){0};
    memset(out, 0, stride);
    out += stride;
    for (int top = 0; top < height; top += LANES) {
        const uint8_t *in = lines + top * line_size;
        size_t remaining = size - top * line_size;
        if (remaining < band_reach) {
            uint8_t *staged = reserve(&space->staged_lines, band_reach);
            if (!staged) return (Pixels){0};
            in = memcpy(staged, in, remaining);
        }
        switch (pixel_bytes) {
        case 1: unfilter_band(in, line_size, out + top * stride, stride, steps, 1); break;
        case 2: unfilter_band(in, line_size, out + top * stride, stride, steps, 2); break;
        case 3: unfilter_band(in, line_size, out + top * stride, stride, steps, 3); break;
        default: unfilter_band(in, line_size, out + top * stride, stride, steps, 4); break;
        }
    }
    return (Pixels){out, height, width, stride};
}
