#include "model/activations.h"

#include "base/heap.h"

#include <string.h>

void activation_table_free(ActivationTable *table) {
    for (int i = 0; i < table->entry_count; i++)
        free(table->entries[i].shapes);
    free(table->entries);
}

static int find_or_add_entry(ActivationTable *table, const char *name, MemoryKind kind) {
    for (int i = 0; i < table->entry_count; i++)
        if (strcmp(table->entries[i].name, name) == 0)
            return i;
    table->entries = heap_resize(table->entries, table->entry_count + 1, sizeof(ActivationEntry));
    table->entries[table->entry_count] = (ActivationEntry){
        .name = name, .kind = kind, .shapes = NEW(Tensor, table->depth_count + 1)};
    return table->entry_count++;
}

/* In floating point, because the arena has not yet rejected a shape whose size overflows. */
static double count_bytes(Tensor shape) {
    return (double)shape.rows * (double)shape.cols * (double)get_dtype_bytes(shape.type);
}

static void grow_shape(Tensor *largest, Tensor shape) {
    if (count_bytes(shape) > count_bytes(*largest))
        *largest = shape;
}

Activation declare_activation(ActivationTable *table, const char *name, MemoryKind kind,
                              Tensor shape) {
    int index = find_or_add_entry(table, name, kind);
    ActivationEntry *entry = &table->entries[index];
    REQUIRE(entry->kind == kind);
    grow_shape(&entry->shapes[table->current_depth], shape);
    grow_shape(&entry->shapes[table->depth_count], shape);
    return (Activation){index, shape};
}

static bool is_saved(const ActivationEntry *entry) { return entry->kind == MEMORY_ACTIVATIONS; }

static Tensor allocate_buffer(const ActivationEntry *entry, Arena *arena, int64_t depth) {
    Tensor shape = entry->shapes[depth];
    return arena_allocate_tensor(arena, entry->kind, shape.type, shape.rows, shape.cols);
}

void allocate_shared_activations(ActivationTable *table, Arena *arena) {
    for (int i = 0; i < table->entry_count; i++) {
        ActivationEntry *entry = &table->entries[i];
        if (!is_saved(entry))
            entry->shared_buffer = allocate_buffer(entry, arena, table->depth_count);
    }
}

LayerActivations layer_activations_create(const ActivationTable *table) {
    return (LayerActivations){.buffers = NEW(Tensor, table->entry_count)};
}

void layer_activations_free(LayerActivations *activations) { free(activations->buffers); }

void allocate_layer_activations(LayerActivations *activations, const ActivationTable *table,
                                Arena *arena, int64_t depth) {
    int64_t offset = arena->used_bytes;
    for (int i = 0; i < table->entry_count; i++)
        if (is_saved(&table->entries[i]))
            activations->buffers[i] = allocate_buffer(&table->entries[i], arena, depth);
    activations->memory = make_tensor_view(arena->block ? arena->block + offset : nullptr, FP32,
                                           (arena->used_bytes - offset) / get_dtype_bytes(FP32), 1);
}

Tensor get_activation_buffer(const ActivationTable *table, const LayerActivations *saved,
                             Activation activation) {
    const ActivationEntry *entry = &table->entries[activation.index];
    Tensor buffer = is_saved(entry) ? saved->buffers[activation.index] : entry->shared_buffer;
    return reinterpret_tensor(buffer, activation.shape.type, activation.shape.rows,
                              activation.shape.cols);
}
