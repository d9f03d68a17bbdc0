/* Adapts a tokenizer's files to the model that they are exported with, so that transformers
 * tokenises as `prepare` did and stops where training did. Local. */
#pragma once

#include "checkpoints/hugging_face/config.h"
#include "data/tokenizer_record.h"

/* Every file of an export but the weights. */
[[nodiscard]] FileSet make_export_files(const HfModel *model, const HfType *type,
                                        NumberFormat format, const TokenizerRecord *tokenizer);
