/* A libFuzzer target for the compiled decoders and the kernel's call to them. See .ci/fuzz. */
#include "../wdsloader/media/image/native/libwebp.h"
#define UINT8 JPEG_UINT8 /* libjpeg and the kernel both use the name */
#include "../wdsloader/media/image/native/turbo.h"
#undef UINT8
#include "../wdsloader/media/image/native/unfilter.h"
#include "../wdsloader/media/resample/kernel/drawing.h"

enum { OPTIONS = 14 };

/* The box begins up to half of the side before the picture, and ends up to as far after it. */
static Axis window_of(const uint8_t options[5], int side, Filter filter)
{
    int resized = 1 + options[0], start = options[1] % resized;
    double origin = side * (options[3] / 256.0 - 0.5), end = side * (0.5 + options[4] / 255.0);
    return (Axis){.origin = origin, .extent = end - origin, .resized = resized, .start = start,
                  .count = 1 + options[2] % (resized - start), .filter = filter};
}

static void draw_with(Decoder *decoder, Decoding file, const uint8_t *options)
{
    Filter filter = options[13] % (BILINEAR_ALIASED + 1);
    Window window = {.rows = window_of(options + 3, file.height, filter),
                     .columns = window_of(options + 8, file.width, filter)};
    int height = window.rows.count, width = window.columns.count;
    window.job = (Job){.out = malloc(3 * height * width), .channel_stride = height * width,
                       .row_stride = width, .channels = 3, .height = height, .width = width};
    Workspace *workspace = workspace_take();
    draw(run_portable, decoder, &file, &window, 1, workspace);
    workspace_give_back(workspace);
    free(window.job.out);
}

/* The input is a height, a width, flags, two windows and a filter, and then the file. */
int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes)
{
    if (bytes <= OPTIONS || !input[0] || !input[1])
        return 0;
    int flags = input[2];
    Decoding file = {.data = input + OPTIONS, .bytes = bytes - OPTIONS, .height = input[0],
                     .width = input[1], .reduction = 1 << (flags & 3), .takes_ycbcr = flags & 4};
    is_bare(file.data, file.bytes, file.height, file.width);
    draw_with(file.data[0] == 0xFF ? decode_jpeg : decode_webp, file, input);

    int channels = 1 + (flags & 3), flatten = channels == 4 && (flags & 4);
    size_t height = file.bytes / (1 + file.width * channels);
    if (height) {
        uint8_t *out = malloc(height * file.width * (channels - flatten));
        unfilter(file.data, height, file.width, channels, flatten, out);
        free(out);
    }
    return 0;
}
