/* The resampling itself, written once over the vector operations that each path defines.

   The output is made in bands of VECTOR rows, so that all between source and output stays in cache:

     1. Filter down the source's columns. A vector is VECTOR neighbouring bytes of a row.
     2. Transpose. A vector is now one channel of one column, for every row of the band.
     3. Filter along the rows with the same weighted sum. This also separates the channels and flips.
     4. Transpose back, mix the channels if asked, and store (store.h).

   A path defines, before it includes this file:

     VECTOR, Vector, load, store    VECTOR bytes, a multiple of 16, at any alignment
     load_lanes, store_lanes        the same, with each 16-byte lane `stride` after the last
     zip_low, zip_high              interleave bytes, within each lane
     Sums, sums_start, sums_add,    a 32-bit sum for each byte; add two vectors times two weights;
       sums_levels                    shift, and clamp to bytes
     store_line, finish_stores      see store.h
     TARGET, INLINE, RUN            function attributes, and the name of its Path */

#include "store.h"

/* Bytes of a row filtered at a time: enough for prefetching, few enough to stay in cache. */
enum { STRIP = 4096, STRIP_STRIDE = STRIP + 64 };

static inline ptrdiff_t round_up(ptrdiff_t value, ptrdiff_t unit)
{
    return (value + unit - 1) / unit * unit;
}

INLINE Vector weighted_sum(const uint8_t *samples, ptrdiff_t stride, const int16_t *weights,
                           int count, int32_t bias, int shift)
{
    Sums sums = sums_start(bias);
    int t = 0;
    for (; t + 1 < count; t += 2)
        sums_add(&sums, load(samples + t * stride), load(samples + (t + 1) * stride), weights + t);
    if (t < count)
        sums_add(&sums, load(samples + t * stride), (Vector){0}, weights + t);
    return sums_levels(&sums, shift);
}

/* `samples` points at the first tap. */
INLINE Vector filter(const uint8_t *samples, ptrdiff_t stride, Taps taps)
{
    if (taps.count == 1)
        return load(samples);
    return weighted_sum(samples, stride, taps.weights, taps.count, 1 << (taps.shift - 1),
                        taps.shift);
}

/* In each lane, the bytes of the first half come to alternate with those of the second. */
INLINE void perfect_shuffle(Vector *vectors, int count)
{
    Vector zipped[16];
#pragma GCC unroll 8
    for (int i = 0; i < count / 2; i++) {
        zipped[2 * i] = zip_low(vectors[i], vectors[i + count / 2]);
        zipped[2 * i + 1] = zip_high(vectors[i], vectors[i + count / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < count; i++)
        vectors[i] = zipped[i];
}

/* Transpose the 16 by 16 bytes in each lane. Four perfect shuffles do that. */
INLINE void transpose(Vector vectors[16])
{
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++)
        perfect_shuffle(vectors, 16);
}

/* Step 1, for bytes [start, start + length) of one output row. It never reads past a source row. */
TARGET static void filter_down(const Plane *plane, Taps taps, ptrdiff_t start, int length,
                               uint8_t *out)
{
    ptrdiff_t stride = plane->stride, row_bytes = (ptrdiff_t)plane->columns.size * plane->channels;
    const uint8_t *samples = plane->data + taps.first * stride + start;
    int x = 0;
    /* The rows that the filter slides onto next. A prefetch past the picture does not fault. */
    uintptr_t ahead = (uintptr_t)samples + taps.count * stride;
    int step = taps.count > 16 ? 4 : 2; /* a wider filter slides further */
    for (; x < length && start + x + VECTOR <= row_bytes; x += VECTOR) {
        for (int row = 0; row < step; row++)
            __builtin_prefetch((const void *)(ahead + row * stride + x), 0, 2);
        store(out + x, filter(samples + x, stride, taps));
    }
    if (x < length && row_bytes >= VECTOR) {
        uint8_t last[VECTOR];
        int overlap = (int)(start + x + VECTOR - row_bytes);
        store(last, filter(samples + x - overlap, stride, taps));
        memcpy(out + x, last + overlap, VECTOR - overlap);
        return;
    }
    for (; x < length; x++) {
        int32_t sum = 1 << (taps.shift - 1);
        for (int t = 0; t < taps.count; t++)
            sum += taps.weights[t] * samples[t * stride + x];
        sum >>= taps.shift;
        out[x] = sum < 0 ? 0 : sum > 255 ? 255 : sum;
    }
}

/* Step 2. */
TARGET static void transpose_strip(const uint8_t *strip, int length, uint8_t *columns)
{
    for (int x = 0; x < length; x += 16) {
        Vector vectors[16];
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++)
            vectors[i] = load_lanes(strip + i * STRIP_STRIDE + x, 16 * STRIP_STRIDE);
        transpose(vectors);
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++)
            store(columns + (x + i) * VECTOR, vectors[i]);
    }
}

/* Step 3 and the transpose back. `levels` gets VECTOR rows for each of the plane's channels. */
TARGET static void filter_across(const uint8_t *columns, int channels, const Weights *weights,
                                 int flip, uint8_t *levels, ptrdiff_t levels_stride)
{
    int width = weights->axis.count;
    ptrdiff_t stride = channels * VECTOR;
    for (int x = 0; x < width; x += 16) {
        for (int channel = 0; channel < channels; channel++) {
            Vector filtered[16], vectors[16];
            for (int i = 0; i < 16; i++) {
                int column = x + i < width ? x + i : width - 1;
                Taps taps = weights->taps[flip ? width - 1 - column : column];
                ptrdiff_t start = (taps.first - weights->first) * stride + channel * VECTOR;
                filtered[i] = filter(columns + start, stride, taps);
            }
#pragma GCC unroll 16
            for (int i = 0; i < 16; i++)
                vectors[i] = filtered[i];
            transpose(vectors);
            uint8_t *corner = levels + channel * VECTOR * levels_stride + x;
#pragma GCC unroll 16
            for (int i = 0; i < 16; i++)
                store_lanes(corner + i * levels_stride, 16 * levels_stride, vectors[i]);
        }
    }
}

/* Step 4 for output row `y`. `levels` is that row of the first source channel. */
TARGET static void write_row(const Job *job, int y, const uint8_t *levels, ptrdiff_t channel_stride,
                             uint8_t *mixed)
{
    for (int channel = 0; channel < job->channels; channel++) {
        const uint8_t *row = mixed;
        if (job->mixes) {
            Mix mix = job->mix[channel];
            for (int x = 0, width = job->width; x < width; x += VECTOR)
                store(mixed + x, weighted_sum(levels + x, channel_stride, mix.weights, 3, mix.bias,
                                              MIX_SHIFT));
        } else {
            row = job->source_channels == 1 ? levels : levels + channel * channel_stride;
        }
        store_row(row, job->width, job->encodings[channel],
                  job->out + channel * job->channel_stride + y * job->row_stride);
    }
}

/* Whether each output takes one source sample, next to that of the output before it. */
static inline int is_unscaled(const Weights *weights)
{
    for (int i = 0; i < weights->axis.count; i++)
        if (weights->taps[i].count != 1 || weights->taps[i].first != weights->first + i)
            return 0;
    return 1;
}

INLINE void reverse(uint8_t *row, ptrdiff_t width)
{
    uint8_t *restrict left = row, *restrict right = row + width - 1;
    for (ptrdiff_t x = 0; x < width / 2; x++) {
        uint8_t level = left[x];
        left[x] = right[-x], right[-x] = level;
    }
}

/* 32 pixels in each lane. Five perfect shuffles of their 96 bytes put 3 * x + c at 32 * c + x. */
INLINE void separate_lanes(const uint8_t *pixels, uint8_t *levels, ptrdiff_t channel_stride)
{
    Vector vectors[6];
#pragma GCC unroll 6
    for (int i = 0; i < 6; i++)
        vectors[i] = load_lanes(pixels + 16 * i, 96);
#pragma GCC unroll 5
    for (int round = 0; round < 5; round++)
        perfect_shuffle(vectors, 6);
#pragma GCC unroll 6
    for (int i = 0; i < 6; i++)
        store_lanes(levels + i / 2 * channel_stride + i % 2 * 16, 32, vectors[i]);
}

/* In place of steps 1 to 3, for a row of RGB that keeps its scale. */
TARGET static void separate(const uint8_t *restrict pixels, ptrdiff_t width, int flip,
                            uint8_t *restrict levels, ptrdiff_t channel_stride)
{
    ptrdiff_t x = 0;
    for (; x + 2 * VECTOR <= width; x += 2 * VECTOR)
        separate_lanes(pixels + 3 * x, levels + x, channel_stride);
    uint8_t *red = levels, *green = red + channel_stride, *blue = green + channel_stride;
    for (; x < width; x++)
        red[x] = pixels[3 * x], green[x] = pixels[3 * x + 1], blue[x] = pixels[3 * x + 2];
    for (int channel = 0; flip && channel < 3; channel++)
        reverse(levels + channel * channel_stride, width);
}

TARGET int RUN(const Job *job, Workspace *workspace)
{
    const Weights *down[3], *across[3];
    ptrdiff_t spans[3], widest = 0; /* the bytes of a source row that the window needs */
    for (int p = 0; p < job->plane_count; p++) {
        down[p] = workspace_weights(workspace, &job->planes[p].rows);
        across[p] = workspace_weights(workspace, &job->planes[p].columns);
        if (!down[p] || !across[p])
            return -1;
        spans[p] = (ptrdiff_t)(across[p]->end - across[p]->first) * job->planes[p].channels;
        widest = spans[p] > widest ? spans[p] : widest;
    }

    /* An odd number of cache lines, so that a band's rows fall in different cache sets. */
    ptrdiff_t levels_stride = round_up(job->width, 64) | 64, channel_stride = VECTOR * levels_stride;
    size_t strip_bytes = VECTOR * STRIP_STRIDE, columns_bytes = round_up(widest, 16) * VECTOR;
    size_t levels_bytes = job->source_channels * channel_stride;
    uint8_t *strip =
        workspace_scratch(workspace, strip_bytes + columns_bytes + levels_bytes + levels_stride);
    if (!strip)
        return -1;
    uint8_t *columns = strip + strip_bytes, *levels = columns + columns_bytes;
    uint8_t *mixed = levels + levels_bytes;

    const Plane *first = &job->planes[0];
    if (first->channels == 3 && is_unscaled(down[0]) && is_unscaled(across[0])) {
        const uint8_t *corner = first->data + down[0]->first * first->stride + across[0]->first * 3;
        for (int y = 0; y < job->height; y++) {
            separate(corner + y * first->stride, job->width, job->flip, levels, levels_stride);
            write_row(job, y, levels, levels_stride, mixed);
        }
        finish_stores();
        return 0;
    }

    int written = 0;
    for (int top = 0; top < job->height; top += VECTOR) {
        int rows = job->height - top < VECTOR ? job->height - top : VECTOR;
        for (int p = 0; p < job->plane_count; p++) {
            const Plane *plane = &job->planes[p];
            ptrdiff_t start = (ptrdiff_t)across[p]->first * plane->channels;
            for (ptrdiff_t x = 0; x < spans[p]; x += STRIP) {
                int length = spans[p] - x < STRIP ? (int)(spans[p] - x) : STRIP;
                for (int row = 0; row < rows; row++) {
                    filter_down(plane, down[p]->taps[top + row], start + x, length,
                                strip + row * STRIP_STRIDE);
                    /* The last band is stored bit by bit meanwhile, so that memory and arithmetic
                       overlap. It is all out before filter_across overwrites `levels`. */
                    int64_t progress = ((int64_t)x * rows + (row + 1) * length) * VECTOR;
                    int64_t due = top - VECTOR + progress / ((int64_t)spans[p] * rows);
                    for (; written < due && written < top; written++)
                        write_row(job, written, levels + written % VECTOR * levels_stride,
                                  channel_stride, mixed);
                }
                transpose_strip(strip, length, columns + x * VECTOR);
            }
            filter_across(columns, plane->channels, across[p], job->flip,
                          levels + p * channel_stride, levels_stride);
        }
    }
    for (; written < job->height; written++)
        write_row(job, written, levels + written % VECTOR * levels_stride, channel_stride, mixed);
    finish_stores();
    return 0;
}
