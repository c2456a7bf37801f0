/* Filter weights. The Lanczos resize and the bilinear crop are both linear, so one set of weights does both. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

/* Fused multiply-adds would round differently on the CPUs that have them. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
#endif

#define PI 3.14159265358979323846
#define NEGLIGIBLE (1.0 / 1024) /* weight that may be dropped from each end: a quarter of a grey level at worst */

static double lanczos(double x) {
    x = fabs(x) * PI;
    if (x >= 3 * PI) return 0;
    return x < 1e-9 ? 1 : 3 * sin(x) * sin(x / 3) / (x * x);
}

typedef struct {
    int first, count;
    const double *weights;
} Window;

static double sum(const double *values, int count) {
    double total = 0;
    for (int i = 0; i < count; i++) total += values[i];
    return total;
}

/* Chroma is filtered as if each value were repeated for its two pixels, so it gets the sum of their weights. */
static Window fold_pairs(int first, int count, double *weights) {
    int folded = 0;
    for (int k = 1; k < count; k++)
        if ((first + k) % 2) weights[folded] += weights[k];
        else weights[++folded] = weights[k];
    return (Window){first / 2, folded + 1, weights};
}

static int pixels_of(const Filter *filter) { return filter->sampling == FULL ? filter->inputs : 2 * filter->inputs; }

static Window lanczos_window(const Filter *filter, int output, double *weights) {
    int inputs = pixels_of(filter);
    double ratio = (double)inputs / filter->outputs, spread = fmax(ratio, 1), centre = (output + 0.5) * ratio - 0.5;
    if (filter->sampling == COSITED) centre = fmin(centre + 0.5, inputs - 0.5);
    int first = (int)fmax(ceil(centre - 3 * spread), 0);
    int count = (int)fmin(floor(centre + 3 * spread), inputs - 1) - first + 1;
    for (int k = 0; k < count; k++) weights[k] = lanczos((first + k - centre) / spread);

    double allowed = NEGLIGIBLE * sum(weights, count);
    for (double lost = 0; count > 1 && (lost += fabs(weights[0])) < allowed; count--) weights++, first++;
    for (double lost = 0; count > 1 && (lost += fabs(weights[count - 1])) < allowed;) count--;
    double total = sum(weights, count);
    for (int k = 0; k < count; k++) weights[k] /= total;
    return filter->sampling == FULL ? (Window){first, count, weights} : fold_pairs(first, count, weights);
}

static int smaller(int a, int b) { return a < b ? a : b; }
static int larger(int a, int b) { return a > b ? a : b; }

static bool lay_out(Filter *filter, const Window *windows) {
    int outputs = filter->outputs, ahead = filter->for_crop;
    for (int i = 0; i < outputs; i++) {
        Window own = windows[i], next = windows[smaller(i + ahead, outputs - 1)];
        int end = larger(own.first + own.count, next.first + next.count);
        filter->taps = larger(filter->taps, end - smaller(own.first, next.first));
    }
    filter->pitch = (filter->taps + 3) & ~3;
    size_t table = (size_t)outputs * filter->pitch;
    if (!(filter->first = calloc(outputs + 2 * table, 4))) return false;
    filter->weights = (float *)(filter->first + outputs);
    filter->steps = filter->weights + table;
    for (int i = 0; i < outputs; i++) {
        Window own = windows[i], next = windows[smaller(i + ahead, outputs - 1)];
        int first = filter->first[i] = smaller(smaller(own.first, next.first), filter->inputs - filter->taps);
        float *weights = filter->weights + (size_t)i * filter->pitch, *steps = weights + table;
        for (int k = 0; k < own.count; k++) weights[own.first - first + k] = (float)own.weights[k];
        for (int k = 0; k < next.count; k++) steps[next.first - first + k] = (float)next.weights[k];
        for (int k = 0; k < filter->taps; k++) steps[k] -= weights[k];
    }
    return true;
}

static bool build(Filter *filter) {
    size_t widest = (size_t)(6 * fmax((double)pixels_of(filter) / filter->outputs, 1)) + 2;
    double *weights = malloc(widest * filter->outputs * sizeof *weights);
    Window *windows = malloc(filter->outputs * sizeof *windows);
    bool built = weights && windows;
    for (int i = 0; built && i < filter->outputs; i++)
        windows[i] = lanczos_window(filter, i, weights + i * widest);
    built = built && lay_out(filter, windows);
    free(weights);
    free(windows);
    return built;
}

static const Filter *cached_filter(Workspace *space, int inputs, int outputs, Sampling sampling, bool for_crop) {
    for (Filter *known = space->filters; known < space->filters + CACHED_FILTERS; known++)
        if (known->inputs == inputs && known->outputs == outputs && known->sampling == sampling &&
            known->for_crop == for_crop)
            return known;
    Filter built = {.inputs = inputs, .outputs = outputs, .sampling = sampling, .for_crop = for_crop};
    if (!build(&built)) return NULL;
    Filter *slot = &space->filters[space->oldest_filter];
    space->oldest_filter = (space->oldest_filter + 1) % CACHED_FILTERS;
    free(slot->first);
    *slot = built;
    return slot;
}

typedef float Floats __attribute__((vector_size(16), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(16), aligned(4), may_alias));

bool plan_axis(Workspace *space, Buffer *buffer, int inputs, int outputs, Sampling sampling, const float *crop,
               Axis *axis) {
    double start = crop ? crop[0] : 0, step = crop ? crop[2] - start : 1, last = outputs - 1;
    const Filter *filter = cached_filter(space, inputs, outputs, sampling, start != 0 || step != 1);
    if (!filter) return false;
    size_t pitch = filter->pitch, table = outputs * pitch;
    uint32_t *words = reserve(buffer, (table + outputs) * 4);
    if (!words) return false;
    int32_t *first = (int32_t *)(words + table);
    bool narrow = filter->taps <= MAX_NARROW_TAPS;
    for (int i = 0; i < outputs; i++) {
        double position = start * last + i * step;
        position = position < 0 ? 0 : position > last ? last : position;
        int below = (int)position;
        float share = (float)(position - below);
        first[i] = filter->first[below];
        const float *weights = filter->weights + below * pitch, *steps = filter->steps + below * pitch;
        uint32_t *out = words + i * pitch;
        for (size_t k = 0; k < pitch; k += 4) {
            Floats weight = *(const Floats *)(weights + k) + share * *(const Floats *)(steps + k);
            /* Floats near 768 lie 2^-14 apart, so the sum's low bits are the weight, rounded to Q14. */
            Words fixed = (Words)(weight + 768.0f) << 16;
            if (narrow) *(Words *)(out + k) = fixed | fixed >> 16;
            else *(Floats *)(out + k) = weight;
        }
    }
    *axis = (Axis){filter->taps, filter->pitch, first, narrow ? words : NULL, (const float *)words};
    return true;
}

void span(const Axis *axis, int output, int count, int *first, int *stop) {
    int low = axis->first[output], high = low;
    for (int i = output; i < output + count; i++)
        low = smaller(low, axis->first[i]), high = larger(high, axis->first[i]);
    *first = low, *stop = high + axis->taps;
}

void filter_wide(const int16_t *inputs, size_t stride, const float *weights, int taps, int count, int16_t *out) {
    float totals[TILE] = {0};
    for (int k = 0; k < taps; k++, inputs += stride)
        for (int i = 0; i < count; i++) totals[i] += weights[k] * inputs[i];
    for (int i = 0; i < count; i++) out[i] = (int16_t)((int32_t)(totals[i] * 0.5f + 65536.5f) - 65536);
}
