#include "io/raw_file.h"

#include "base/heartbeat.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "integers are used as they are stored");

constexpr int BLOCK_VALUE_COUNT = 1 << 14;

typedef union {
    uint8_t u8[BLOCK_VALUE_COUNT];
    int8_t i8[BLOCK_VALUE_COUNT];
    uint16_t u16[BLOCK_VALUE_COUNT];
    int16_t i16[BLOCK_VALUE_COUNT];
    uint32_t u32[BLOCK_VALUE_COUNT];
    int32_t i32[BLOCK_VALUE_COUNT];
    int64_t i64[BLOCK_VALUE_COUNT];
} Block;

RawFile raw_open(const char *path) {
    /* Without O_NONBLOCK, a named pipe would hang here. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status;
    if (descriptor < 0 || fstat(descriptor, &status) != 0)
        raise_input_error("cannot open %s: %s", path, strerror(errno));
    return (RawFile){descriptor, status.st_size};
}

void raw_close(RawFile file) {
    if (close(file.descriptor) != 0)
        raise_runtime_error("cannot close a file: %s", strerror(errno));
}

int64_t get_raw_type_bytes(RawType type) {
    static const int bytes[] = {[RAW_U8] = 1,  [RAW_I8] = 1,  [RAW_U16] = 2, [RAW_I16] = 2,
                                [RAW_U32] = 4, [RAW_I32] = 4, [RAW_I64] = 8};
    return bytes[type];
}

bool raw_read_bytes(RawFile file, Range bytes, void *destination) {
    for (int64_t done_count = 0; done_count < bytes.count;) {
        errno = 0;
        ssize_t read_bytes = pread(file.descriptor, (char *)destination + done_count,
                                   (size_t)(bytes.count - done_count), bytes.first + done_count);
        if (read_bytes <= 0 && errno != EINTR)
            return false;
        done_count += max64(read_bytes, 0);
        record_heartbeat();
    }
    return true;
}

static int64_t get_block_value(const Block *block, RawType type, int64_t i) {
    switch (type) {
    case RAW_U8:
        return block->u8[i];
    case RAW_I8:
        return block->i8[i];
    case RAW_U16:
        return block->u16[i];
    case RAW_I16:
        return block->i16[i];
    case RAW_U32:
        return block->u32[i];
    case RAW_I32:
        return block->i32[i];
    default:
        return block->i64[i];
    }
}

bool raw_read(RawFile file, int64_t offset, RawType type, int64_t count, int64_t *values) {
    Block block;
    int64_t element_bytes = get_raw_type_bytes(type);
    for (int64_t done_count = 0; done_count < count; done_count += BLOCK_VALUE_COUNT) {
        int64_t chunk_count = min64(BLOCK_VALUE_COUNT, count - done_count);
        Range bytes = {offset + done_count * element_bytes, chunk_count * element_bytes};
        REQUIRE(bytes.count > 0);
        if (!raw_read_bytes(file, bytes, &block))
            return false;
        for (int64_t i = 0; i < chunk_count; i++)
            values[done_count + i] = get_block_value(&block, type, i);
    }
    return true;
}
