/* The table of the buffers that layers declare. Declarations with equal names share one buffer,
 * as large as the largest of them. A buffer of kind MEMORY_ACTIVATIONS is saved for the backward
 * pass, so it exists once per layer and micro-batch; any other exists once. All local. */
#pragma once

#include "base/arena.h"

/* The result of a declaration. */
typedef struct {
    int index;    /* into ActivationTable.entries */
    Tensor shape; /* its `data` is null */
} Activation;

typedef struct {
    const char *name;
    MemoryKind kind;
    Tensor *shapes;       /* the largest declared at each depth, and then at any depth */
    Tensor shared_buffer; /* unless it is saved */
} ActivationEntry;

/* A layer's depth is its index in its stage. A micro-batch's saved buffers serve any of the rank's
 * stages, so they are sized by depth. */
typedef struct {
    ActivationEntry *entries;
    int entry_count;
    int64_t depth_count;
    int64_t current_depth; /* of the layer that is declaring */
} ActivationTable;

void activation_table_free(ActivationTable *table);

/* `name` must outlive the table. */
Activation declare_activation(ActivationTable *table, const char *name, MemoryKind kind,
                              Tensor shape);

static inline Tensor make_shape(DType type, int64_t row_count, int64_t column_count) {
    return make_tensor_view(nullptr, type, row_count, column_count);
}

/* The kind of a buffer that is either saved, or recomputed in memory that all layers share. */
static inline MemoryKind select_memory_kind(bool is_saved) {
    return is_saved ? MEMORY_ACTIVATIONS : MEMORY_SCRATCH;
}

void allocate_shared_activations(ActivationTable *table, Arena *arena);

/* What one layer saves for one micro-batch. */
typedef struct {
    Tensor *buffers; /* indexed like ActivationTable.entries */
    Tensor memory;   /* all of them as one contiguous tensor, for offloading */
} LayerActivations;

LayerActivations layer_activations_create(const ActivationTable *table);
void layer_activations_free(LayerActivations *activations);

/* For the layers at `depth`; table->depth_count means any depth. */
void allocate_layer_activations(LayerActivations *activations, const ActivationTable *table,
                                Arena *arena, int64_t depth);

/* Returns the buffer in its declared shape. `saved` is read only if the activation is saved. */
Tensor get_activation_buffer(const ActivationTable *table, const LayerActivations *saved,
                             Activation activation);
