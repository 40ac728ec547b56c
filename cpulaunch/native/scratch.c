#include "scratch.h"

#include <pthread.h>
#include <stdlib.h>

#define LINE 64

static pthread_key_t key; /* of a block whose first line holds its size */
static pthread_once_t once = PTHREAD_ONCE_INIT;

static void make_key(void) { pthread_key_create(&key, free); }

float *scratch_floats(i64 count) {
    pthread_once(&once, make_key);
    i64 *block = pthread_getspecific(key);
    int fits = block && *block >= count;
#ifdef __SANITIZE_ADDRESS__
    fits = 0; /* spare room would hide an overrun */
#endif
    if (!fits) {
        free(block);
        if (posix_memalign((void **)&block, LINE, LINE + count * sizeof(float))) block = NULL;
        pthread_setspecific(key, block);
        if (!block) return NULL;
        *block = count;
    }
    return (float *)block + LINE / sizeof(float);
}
