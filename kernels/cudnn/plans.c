#include "kernels/cudnn/plans.h"

#include "base/heap.h"
#include "base/heartbeat.h"
#include "base/strings.h"
#include "kernels/cudnn/attention.h"

#include <string.h>

constexpr int MAX_ENGINES = 8;

typedef struct {
    Graph graph;
    Descriptor descriptor;
} Plan;

struct Cudnn {
    Library library;
    cudnnHandle_t handle;         /* for a real GPU, or null */
    Descriptor device_properties; /* for a described one, or null */
    Plan plans[PASS_COUNT][VARLEN_SHAPE_COUNT];
};

static void set_target(Cudnn *cudnn, CudnnTarget target) {
    Library *library = &cudnn->library;
    if (target.device_json) {
        cudnn->device_properties = descriptor_create(library, CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
        descriptor_set(library, cudnn->device_properties, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                       CUDNN_TYPE_CHAR, (int64_t)strlen(target.device_json), target.device_json);
        descriptor_finalize(library, cudnn->device_properties);
        return;
    }
    cudnnHandle_t handle = nullptr;
    if (!library->error)
        library_check_status(library, library->create_handle(&handle), "start");
    if (library->error)
        return;
    cudnn->handle = handle;
    library_check_status(library, library->set_stream(handle, (cudaStream_t)target.stream),
                         "set the stream");
}

static void set_handle(Cudnn *cudnn, Descriptor descriptor, cudnnBackendAttributeName_t name) {
    if (cudnn->handle)
        descriptor_set(&cudnn->library, descriptor, name, CUDNN_TYPE_HANDLE, 1, &cudnn->handle);
}

/* The engines that cuDNN's heuristic returns, best first. Returns their count. */
static int64_t query_engines(Cudnn *cudnn, Descriptor engines[MAX_ENGINES], const Graph *graph) {
    Library *library = &cudnn->library;
    Descriptor operations = descriptor_create(library, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    descriptor_set(library, operations, CUDNN_ATTR_OPERATIONGRAPH_OPS,
                   CUDNN_TYPE_BACKEND_DESCRIPTOR, graph->operation_count, graph->operations);
    set_handle(cudnn, operations, CUDNN_ATTR_OPERATIONGRAPH_HANDLE);
    descriptor_finalize(library, operations);

    cudnnBackendHeurMode_t mode = CUDNN_HEUR_MODE_A;
    Descriptor heuristic = descriptor_create(library, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    descriptor_link(library, heuristic, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, operations);
    descriptor_link(library, heuristic, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, cudnn->device_properties);
    descriptor_set(library, heuristic, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode);
    descriptor_finalize(library, heuristic);

    for (int i = 0; i < MAX_ENGINES; i++)
        engines[i] = descriptor_create(library, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    return min64(MAX_ENGINES, descriptor_get(library, heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                             CUDNN_TYPE_BACKEND_DESCRIPTOR, MAX_ENGINES, engines));
}

static Descriptor compile_plan(Cudnn *cudnn, Descriptor engine, int64_t workspace_capacity) {
    Library *library = &cudnn->library;
    Descriptor plan = descriptor_create(library, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    descriptor_link(library, plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine);
    descriptor_link(library, plan, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, cudnn->device_properties);
    set_handle(cudnn, plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE);
    if (!library->error)
        library_check_status(library, library->finalize(plan), "compile a plan");
    int64_t bytes = 0;
    descriptor_get(library, plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
                   &bytes);
    if (bytes > workspace_capacity)
        library_set_error(library, "%s requires a workspace of %s, but %s is reserved",
                          library->name, format_bytes(bytes).text,
                          format_bytes(workspace_capacity).text);
    record_heartbeat();
    return plan;
}

/* An engine may still fail to compile. Only the last engine's error is kept. */
static Plan make_plan(Cudnn *cudnn, Pass pass, VarlenShape shape, const Staging *staging) {
    Library *library = &cudnn->library;
    Plan plan = {.graph = build_attention_graph(library, pass, shape, staging)};
    Descriptor engines[MAX_ENGINES];
    int64_t count = query_engines(cudnn, engines, &plan.graph);
    if (count == 0)
        library_set_error(library, "%s has no kernel for this attention", library->name);
    for (int64_t i = 0; i < count && (i == 0 || library->error); i++) {
        free(library->error);
        library->error = nullptr;
        plan.descriptor =
            compile_plan(cudnn, engines[i], get_tensor_bytes(staging->tensors[STAGED_WORKSPACE]));
    }
    return plan;
}

Cudnn *cudnn_open(CudnnTarget target, const Staging *staging) {
    Cudnn *cudnn = NEW(Cudnn, 1);
    cudnn->library = library_open();
    set_target(cudnn, target);
    for (Pass pass = 0; pass < PASS_COUNT; pass++)
        for (int i = 0; i < VARLEN_SHAPE_COUNT; i++)
            cudnn->plans[pass][i] =
                make_plan(cudnn, pass, get_varlen_shape(staging->rows, i), staging);
    return cudnn;
}

void cudnn_close(Cudnn *cudnn) {
    if (!cudnn)
        return;
    Library *library = &cudnn->library;
    bool had_no_error = !library->error;
    descriptors_destroy(library, 0);
    if (cudnn->handle)
        library_check_status(library, library->destroy_handle(cudnn->handle), "stop");
    if (had_no_error && library->error)
        warn("%s", library->error);
    library_close(library);
    free(cudnn);
}

const char *cudnn_get_error(const Cudnn *cudnn) { return cudnn->library.error; }

void cudnn_run_attention(Cudnn *cudnn, Pass pass, int shape, const Staging *staging, float scale) {
    Library *library = &cudnn->library;
    Plan *plan = &cudnn->plans[pass][shape];
    graph_set_parameter(&plan->graph, scale);
    int count = plan->graph.binding_count;
    int64_t ids[MAX_BINDINGS], keep_count = library->descriptor_count;
    void *addresses[MAX_BINDINGS];
    for (int i = 0; i < count; i++) {
        Binding *binding = &plan->graph.bindings[i];
        ids[i] = binding->id;
        addresses[i] = binding->buffer == NO_BUFFER ? &binding->constant
                                                    : staging->tensors[binding->buffer].data;
    }
    Descriptor variant_pack = descriptor_create(library, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    descriptor_set(library, variant_pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64,
                   count, ids);
    descriptor_set(library, variant_pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                   CUDNN_TYPE_VOID_PTR, count, addresses);
    descriptor_set(library, variant_pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1,
                   &staging->tensors[STAGED_WORKSPACE].data);
    descriptor_finalize(library, variant_pack);
    if (!library->error)
        library_check_status(
            library, library->execute(cudnn->handle, plan->descriptor, variant_pack), "run a plan");
    descriptors_destroy(library, keep_count);
}

char *cudnn_get_version(void) {
    Library library = library_open();
    char *text = duplicate_string(library.error ? library.error : library.name);
    library_close(&library);
    return text;
}
