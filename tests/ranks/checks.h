/* Collective checks. A failure raises a runtime error, which ends the job. They run on the CPU, so
 * they access tensor data directly. */
#pragma once

#include "engine/engine.h"

/* `config` must set every key that `train` would resolve automatically. */
typedef struct {
    World *world;
    Device *device;
    Config config;
} Job;

/* Returns an engine with randomly initialized weights. Collective. */
Engine *start_engine(const Job *job);

void check_messages(Job job);
void check_collectives(Job job);
void check_huge_transfers(Job job);
void check_ulysses(Job job);
void check_heartbeat_prevents_timeout(Job job);

void check_lengths(Job job);
void check_chunks(Job job);
void check_norm(Job job);
void check_copies(Job job);

void check_frozen_parameters(Job job);
