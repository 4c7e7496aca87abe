#include "workspace.h"

#include <stdlib.h>
#include <string.h>

/* A call uses six axes at most, so it never evicts its own. */
enum { KEPT_AXES = 64, KEPT_WEIGHT_BYTES = 2 << 20, KEPT_SCRATCH_BYTES = 4 << 20 };
enum { KEPT_PICTURE_BYTES = 64 << 20 };

typedef struct {
    uint8_t *data;
    size_t bytes;
} Block;

struct Workspace {
    Workspace *next_idle;
    Weights *recent[KEPT_AXES]; /* most recently used first */
    int recent_count;
    size_t weight_bytes;
    Block scratch, picture;
};

static Workspace *idle;

static void evict_oldest(Workspace *workspace)
{
    Weights *oldest = workspace->recent[--workspace->recent_count];
    workspace->weight_bytes -= oldest->bytes;
    free(oldest);
}

static void drop(Block *block)
{
    free(block->data);
    *block = (Block){0};
}

Workspace *workspace_take(void)
{
    Workspace *workspace = idle;
    if (!workspace)
        return calloc(1, sizeof(Workspace));
    idle = workspace->next_idle;
    return workspace;
}

void workspace_give_back(Workspace *workspace)
{
    while (workspace->weight_bytes > KEPT_WEIGHT_BYTES)
        evict_oldest(workspace);
    if (workspace->scratch.bytes > KEPT_SCRATCH_BYTES)
        drop(&workspace->scratch);
    if (workspace->picture.bytes > KEPT_PICTURE_BYTES)
        drop(&workspace->picture);
    workspace->next_idle = idle;
    idle = workspace;
}

static int same_axis(const Axis *a, const Axis *b)
{
    return a->size == b->size && a->resized == b->resized && a->start == b->start &&
           a->count == b->count && a->filter == b->filter && a->extent == b->extent &&
           a->origin == b->origin && a->doubled_size == b->doubled_size;
}

const Weights *workspace_weights(Workspace *workspace, const Axis *axis)
{
    Weights **recent = workspace->recent;
    int place = 0;
    while (place < workspace->recent_count && !same_axis(&recent[place]->axis, axis))
        place++;
    if (place == workspace->recent_count) {
        Weights *fresh = weights_new(axis);
        if (!fresh)
            return NULL;
        if (workspace->recent_count == KEPT_AXES)
            evict_oldest(workspace);
        place = workspace->recent_count++;
        recent[place] = fresh;
        workspace->weight_bytes += fresh->bytes;
    }
    Weights *found = recent[place];
    memmove(recent + 1, recent, place * sizeof *recent);
    return recent[0] = found;
}

static uint8_t *reserve(Block *block, size_t bytes)
{
#ifdef WDSLOADER_EXACT_SCRATCH /* so that AddressSanitizer sees a step past the end */
    drop(block);
#endif
    if (bytes > block->bytes) {
        drop(block);
        void *data;
        if (posix_memalign(&data, 64, bytes) != 0)
            return NULL;
        /* Whole vectors are computed, so lanes past an edge read bytes that nothing wrote. */
        *block = (Block){memset(data, 0, bytes), bytes};
    }
    return block->data;
}

uint8_t *workspace_scratch(Workspace *workspace, size_t bytes)
{
    return reserve(&workspace->scratch, bytes);
}

uint8_t *workspace_picture(Workspace *workspace, size_t bytes)
{
    return reserve(&workspace->picture, bytes);
}
