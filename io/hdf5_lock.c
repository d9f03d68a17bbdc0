#include "io/hdf5_lock.h"

#include "base/error.h"

#include <pthread.h>

/* With a plain mutex, a thread that relocks immediately could starve the other. */
static struct {
    pthread_mutex_t mutex;
    pthread_cond_t ticket_advanced;
    int64_t next_ticket, current_ticket;
} ticket_lock = {.mutex = PTHREAD_MUTEX_INITIALIZER, .ticket_advanced = PTHREAD_COND_INITIALIZER};

static void advance_ticket([[maybe_unused]] void *resource) {
    REQUIRE(pthread_mutex_lock(&ticket_lock.mutex) == 0);
    ticket_lock.current_ticket++;
    REQUIRE(pthread_cond_broadcast(&ticket_lock.ticket_advanced) == 0);
    REQUIRE(pthread_mutex_unlock(&ticket_lock.mutex) == 0);
}

void hdf5_lock(void) {
    REQUIRE(pthread_mutex_lock(&ticket_lock.mutex) == 0);
    for (int64_t ticket = ticket_lock.next_ticket++; ticket != ticket_lock.current_ticket;)
        REQUIRE(pthread_cond_wait(&ticket_lock.ticket_advanced, &ticket_lock.mutex) == 0);
    REQUIRE(pthread_mutex_unlock(&ticket_lock.mutex) == 0);
    error_add_cleanup(advance_ticket, &ticket_lock);
}

void hdf5_unlock(void) {
    error_remove_cleanup(&ticket_lock);
    advance_ticket(&ticket_lock);
}

void hdf5_yield(void) {
    hdf5_unlock();
    hdf5_lock();
}
