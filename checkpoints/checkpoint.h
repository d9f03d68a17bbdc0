/* Checkpoints: each rank's shards in its own HDF5 file, and an index that presents every tensor
 * unsharded. A save is atomic, and a checkpoint loads on any mesh. */
#pragma once

#include "base/file_set.h"
#include "data/corpus_record.h"
#include "data/loader.h"
#include "kernels/device.h"
#include "parallel/comm/world.h"
#include "parallel/parameters.h"

typedef struct {
    int64_t step;             /* completed steps */
    int64_t update_count;     /* optimizer steps: excludes skipped steps, includes train.carry */
    int64_t last_update_step; /* the step of the last update, or else the run's initial step */
    int64_t token_count;      /* trained on so far */
    LoaderState loader_state;
    uint64_t data_fingerprint;
} TrainState;

/* The tokenizer and the corpus of all training phases. */
typedef struct {
    const TokenizerRecord *tokenizer;
    const CorpusRecord *corpus;
} Provenance;

typedef struct {
    TrainState state;
    int64_t total_steps;           /* the schedule's length */
    int64_t non_finite_step_count; /* since the last update */
    bool is_finished;              /* the run's last step */
    bool keep_forever;             /* never pruned */
    char *config;                  /* YAML, as resolved */
    /* Used only when saving, on rank 0. Any pointer may be null. */
    const FileSet *hf_assets; /* of the Hugging Face model that the first phase started from */
    Provenance provenance;
} CheckpointInfo;

/* Saves the weights and optimizer states in `directory`; a non-finite value is a failure. After a
 * failure on any rank, `error` holds it on every rank, and the call may be repeated. With a null
 * `error`, a failure ends the job. Collective. */
void checkpoint_save(World *world, Device *device, const char *directory,
                     const CheckpointInfo *info, const ParameterTable *table, Error *error);

/* checkpoint_save in two phases, so that training continues during the second. checkpoint_copy is
 * local, and fills get_checkpoint_host_bytes of host memory. checkpoint_save_copy is collective,
 * and does not access the device. */
int64_t get_checkpoint_host_bytes(const ParameterTable *table);
void checkpoint_copy(Device *device, float *destination, const ParameterTable *table);
void checkpoint_save_copy(World *world, const float *source, const char *directory,
                          const CheckpointInfo *info, const ParameterTable *table, Error *error);

/* checkpoint_copy for a second thread, while the first runs kernels that only read the state. It
 * waits for `state_ready`, and not for the rest of the compute stream. */
void checkpoint_copy_concurrently(Device *device, float *destination, const ParameterTable *table,
                                  Event state_ready);

/* Estimated sizes on disk: the metadata size is rounded up. */
typedef struct {
    int64_t total_bytes, max_file_bytes;
} CheckpointSize;

/* Collective. */
CheckpointSize estimate_checkpoint_size(World *world, const CheckpointInfo *info,
                                        const ParameterTable *table);

/* Whether `directory` is absent or was written by save_gradient_dump. Local. */
bool can_replace_gradient_dump(const char *directory);

/* Saves the gradients in `directory`, replacing a previous dump. `error` is as for checkpoint_save.
 * Collective. */
void save_gradient_dump(World *world, Device *device, const char *directory,
                        const ParameterTable *table, Error *error);

/* All functions below are local. The next three let the caller fall back to another checkpoint:
 * they return null, or a corruption error that names the file and that the caller frees. A system
 * error while reading is not corruption, and raises an input error immediately. */

/* Checks only the index. */
char *checkpoint_find_index_corruption(const char *directory);

/* Loads the local shard of every weight, and with `loads_optimizer` of its optimizer states.
 * Verifies all data that it reads from rank files. Some rank must have checked the index, as
 * checkpoint_read_info does. */
[[nodiscard]] char *load_checkpoint(Device *device, const char *directory,
                                    const ParameterTable *table, bool loads_optimizer);

/* Verifies every byte of the files whose rank % `part_count` is `part_index`. Some rank must have
 * checked the index. */
[[nodiscard]] char *checkpoint_verify(const char *directory, int part_index, int part_count,
                                      bool requires_finite_values);

/* Raises `corruption_error` as an input error. The functions below call it on any corruption. */
[[noreturn]] void reject_corrupt_checkpoint(const char *corruption_error);

/* Does not read `hf_assets` or `provenance`. */
CheckpointInfo checkpoint_read_info(const char *directory);
void checkpoint_info_free(CheckpointInfo *info);

[[nodiscard]] FileSet checkpoint_read_hf_assets(const char *directory);

/* `label` is data.tokenizer in the checkpoint's config, and may be null. A checkpoint of release
 * 1.0 stores no record, so its HF assets become the record's files. */
[[nodiscard]] TokenizerRecord checkpoint_read_tokenizer(const char *directory, const char *label);

/* Without `reads_documents`, only the rules and the files. */
[[nodiscard]] CorpusRecord checkpoint_read_corpus(const char *directory, bool reads_documents);

/* The unsharded shape of a model tensor. A vector is (rows, 1). */
typedef struct {
    char name[NAME_BYTES];
    int dimension_count;
    int64_t rows, cols;
} TensorShape;

/* In the model's order. The caller frees them. */
TensorShape *checkpoint_read_shapes(const char *directory, int64_t *count);

/* Reads full rows of model tensors into host memory, and verifies their checksums. */
typedef struct CheckpointReader CheckpointReader;
CheckpointReader *checkpoint_open(const char *directory);
void checkpoint_read(CheckpointReader *reader, float *destination, const TensorShape *shape,
                     Range rows);
void checkpoint_close(CheckpointReader *reader);

/* "HDF5 1.10.8". The caller frees it. */
char *get_hdf5_version(void);
