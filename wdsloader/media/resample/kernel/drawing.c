#include "drawing.h"

#include <stdatomic.h>
#include <time.h>

static atomic_llong nanoseconds;

static long long thread_time(void)
{
    struct timespec now = {0};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

int run_timed(Path *path, const Job *job, Workspace *workspace)
{
    long long began = thread_time();
    int status = path(job, workspace);
    nanoseconds += thread_time() - began;
    return status;
}

double collect_seconds(void)
{
    return atomic_exchange(&nanoseconds, 0) / 1e9;
}

static int least(int a, int b)
{
    return a < b ? a : b;
}

static int most(int a, int b)
{
    return a > b ? a : b;
}

/* `window` on an axis that is stored with `side` pixels. Only full scale has halved planes. */
static Axis sampled(Axis window, int side, int reduction, int is_halved)
{
    window.size = divide_up(side, reduction << is_halved);
    window.origin /= reduction;
    window.extent /= reduction;
    window.doubled_size = is_halved ? side : 0;
    return window;
}

int draw(Path *path, Decoder *decoder, Decoding *file, const Window *windows, int count,
         Workspace *workspace)
{
    file->top = file->height, file->left = file->width, file->bottom = file->right = 0;
    for (const Window *window = windows; window < windows + count; window++) {
        Axis rows = sampled(window->rows, file->height, file->reduction, 0);
        Axis columns = sampled(window->columns, file->width, file->reduction, 0);
        const Weights *down = workspace_weights(workspace, &rows);
        const Weights *across = workspace_weights(workspace, &columns);
        if (!down || !across)
            return -1;
        file->top = least(file->top, down->first), file->bottom = most(file->bottom, down->end);
        file->left = least(file->left, across->first), file->right = most(file->right, across->end);
    }
    if (!(file->room = workspace_picture(workspace, decoding_room(file))))
        return -1;
    int plane_count = decoder(file);
    if (!plane_count)
        return 0;

    for (const Window *window = windows; window < windows + count; window++) {
        Job job = window->job;
        job.plane_count = plane_count;
        job.mixes = plane_count == 3;
        for (int p = 0; p < plane_count; p++) {
            Samples from = file->planes[p];
            job.planes[p] = (Plane){
                from.data, from.stride, from.channels,
                sampled(window->rows, file->height, file->reduction, from.row_step == 2),
                sampled(window->columns, file->width, file->reduction, from.column_step == 2)};
            job.source_channels += from.channels;
        }
        if (run_timed(path, &job, workspace) < 0)
            return -1;
    }
    return 1;
}
