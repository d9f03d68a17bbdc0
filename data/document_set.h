/* A set of documents, identified by the hashes of their ids (data/document_scan.h). Local. */
#pragma once

#include <stdint.h>

/* Zeroed: empty. */
typedef struct {
    uint64_t *hashes; /* ascending and distinct after document_set_sort */
    int64_t count, capacity;
} DocumentSet;

/* The set must be sorted again before it is searched. */
void document_set_add(DocumentSet *set, uint64_t hash);
void document_set_sort(DocumentSet *set);

bool document_set_has(const DocumentSet *set, uint64_t hash);

/* Removes the members of `other`. */
void document_set_subtract(DocumentSet *set, const DocumentSet *other);

void document_set_free(DocumentSet *set);
