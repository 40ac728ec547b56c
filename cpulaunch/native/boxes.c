#include "boxes.h"

/* Copies `length` pixels of `count` channels, which are `pitch` apart in the image. Other lanes are read as 0. */
INLINE void move_planar(int reading, float *image, i64 pitch, i64 count, floats *array, i64 length) {
    i64 x = 0;
    /* Channels often share their cache sets. So long rows are written four at a time, and read by whole lines. */
    for (i64 c = 0; !reading && c < count && length >= WIDTH; c += 4)
        for (x = 0; x < length; x += WIDTH) {
            const i64 at = MIN(x, length - WIDTH);
            floats four[4];
            UNROLLED for (int i = 0; i < 4; i++) four[i] = load_quads((float *)(array + at + i) + c, 4 * WIDTH, WIDTH);
            transpose_quads(four);
            UNROLLED for (int i = 0; i < 4; i++)
                if (count == WIDTH || c + i < count) store(image + (c + i) * pitch + at, four[i]);
        }
    for (; WIDTH == LINE && x + WIDTH <= length; x += WIDTH)
        transpose_tile(count, WIDTH, image + x, pitch, (float *)(array + x), WIDTH, WIDTH, 1);
    for (; x < length && length >= 4; x += 4) {
        const i64 at = MIN(x, length - 4); /* the last four overlap those before them */
        floats four[4];
        UNROLLED for (int i = 0; i < 4; i++)
            four[i] = reading ? load_quads(image + i * pitch + at, 4 * pitch, count - i) : array[at + i];
        transpose_quads(four);
        UNROLLED for (int i = 0; i < 4; i++)
            if (reading) array[at + i] = four[i];
            else store_quads(image + i * pitch + at, 4 * pitch, count - i, four[i]);
    }
    for (; x < length; x++)
        for (i64 c = 0; c < WIDTH; c++)
            if (reading) ((float *)(array + x))[c] = c < count ? image[c * pitch + x] : 0;
            else if (c < count) image[c * pitch + x] = ((float *)(array + x))[c];
}

INLINE void move_box(int reading, const Images *images, const Box *box, floats *array) {
    const i64 count = MIN(WIDTH, images->channels - box->channel), channels = images->channels, pixels = images->pixels;
    i64 rows = box->size[1], columns = box->size[2], height = images->size[1], width = images->size[2];
    i64 top = box->origin[1], left = box->origin[2];
    if (!left && columns == width) left = top * width, columns *= rows, width *= height, top = 0, rows = height = 1;
    const i64 before = MIN(MAX(-left, 0), columns), length = MAX(MIN(columns, width - left) - before, 0);
    float *const image = images->data + box->image * channels * pixels;
    for (i64 z = box->origin[0]; z < box->origin[0] + box->size[0]; z++)
        for (i64 y = top; y < top + rows; y++, array += columns) {
            const i64 inside = within(z, images->size[0]) && within(y, height) ? length : 0;
            const i64 pixel = (z * height + y) * width + left + before;
            for (i64 x = 0; reading && x < before; x++) array[x] = in_register(splat(0)); /* a memset costs more */
            for (i64 x = before + inside; reading && x < columns; x++) array[x] = in_register(splat(0));
            if (!inside) continue;
            if (images->channels_last) {
                float *at = image + pixel * channels + box->channel;
                for (i64 x = before; x < before + inside; x++, at += channels)
                    if (reading) array[x] = load_some(at, count, 0);
                    else store_some(at, count, array[x]);
            } else if (count == WIDTH)
                move_planar(reading, image + box->channel * pixels + pixel, pixels, WIDTH, array + before, inside);
            else
                move_planar(reading, image + box->channel * pixels + pixel, pixels, count, array + before, inside);
        }
}

void read_box(const Images *images, const Box *box, floats *array) {
    move_box(1, images, box, array);
}

void write_box(const Images *images, const Box *box, floats *array) {
    move_box(0, images, box, array);
}
