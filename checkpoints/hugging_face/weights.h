/* Imports a Hugging Face directory's weights into a job, and exports a checkpoint as one. Local. */
#pragma once

#include "checkpoints/checkpoint.h"
#include "checkpoints/hugging_face/model_type.h"
#include "checkpoints/hugging_face/number_format.h"

/* Loads this rank's shard of every master weight, and reads no other values. Rejects a `directory`
 * whose tensors differ from those of `table`. */
void hf_import(Device *device, const char *directory, const ParameterTable *table);

typedef struct {
    const char *checkpoint, *output_directory;
    const HfType *type;
    NumberFormat format;
    int64_t shard_bytes;      /* a larger tensor gets a separate shard */
    const FileSet *hf_assets; /* written beside the weights */
    bool force;
} HfExportOptions;

/* Creates `output_directory`. With `force` it may exist: its model is replaced, and other files are
 * kept. Returns the total size of the tensors in bytes. */
int64_t hf_export(const HfExportOptions *options);
