/* Copies a box of pixels between images in either layout and a small array with a vector of channels for each pixel.
   The array has room for the padding, so that loops over it need no bounds. */
#pragma once
#include "filters.h"

typedef struct {
    i64 image, channel; /* the first of WIDTH channels */
    i64 origin[3], size[3];
} Box;

/* What lies outside the image is read as 0, and is not written. */
void read_box(const Images *images, const Box *box, floats *array);
void write_box(const Images *images, const Box *box, floats *array);

/* A box for each vector of `count` channels, one after the other. */
INLINE void read_boxes(const Images *images, Box box, i64 count, floats *array) {
    for (; count > 0; count -= WIDTH, box.channel += WIDTH, array += volume(box.size)) read_box(images, &box, array);
}

INLINE void write_boxes(const Images *images, Box box, i64 count, floats *array) {
    for (; count > 0; count -= WIDTH, box.channel += WIDTH, array += volume(box.size)) write_box(images, &box, array);
}
