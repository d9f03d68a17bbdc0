/* The list of data files stored in a checkpoint, which lets a resume report the files that changed.
 * Each line has two digests and a path. Local; the caller frees returned strings. */
#pragma once

#include "data/corpus_record.h"
#include "data/dataset.h"

/* Hashes all tokens of a small corpus, and only samples of a large one. */
char *format_data_file_list(Dataset *const *datasets, int count);

/* Returns e.g. "a.h5 has changed, b.h5 is missing". Returns null if both records have the same
 * content in the same order, whatever the paths, or if previous->files is null. */
char *find_corpus_changes(const CorpusRecord *previous, const CorpusRecord *current);

/* Returns the path of the first of `files` whose content is also in `other_files`, or null. */
char *find_common_data_file(const char *files, const char *other_files);

typedef enum { FILE_UNLISTED, FILE_EDITED, FILE_LISTED, FILE_IN_ORDER } FileMatch;

/* Returns one match for each of `files`. FILE_LISTED: its content is in `listed_files`.
 * FILE_IN_ORDER: it also belongs to a consecutive run of them. FILE_EDITED: only its path is
 * listed. */
FileMatch *match_data_files(const char *listed_files, const char *files);
