#include "model/initialization.h"

#include "base/heap.h"
#include "base/heartbeat.h"
#include "base/random.h"
#include "kernels/kernels.h"

static void initialize_matrix(Device *device, const Parameter *parameter, uint64_t seed,
                              double standard_deviation) {
    constexpr int64_t CHUNK_ELEMENT_COUNT = 1 << 20;
    uint64_t key = random_key(seed, parameter->name);
    Range rows = parameter->shard_rows, cols = parameter->local_cols;
    int64_t chunk_row_count = min64(ceil_div(CHUNK_ELEMENT_COUNT, cols.count), rows.count);
    float *chunk = NEW(float, cols.count * chunk_row_count);
    for (int64_t first_row = 0; first_row < rows.count; first_row += chunk_row_count) {
        int64_t count = min64(chunk_row_count, rows.count - first_row);
        for (int64_t row = 0; row < count; row++) {
            uint64_t first =
                (uint64_t)((rows.first + first_row + row) * parameter->cols + cols.first);
            for (int64_t col = 0; col < cols.count; col++)
                chunk[row * cols.count + col] =
                    (float)standard_deviation * random_normal(key, first + (uint64_t)col);
        }
        device_write(device, slice_rows(parameter->master, first_row, count), chunk);
        record_heartbeat();
    }
    free(chunk);
}

void weights_initialize(Device *device, const ParameterTable *table, uint64_t seed,
                        double standard_deviation) {
    for (int i = 0; i < table->parameter_count; i++) {
        const Parameter *parameter = &table->parameters[i];
        if (parameter->dimensions == 1)
            fill_tensor(device, parameter->master, parameter->is_bias ? 0 : 1);
        else
            initialize_matrix(device, parameter, seed, standard_deviation);
    }
}
