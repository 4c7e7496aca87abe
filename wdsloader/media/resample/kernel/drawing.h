/* Decodes the part of a file that some windows need, and resamples it into each. */
#ifndef WDSLOADER_DRAWING_H
#define WDSLOADER_DRAWING_H

#include "decoding.h"
#include "job.h"

/* A job with three output channels, and its axes, that lack only the source. Their origins and
   extents are in the file's pixels at full scale. */
typedef struct {
    Job job;
    Axis rows, columns;
} Window;

/* Runs `path`, and counts its CPU time, of which `collect_seconds` gives what is new. */
int run_timed(Path *path, const Job *job, Workspace *workspace);
double collect_seconds(void);

/* Runs without the GIL. Returns 1, or 0 if the decoder declined the file, or -1 without memory. */
int draw(Path *path, Decoder *decoder, Decoding *file, const Window *windows, int count,
         Workspace *workspace);

#endif
