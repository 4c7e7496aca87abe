/* Fixed-point filter weights for one axis, with the filters and supports of Pillow. */
#ifndef WDSLOADER_WEIGHTS_H
#define WDSLOADER_WEIGHTS_H

#include <stddef.h>
#include <stdint.h>

/* BILINEAR_ALIASED keeps its width when it shrinks a picture, so it skips samples. */
typedef enum { NEAREST, BOX, BILINEAR, BICUBIC, LANCZOS, BILINEAR_ALIASED } Filter;

/* Scale the stretch [origin, origin + extent) of `size` samples to `resized` pixels, and keep
   `count` of them from `start` on. Where it reaches past the samples, the outermost is repeated.
   If `doubled_size` is not 0, the samples are a JPEG's chroma: they are first doubled to that many
   as libjpeg does it, and `origin` and `extent` count the doubled ones. */
typedef struct {
    double origin, extent;
    int64_t resized, start;
    int size, count, doubled_size;
    Filter filter;
} Axis;

/* One output is sum(weights[t] * sample[first + t] for t < count) >> shift. The weights add up to
   exactly 1 << shift, and a zero follows the last, so that they can be read in pairs. */
typedef struct {
    const int16_t *weights;
    int first, count, shift;
} Taps;

typedef struct {
    Axis axis;
    size_t bytes;
    int first, end; /* the samples that any output reads; always within the axis */
    Taps taps[];
} Weights;

/* One block for free(), or NULL without memory. */
Weights *weights_new(const Axis *axis);

#endif
