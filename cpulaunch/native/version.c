#include "vectors.h"

EXPORT const i64 sources_digest = SOURCES_DIGEST;
