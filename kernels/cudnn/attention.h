/* Attention as a cuDNN graph. cuDNN does not run these operations one by one: it recognises the
 * graph as attention and compiles a fused kernel, so their order and types are fixed.
 */
#pragma once

#include "kernels/cudnn/graph.h"
#include "kernels/cudnn/plans.h"

/* Its buffers are indexed by Staged, and its parameter is the scores' scale. */
Graph build_attention_graph(Library *library, Pass pass, VarlenShape shape, const Staging *staging);
