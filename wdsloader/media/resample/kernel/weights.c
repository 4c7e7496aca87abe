#include "weights.h"

#include <math.h>
#include <stdlib.h>

static const double PI = 3.14159265358979323846;
static const double RADII[] = {
    [BOX] = 0.5, [BILINEAR] = 1, [BICUBIC] = 2, [LANCZOS] = 3, [BILINEAR_ALIASED] = 1};

enum { MAX_SHIFT = 22 };

static int clamp(double value, int low, int high)
{
    return value < low ? low : value > high ? high : (int)value;
}

static double polynomial(Filter filter, double x)
{
    if (filter == BOX)
        return x > -0.5 && x <= 0.5;
    x = fabs(x);
    if (filter == BILINEAR || filter == BILINEAR_ALIASED)
        return x < 1 ? 1 - x : 0;
    if (x < 1)
        return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* The filter's curve at `count` samples that lie `distance`, `distance` + 1... from its centre. */
static void sample_curve(Filter filter, double distance, double step, int count, double *values)
{
    if (filter != LANCZOS) {
        for (int t = 0; t < count; t++)
            values[t] = polynomial(filter, (distance + t) * step);
        return;
    }
    /* Where every picture has its own size nothing is cached, and two sines a tap would cost as
       much as the resize. The angles are evenly spaced, so a recurrence gives the sines. */
    double turn = step * PI / 3, twice_cosine = 2 * cos(turn);
    double previous = sin((distance - 1) * turn), sine = sin(distance * turn);
    for (int t = 0; t < count; t++) {
        double x = (distance + t) * step, next = twice_cosine * sine - previous;
        double triple_angle = sine * (3 - 4 * sine * sine);
        values[t] = fabs(x) < 1e-3 ? 1 : 3 * sine * triple_angle / (PI * PI * x * x);
        previous = sine;
        sine = next;
    }
}

/* Copy one sample. */
static Taps single_tap(int sample)
{
    static const int16_t ONE[] = {2, 0};
    return (Taps){ONE, sample, 1, 1};
}

/* Turn `values` into fixed point in `weights`, which has room for `count` + 1. */
static Taps quantise(const double *values, int first, int count, int16_t *weights)
{
    double total = 0, magnitude = 0, peak = 0;
    for (int t = 0; t < count; t++) {
        double size = fabs(values[t]);
        total += values[t];
        magnitude += size;
        peak = size > peak ? size : peak;
    }
    /* The centre lies so far past the edge that the curve has all but left the picture. */
    if (!(total > 0.25 * magnitude))
        return single_tap(first + count - 1);

    /* As many bits as let each weight fit 16 bits, and any sum of 8-bit samples fit 32. */
    int shift = MAX_SHIFT;
    while (peak * (1 << shift) > 32760 * total || magnitude * (1 << shift) > 0x1.8p22 * total)
        shift--;

    /* Rounding the running sum keeps the total exact, and so flat areas flat. */
    double scale = (1 << shift) / total, running = 0;
    int64_t given = 0;
    for (int t = 0; t < count; t++) {
        running += values[t] * scale;
        int64_t due = (int64_t)(running + (running < 0 ? -0.5 : 0.5));
        weights[t] = (int16_t)(due - given);
        given = due;
    }
    while (weights[0] == 0)
        weights++, first++, count--;
    while (weights[count - 1] == 0)
        count--;
    weights[count] = 0;
    return (Taps){weights, first, count, shift};
}

/* The same for the samples from which libjpeg makes those that `values` weigh. It takes three
   quarters of the nearest sample, and one quarter of the next. `folded` has room for `count` + 2. */
static Taps quantise_halved(const double *values, int first, int count, int size, double *folded,
                            int16_t *weights)
{
    int start = clamp((first - 1) / 2, 0, size - 1);
    int length = clamp((first + count) / 2, 0, size - 1) + 1 - start;
    for (int t = 0; t < length; t++)
        folded[t] = 0;
    for (int t = 0, x = first; t < count; t++, x++) {
        folded[x / 2 - start] += 0.75 * values[t];
        folded[clamp(x / 2 + (x % 2 ? 1 : -1), 0, size - 1) - start] += 0.25 * values[t];
    }
    return quantise(folded, start, length, weights);
}

static void fill_nearest(Weights *result, double origin, double scale)
{
    const Axis *axis = &result->axis;
    /* Pillow adds the step up from the first pixel, and its rounding errors decide the ties. */
    double centre = origin + scale / 2;
    for (int64_t i = 0; i < axis->start; i++)
        centre += scale;
    for (int i = 0; i < axis->count; i++, centre += scale)
        result->taps[i] = single_tap(clamp(centre, 0, axis->size - 1));
}

Weights *weights_new(const Axis *axis)
{
    /* Pillow holds the extent in float32. */
    double scale = (float)axis->extent / (double)axis->resized;
    double stretch = scale > 1 && axis->filter != BILINEAR_ALIASED ? scale : 1;
    double radius = RADII[axis->filter] * stretch;
    int is_halved = axis->doubled_size != 0, size = is_halved ? axis->doubled_size : axis->size;
    int is_crop = scale == 1 && axis->origin == floor(axis->origin) && !is_halved;
    int copies = axis->filter == NEAREST || is_crop;
    size_t room = copies ? 0 : (size_t)clamp(2 * radius + 2, 1, size) + 1 + is_halved;
    size_t bytes = sizeof(Weights) + axis->count * (sizeof(Taps) + room * sizeof(int16_t));
    Weights *result = malloc(bytes);
    double *values = malloc((2 * room + 1) * sizeof(double));
    if (!result || !values) {
        free(result);
        free(values);
        return NULL;
    }
    *result = (Weights){*axis, bytes, axis->size, 0};

    if (copies) {
        fill_nearest(result, axis->origin / (1 + is_halved), scale / (1 + is_halved));
    } else {
        int16_t *weights = (int16_t *)(result->taps + axis->count);
        for (int i = 0; i < axis->count; i++, weights += room) {
            double centre = axis->origin + ((double)(axis->start + i) + 0.5) * scale;
            /* Past an edge, the curve would be cut down to its lobes. */
            centre = centre < 0 ? 0 : centre > size ? size : centre;
            int first = clamp(centre - radius + 0.5, 0, size - 1);
            int count = clamp(centre + radius + 0.5, first + 1, size) - first;
            sample_curve(axis->filter, first - centre + 0.5, 1 / stretch, count, values);
            result->taps[i] =
                is_halved
                    ? quantise_halved(values, first, count, axis->size, values + room, weights)
                    : quantise(values, first, count, weights);
        }
    }
    free(values);

    for (const Taps *taps = result->taps; taps < result->taps + axis->count; taps++) {
        if (taps->first < result->first)
            result->first = taps->first;
        if (taps->first + taps->count > result->end)
            result->end = taps->first + taps->count;
    }
    return result;
}
