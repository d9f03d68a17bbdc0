#include "checkpoints/checksum.h"

#include "base/error.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "checksums cover little-endian bytes");

uint64_t compute_checksum(const void *data, int64_t bytes) {
    REQUIRE(data);
    return XXH64(data, (size_t)bytes, 0);
}
