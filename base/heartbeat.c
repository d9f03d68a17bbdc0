#include "base/heartbeat.h"

#include <stdatomic.h>

static _Atomic int64_t heartbeat_count;

void record_heartbeat(void) {
    atomic_fetch_add_explicit(&heartbeat_count, 1, memory_order_relaxed);
}

int64_t get_heartbeat_count(void) {
    return atomic_load_explicit(&heartbeat_count, memory_order_relaxed);
}
