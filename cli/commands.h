/* The commands, and their parsed command line. Each returns the exit status. Collective. */
#pragma once

#include "parallel/comm/world.h"

typedef struct {
    const char *path; /* CONFIG, CHECKPOINT or DATASET */
    char **overrides;
    int override_count;
    int64_t rewind;         /* train; NO_REWIND if absent */
    const char *checkpoint; /* eval */
    bool json;              /* eval, inspect, plan */
    bool verify;            /* inspect */
    int64_t show_count;     /* inspect; 0 if absent */
    const char *prompt;     /* sample, with the three below */
    int64_t max_token_count, seed;
    double temperature;
    const char *output_directory, *dtype, *tokenizer; /* export, with the three below */
    int64_t max_length;                               /* 0 if absent */
    double shard_gb;
    bool force;
    int64_t rank_count; /* plan, with the two below; 0 if absent */
    const char *hardware;
    bool search;
} Arguments;

int run_train_command(World *world, const Arguments *arguments);
int run_eval_command(World *world, const Arguments *arguments);
int run_sample_command(World *world, const Arguments *arguments);
int run_inspect_command(World *world, const Arguments *arguments);
int run_plan_command(World *world, const Arguments *arguments);
int run_export_command(World *world, const Arguments *arguments);
