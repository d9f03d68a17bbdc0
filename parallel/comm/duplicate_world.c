#include "parallel/comm/duplicate_world.h"

#include "base/heap.h"
#include "parallel/comm/mpi_link.h"

World *duplicate_world(World *world) {
    World *duplicate = NEW(World, 1);
    duplicate->parent = world;
    duplicate->rank = world->rank;
    duplicate->size = world->size;
    duplicate->local_rank = world->local_rank;
    duplicate->local_size = world->local_size;
    if (world->link) {
        duplicate->link = NEW(WorldLink, 1);
        MPI_CHECK(MPI_Comm_dup(world->link->collectives, &duplicate->link->collectives));
    }
    return duplicate;
}

void free_duplicate_world(World *duplicate) {
    if (duplicate->link)
        MPI_CHECK(MPI_Comm_free(&duplicate->link->collectives));
    free(duplicate->link);
    free(duplicate);
}
