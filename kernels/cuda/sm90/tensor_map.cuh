/* TMA's descriptions of tensors in global memory. */
#pragma once

#include "kernels/cuda/cuda.cuh"

#include <cuda.h>

/* A tensor of rank 3: the columns and rows of `matrix`, and layer_count such matrices that start
 * layer_stride elements apart. Rows and layers are 16-byte aligned, and layers may overlap. */
struct LayeredMatrix {
    Tensor matrix;
    int64_t layer_count, layer_stride;
};

/* A box is 128 bytes x box_rows x box_layers, and in shared memory it is a SharedTile whose panels
 * are the layers. If the driver rejects it during the start-up check, that sets tensor_map_status,
 * and launch_persistent then launches nothing. */
CUtensorMap make_tensor_map(Device *device, LayeredMatrix tensor, int box_rows, int box_layers);

/* Makes each 128 bytes of columns a layer, so that one box holds box_rows of one head. */
CUtensorMap make_head_map(Device *device, Tensor heads, int64_t head_dim, int box_rows);
