/* Contrast, saturation and hue on lanes of grey levels times 32, without dividing to find the hue. */
#include <math.h>

#define WHITE (255 * 32)

typedef struct {
    Vector contrast, offsets[3], saturation; /* factors are Q13 */
    Vector hue;                              /* 0 to 1 sixth of a turn, Q15 */
    int inputs[3], outputs[3];               /* the channels that play red, green and blue */
} Jitter;

INLINE int fixed_factor(double factor, int one) { return at_most((int)lrint(factor * one), INT16_MAX); }

/* A third of a turn of hue only renames the channels, and swapping red with blue mirrors the hue circle. */
INLINE Jitter plan_jitter(const float *parameters, const uint64_t sums[3], uint64_t pixels) {
    int thirds = (int)lrint(parameters[HUE] * 3.0), contrast = fixed_factor(parameters[CONTRAST], 8192);
    double sixths = parameters[HUE] * 6.0 - 2 * thirds;
    Jitter jitter = {.contrast = splat(contrast),
                     .saturation = splat(fixed_factor(parameters[SATURATION], 8192)),
                     .hue = splat(fixed_factor(fabs(sixths), 32768))};
    for (int role = 0; role < 3; role++) {
        int channel = jitter.inputs[role] = sixths < 0 ? 2 - role : role;
        jitter.outputs[role] = (channel + thirds + 3) % 3;
        jitter.offsets[role] = splat((int)lrint((double)sums[channel] / pixels * (8192 - contrast) / 8192));
    }
    return jitter;
}

INLINE UnsignedPairs divide_pairs(UnsignedPairs dividend, UnsignedPairs divisor) {
    FloatPairs quotient =
        __builtin_convertvector((Pairs)dividend, FloatPairs) / __builtin_convertvector((Pairs)divisor, FloatPairs);
    return (UnsignedPairs) __builtin_convertvector(quotient, Pairs);
}

/* The low 16 bits of a / b in Q13. */
INLINE Vector divide(Vector a, Vector b) {
    UnsignedPairs top = (UnsignedPairs)a, bottom = (UnsignedPairs)maximum(b, splat(1));
    UnsignedPairs even = divide_pairs((top & 0xFFFF) << 13, bottom & 0xFFFF);
    UnsignedPairs odd = divide_pairs(top >> 16 << 13, bottom >> 16);
    return (Vector)((even & 0xFFFF) | odd << 16);
}

/* Hue counts from green, and a sixth of a turn is as long as the chroma: -3 to 3 of them, and up to 4 once shifted. */
typedef struct {
    Vector hue, chroma, value;
} Hsv;

/* Takes levels times 128. */
INLINE Hsv contrast_and_hue(const Jitter *jitter, Vector red, Vector green, Vector blue) {
    Vector color[3] = {red, green, blue}, zero = {0};
    UNROLLED for (int c = 0; c < 3; c++)
        color[c] = clamp(scale(color[c], jitter->contrast) + jitter->offsets[c], zero, splat(WHITE));
    red = color[0], green = color[1], blue = color[2];
    Vector value = maximum(maximum(red, green), blue), chroma = value - minimum(minimum(red, green), blue);
    Vector twice = chroma + chroma;
    Vector hue = choose(equal(value, red), green - blue - twice, red - green + twice);
    return (Hsv){choose(equal(value, green), blue - red, hue) + scale(chroma, jitter->hue), chroma, value};
}

/* Gives whole grey levels. */
INLINE void saturate(const Jitter *jitter, Hsv hsv, Vector color[3]) {
    const Vector hue = hsv.hue, chroma = hsv.chroma, value = hsv.value, twice = chroma + chroma, zero = {0};
    /* How far each channel lies below the value is piecewise linear in the hue. */
    Vector drops[3] = {
        twice - magnitude(hue - chroma),
        magnitude(hue) - chroma,
        maximum(twice - magnitude(minimum(hue, chroma) + chroma), maximum(hue, chroma) - twice - chroma),
    };

    /* Saturation stretches the drops, until the weakest channel reaches zero. */
    Vector stretch = jitter->saturation, overshoots = greater(scale(chroma << 2, stretch), value);
    if (any(overshoots)) stretch = choose(overshoots, divide(value, chroma), stretch);
    UNROLLED for (int c = 0; c < 3; c++) {
        Vector level = value - 15 - scale(clamp(drops[c], zero, chroma) << 2, stretch);
        color[c] = scale(level, splat(1026)); /* with the 15 above, the peers' floor(255.5 x) */
    }
}
