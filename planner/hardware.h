/* The hardware description of a plan: a built-in preset, or a YAML file that extends one. */
#pragma once

#include "options/config.h"
#include "parallel/comm/mesh.h"

/* Rates and *_share (fractions of peak) are per GPU or per core. Link rates are per rank and
 * direction. The names of the numeric members are the YAML keys. */
typedef struct {
    char *name;
    DeviceKind kind;
    double ranks_per_node, cores; /* per node; `cores` applies only to CPUs */
    double memory_gib, reserved_gib, host_memory_gib;
    double bf16_tflops, fp32_tflops, memory_gb_per_s, kernel_microseconds;
    double matmul_share, attention_forward_share, attention_backward_share;
    double node_gb_per_s, network_gb_per_s, host_gb_per_s, link_share, link_microseconds;
} Hardware;

/* `name` is a preset or a path. Null selects h100 if run.device is cuda, or is auto and a GPU is
 * found; otherwise cpu. */
Hardware hardware_load(const char *name, const Config *config);
void hardware_free(Hardware *hardware);

static inline double hardware_get_peak_flops(const Hardware *hardware, DType type) {
    return 1e12 * (type == BF16 ? hardware->bf16_tflops : hardware->fp32_tflops);
}

/* Each node has `ranks_per_node` consecutive ranks. */
static inline int hardware_get_node(const Hardware *hardware, int rank) {
    return rank / (int)hardware->ranks_per_node;
}

/* Peak bytes per second. */
static inline double hardware_get_link_rate(const Hardware *hardware, bool is_inter_node) {
    return 1e9 * (is_inter_node ? hardware->network_gb_per_s : hardware->node_gb_per_s);
}

/* The number of nodes that `group` spans. */
int hardware_count_nodes(const Hardware *hardware, const ProcessGroup *group);
