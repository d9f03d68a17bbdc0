/* A job's settings. One table of options (options.c) drives the parser, the overrides, --help, the
 * saved config and the reference page. A number with no default is 0 unless it is set. */
#pragma once

#include "base/string_list.h"
#include "data/loader.h"
#include "data/split.h"
#include "model/config.h"
#include "model/options.h"
#include "optimizer/config.h"
#include "parallel/comm/transport.h"
#include "parallel/context/choices.h"

typedef enum { PRECISION_AUTO, PRECISION_FP32, PRECISION_BF16 } Precision;
constexpr int CARRY_OPTIMIZER = 1;
constexpr int CARRY_STEP = 2;
constexpr int CARRY_DATA = 4;
constexpr int MAX_OPTIONS = 128;

/* One dataset. Plain paths are one group, with neither a name nor a weight. */
typedef struct {
    StringList paths;
    char *name;    /* of a set in data.valid, or null */
    double weight; /* of a source in data.train, or 0 */
} PathGroup;

typedef struct {
    PathGroup *items;
    int count;
} PathGroups;

typedef struct {
    int64_t *items;
    int count;
} IntegerList;

typedef struct {
    int64_t tp, cp, pp;
    int64_t dp; /* 0 is auto */
    int64_t ep, replicas, ulysses_ranks, virtual_stages;
    Sharding shard;
    ContextParallelMethod cp_method;
    LayoutKind cp_layout;
    TransportKind transport;
} ParallelConfig;

typedef struct {
    struct {
        char *from;
        ModelConfig shape;
        int64_t max_length;
        double init_std;
    } model;
    struct {
        PathGroups train, valid;
        double valid_fraction;
        int64_t valid_rows, seq_len;
        char *tokenizer;
        Packing packing;
        OverlongPolicy overlong;
        OverlapPolicy valid_overlap;
        bool shuffle, document_mask;
        IntegerList skip_steps;
    } data;
    struct {
        int64_t steps, epochs, rows, micro_rows, seed;
        Precision precision;
        unsigned carry;
    } train;
    OptimizerConfig optimizer;
    ParallelConfig parallel;
    struct {
        Recompute recompute;
        bool offload;
    } memory;
    struct {
        bool save;
        int64_t every, keep, keep_every;
        double every_minutes, retry_seconds;
    } checkpoint;
    struct {
        char *dir;
        DeviceKind device;
        int64_t threads; /* 0 is auto */
        bool deterministic, hopper_kernels, cudnn, dump_gradients, trace;
        int64_t valid_every, stop_at;
        double max_minutes, timeout;
        StringList allow_changes;
    } run;
    char *source;                  /* the config's path or name, for messages */
    bool is_explicit[MAX_OPTIONS]; /* indexed like OPTIONS: set by the user */
} Config;

/* Loads the file at `path`, the files that it extends, and `key=value` overrides. Validates each
 * value separately; config_resolve checks the keys against each other. Local. */
Config config_load(const char *path, char *const *overrides, int override_count);

/* Whether `overrides` set `key` to a non-null value, directly or within a map. */
bool do_overrides_set_key(char *const *overrides, int override_count, const char *key);

/* Parses YAML, such as the output of format_config. `source` names it in messages. */
Config config_parse(const char *text, const char *source);

/* Returns every key, as YAML that loads as the same config. The caller frees it. */
char *format_config(const Config *config);

void config_free(Config *config);

/* Whether data.skip_steps contains `step`. */
bool is_step_skipped(const Config *config, int64_t step);
