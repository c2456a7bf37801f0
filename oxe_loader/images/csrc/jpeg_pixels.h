/* A JPEG's coefficients to planes of red, green and blue. The arithmetic is that of libjpeg's fast integer DCT and
 * smooth upsampling, down to each rounding, and to how its x86 code overflows on absurd coefficients.
 *
 * Beyond lanes.h, it needs high_product(a, b), which is (a * b) >> 16 on signed lanes.
 */

#define RUN_PIXELS (8 * RUN_BLOCKS)
#define MARGIN 64 /* around a line, which smoothing reads one value beyond */

typedef struct {
    uint8_t *data;
    int height, width;
    size_t stride;
} Component;

INLINE Vector shifted_down(Vector a, int bits) { return (Vector)((SignedVector)a >> bits); }

INLINE Vector load(const uint16_t *unaligned) {
    Vector loaded;
    memcpy(&loaded, unaligned, sizeof loaded);
    return loaded;
}

/* Times factor / 256, rounded down. */
INLINE Vector times(Vector a, int factor) { return high_product(a << 2, splat(factor * 64)); }

/* Arai, Agui and Nakajima's inverse DCT. The rest of its scaling is in the quantizer. */
INLINE void inverse_dct(const Vector in[8], Vector out[8]) {
    Vector sum04 = in[0] + in[4], gap04 = in[0] - in[4], sum26 = in[2] + in[6];
    Vector turned26 = times(in[2] - in[6], 362) - sum26;
    Vector even[4] = {sum04 + sum26, gap04 + turned26, gap04 - turned26, sum04 - sum26}, odd[4];

    Vector sum53 = in[5] + in[3], gap53 = in[5] - in[3], sum17 = in[1] + in[7], gap17 = in[1] - in[7];
    Vector both = times(gap53 + gap17, 473);
    odd[0] = sum17 + sum53;
    odd[1] = times(gap53, -413) - gap53 + both - odd[0];
    odd[2] = times(sum17 - sum53, 362) - odd[1];
    odd[3] = both - times(gap17, 277) - odd[2];
    UNROLLED for (int i = 0; i < 4; i++) out[i] = even[i] + odd[i], out[7 - i] = even[i] - odd[i];
}

/* A line of the block in each vector, repeated in each group. */
OUTLINE void scale_quantizer(const uint8_t *stored, Vector lines[8]) {
    /* 1, and then the square root of 2 times cos(k pi / 16). */
    static const double scales[] = {1, 1.387039845, 1.306562965, 1.175875602, 1, 0.785694958, 0.541196100, 0.275899379};
    uint16_t scaled[8][8];
    for (int i = 0; i < 64; i++) {
        int row = zigzag[i] / 8, column = zigzag[i] % 8;
        scaled[row][column] = (uint16_t)((stored[i] * (int)(16384 * scales[row] * scales[column] + 0.5) + 2048) >> 12);
    }
    for (int row = 0; row < 8; row++) lines[row] = load_groups((const uint8_t *)scaled[row], 0);
}

/* Turns a strip into 8 lines of levels, and zeroes it for the next. */
OUTLINE void write_strip(uint16_t *strip, const Vector quantizer[8], uint8_t *out, size_t stride) {
    for (size_t x = 0; x < stride; x += 2 * LANES) {
        uint16_t *blocks = strip + x / RUN_PIXELS * RUN_VALUES + x % RUN_PIXELS / 2;
        Vector columns[16], lines[8];
        UNROLLED for (int half = 0; half < 2; half++) {
            Vector in[8], down[8], turned[8];
            UNROLLED for (int row = 0; row < 8; row++) {
                Vector *line = (Vector *)(blocks + half * RUN_VALUES / 2 + row * RUN_LINE);
                in[row] = *line * quantizer[row];
                *line = splat(0);
            }
            inverse_dct(in, down);
            transpose(down, turned);
            inverse_dct(turned, columns + 8 * half);
        }
        UNROLLED for (int i = 0; i < 16; i++)
            columns[i] = clamp(shifted_down(columns[i], 5) + splat(128), splat(0), splat(255));
        pack_columns(columns, lines);
        UNROLLED for (int row = 0; row < 8; row++) *(Vector *)(out + row * stride + x) = lines[row];
    }
}

/* Three parts of the nearer line and one of the farther, with the edge's value on either side. */
INLINE void blend_lines(Component chroma, int near, int far, uint16_t *out) {
    const uint8_t *one = chroma.data + near * chroma.stride, *other = chroma.data + far * chroma.stride;
    for (int x = 0; x < chroma.width; x += LANES) *(Vector *)(out + x) = widen(one + x) * 3 + widen(other + x);
    out[-1] = out[0], out[chroma.width] = out[chroma.width - 1];
}

/* Chroma is counted from grey. The factors are libjpeg's, in Q16 with a whole number taken out. */
INLINE void to_rgb(Vector luma, Vector blue, Vector red, Vector color[3]) {
    Vector low_bits = (blue * splat(-22554) >> 1) + (red * splat(18734) >> 1); /* green's sum is rounded once */
    Vector green = high_product(blue, splat(-22554)) + high_product(red, splat(18734)) + (((low_bits >> 14) + 1) >> 1);
    color[0] = luma + red + scale(red, splat(13173));
    color[1] = luma + green - red;
    color[2] = luma + blue + blue + scale(blue, splat(-7471));
    UNROLLED for (int c = 0; c < 3; c++) color[c] = clamp(color[c], splat(0), splat(255));
}

/* A lane holds two neighbouring pixels, so nothing is shuffled. */
OUTLINE void convert_line(const Jpeg *jpeg, const Component parts[3], int y, uint16_t *const blended[2], Pixels rgb) {
    const bool halved = jpeg->across == 2, smooth_down = jpeg->down == 2;
    if (halved) {
        int near = y / jpeg->down, far = !smooth_down ? y : y % 2 ? at_most(near + 1, parts[1].height - 1) : near - !!y;
        for (int c = 0; c < 2; c++) blend_lines(parts[1 + c], near, far, blended[c]);
    }
    const Vector rounding[2] = {splat((smooth_down ? 8 : 4) - 128 * 16), splat((smooth_down ? 7 : 8) - 128 * 16)};
    const uint8_t *luma = parts[0].data + y * parts[0].stride;
    const uint16_t *const lines[2] = {blended[0], blended[1]};
    uint8_t *out = (uint8_t *)rgb.data + y * rgb.stride;
    for (int x = 0; x < rgb.width; x += 2 * LANES) {
        Vector levels = *(const Vector *)(luma + x), chroma[2][2], even[3], odd[3];
        UNROLLED for (int c = 0; c < 2; c++) {
            if (halved) {
                const uint16_t *at = lines[c] + x / 2;
                Vector own = *(const Vector *)at * 3;
                chroma[c][0] = shifted_down(own + load(at - 1) + rounding[0], 4);
                chroma[c][1] = shifted_down(own + load(at + 1) + rounding[1], 4);
            } else {
                Vector own = *(const Vector *)(parts[1 + c].data + y * parts[1 + c].stride + x);
                chroma[c][0] = (own & 255) - 128, chroma[c][1] = (own >> 8) - 128;
            }
        }
        to_rgb(levels & 255, chroma[0][0], chroma[1][0], even);
        to_rgb(levels >> 8, chroma[0][1], chroma[1][1], odd);
        UNROLLED for (int c = 0; c < 3; c++) *(Vector *)(out + c * rgb.plane_stride + x) = even[c] | odd[c] << 8;
    }
}

INLINE size_t whole_runs(int pixels) { return (size_t)(pixels + RUN_PIXELS - 1) / RUN_PIXELS * RUN_PIXELS; }

/* Fills the rows from `first` to `stop`. All codes are read whatever the rows: each starts where the last ends, and
 * only the file's end shows whether they were sound. */
OUTLINE Pixels decode_jpeg(Workspace *space, const Jpeg *jpeg, int first, int stop) {
    const int down = jpeg->down, unit_height = 8 * down, unit_rows = (jpeg->height - 1) / unit_height + 1;
    Component parts[3] = {{NULL, jpeg->height, jpeg->width, whole_runs(jpeg->width)}};
    Component chroma = {NULL, (jpeg->height - 1) / down + 1, (jpeg->width - 1) / jpeg->across + 1, 0};
    chroma.stride = whole_runs(chroma.width);
    parts[1] = parts[2] = chroma;
    size_t luma_strip = 8 * parts[0].stride, chroma_strip = 8 * chroma.stride;
    size_t unit_row = down * luma_strip + 2 * chroma_strip, line = chroma.stride + MARGIN;
    Pixels rgb = {NULL, jpeg->height, jpeg->width, parts[0].stride, jpeg->height * parts[0].stride};

    uint8_t *codes = reserve(&space->codes, jpeg->end - jpeg->data + SCAN_PADDING);
    uint16_t *coefficients = reserve(&space->coefficients, (unit_row + MARGIN + 2 * line) * sizeof(uint16_t));
    parts[0].data = reserve(&space->components, unit_rows * unit_row);
    rgb.data = reserve(&space->rgb, 3 * rgb.plane_stride);
    Scan scan;
    if (!codes || !coefficients || !parts[0].data || !rgb.data || !begin_scan(jpeg, space->huffman, codes, &scan))
        return (Pixels){0};
    parts[1].data = parts[0].data + unit_rows * down * luma_strip;
    parts[2].data = parts[1].data + unit_rows * chroma_strip;
    uint16_t *const blue = coefficients + down * luma_strip, *const spare = coefficients + unit_row + MARGIN;
    uint16_t *const strips[4] = {coefficients, coefficients + luma_strip, blue, blue + chroma_strip};
    uint16_t *const blended[2] = {spare, spare + line};
    Vector quantizers[3][8];
    for (int c = 0; c < 3; c++) scale_quantizer(jpeg->quantizers[c], quantizers[c]);

    bool is_zeroed = false;
    for (int row = 0; row < unit_rows; row++) {
        /* Smoothing also reads the chroma of the rows just outside. */
        bool is_needed = (row + 1) * unit_height >= first && row * unit_height <= stop;
        if (is_needed && !is_zeroed) memset(coefficients, 0, unit_row * sizeof(uint16_t)), is_zeroed = true;
        if (!read_units(jpeg, &scan, strips)) return (Pixels){0};
        for (int strip = 0; is_needed && strip < 4; strip++) {
            if (strip == 1 && down == 1) continue;
            int c = strip < 2 ? 0 : strip - 1, top = 8 * (c ? row : row * down + strip);
            Component part = parts[c];
            write_strip(strips[strip], quantizers[c], part.data + top * part.stride, part.stride);
        }
    }
    if (!is_spent(&scan)) return (Pixels){0};
    for (int y = first; y < stop; y++) convert_line(jpeg, parts, y, blended, rgb);
    return rgb;
}
