/* Checks a job's data against its model's tokenizer, and builds the record that its checkpoints
 * store. Tokenizers are compared by content, and by label only if there is no content. */
#pragma once

#include "train/start/checkpoint_source.h"
#include "train/start/sources.h"

typedef struct {
    bool is_resume;   /* `weights` is this run's own checkpoint */
    bool can_replace; /* data.tokenizer may redefine the model's token ids */
} TokenizerPolicy;

/* On rank 0, the record of `weights` after training on `sources`; zeroed on other ranks. `config`
 * is resolved, and `weights` is zeroed for a new model. Collective. */
[[nodiscard]] TokenizerRecord resolve_run_tokenizer(World *world, const Config *config,
                                                    const DataSources *sources,
                                                    const CheckpointSource *weights,
                                                    TokenizerPolicy policy);

/* Rejects files of `sources` whose tokenizers or chat templates differ from each other. Local. */
void check_data_tokenizer(const Config *config, const DataSources *sources);

/* If `record` has only a label, adds the files of the tokenizer with that name, if any. Local. */
void resolve_tokenizer_label(TokenizerRecord *record);
