#include "base/clock.h"

#include <time.h>

double get_monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void sleep_seconds(double seconds) {
    struct timespec remaining = {.tv_sec = (time_t)seconds};
    remaining.tv_nsec = (long)((seconds - (double)remaining.tv_sec) * 1e9);
    while (nanosleep(&remaining, &remaining) != 0 &&
           (remaining.tv_sec > 0 || remaining.tv_nsec > 0)) {
    }
}
