#include "planner/hardware.h"

#include "base/strings.h"
#include "engine/rank_device.h"
#include "kernels/cpu/cpu.h"
#include "options/text_parse.h"
#include "options/yaml_tree.h"

#include <errno.h>
#include <math.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

constexpr int MAX_RANKS_PER_NODE = 1 << 20;
constexpr int ON_CPU = 1 << DEVICE_CPU;
constexpr int ON_GPU = 1 << DEVICE_CUDA;
constexpr int ON_BOTH = ON_CPU | ON_GPU;

typedef struct {
    const char *name;
    size_t offset;
    int kinds; /* bit mask of the DeviceKinds that have this key */
    double min, max;
    bool is_integer;
} HardwareKey;

#define KEY(member, ...) {#member, offsetof(Hardware, member), __VA_ARGS__}

static const HardwareKey KEYS[] = {
    KEY(ranks_per_node, ON_BOTH, 1, MAX_RANKS_PER_NODE, true),
    KEY(cores, ON_CPU, 1, 4096, true),
    KEY(memory_gib, ON_GPU, 1e-6, 1e6, false),
    KEY(reserved_gib, ON_GPU, 0, 1e6, false),
    KEY(host_memory_gib, ON_BOTH, 1e-6, 1e6, false),
    KEY(bf16_tflops, ON_BOTH, 1e-6, 1e6, false),
    KEY(fp32_tflops, ON_BOTH, 1e-6, 1e6, false),
    KEY(memory_gb_per_s, ON_BOTH, 1e-6, 1e6, false),
    KEY(kernel_microseconds, ON_BOTH, 0, 1e6, false),
    KEY(matmul_share, ON_BOTH, 1e-6, 1, false),
    KEY(attention_forward_share, ON_BOTH, 1e-6, 1, false),
    KEY(attention_backward_share, ON_BOTH, 1e-6, 1, false),
    KEY(node_gb_per_s, ON_BOTH, 1e-6, 1e6, false),
    KEY(network_gb_per_s, ON_BOTH, 1e-6, 1e6, false),
    KEY(host_gb_per_s, ON_BOTH, 1e-6, 1e6, false),
    KEY(link_share, ON_BOTH, 1e-6, 1, false),
    KEY(link_microseconds, ON_BOTH, 0, 1e6, false),
};

/* docs/planning.md has the sources, and says which of these numbers are assumed. */
#define GPU_NODE                                                                                   \
    .kind = DEVICE_CUDA, .ranks_per_node = 8, .reserved_gib = 4, .host_memory_gib = 2048,          \
    .kernel_microseconds = 3, .matmul_share = 0.7, .link_share = 0.8, .link_microseconds = 10
#define RATES(bf16, fp32, memory)                                                                  \
    .bf16_tflops = (bf16), .fp32_tflops = (fp32), .memory_gb_per_s = (memory)
#define ATTENTION(forward, backward)                                                               \
    .attention_forward_share = (forward), .attention_backward_share = (backward)
#define LINKS(node, network, host)                                                                 \
    .node_gb_per_s = (node), .network_gb_per_s = (network), .host_gb_per_s = (host)

static const Hardware GPU_PRESETS[] = {
    {"a100", GPU_NODE, .memory_gib = 80, RATES(312, 19.5, 2039), ATTENTION(0.55, 0.5),
     LINKS(300, 25, 32)},
    {"h100", GPU_NODE, .memory_gib = 80, RATES(989, 67, 3350), ATTENTION(0.37, 0.33),
     LINKS(450, 50, 64)},
    {"h200", GPU_NODE, .memory_gib = 141, RATES(989, 67, 4800), ATTENTION(0.37, 0.33),
     LINKS(450, 50, 64)},
    {"b200", GPU_NODE, .memory_gib = 180, RATES(2250, 75, 8000), ATTENTION(0.2, 0.18),
     LINKS(900, 50, 64)},
};

#define PRESET_NAMES "a100, h100, h200, b200 or cpu"

/* Opens the device that a single-rank job would use on this machine, with all cores. */
static Device *open_local_device(const Config *config, DeviceKind kind) {
    Config local_config = *config;
    local_config.run.device = kind;
    local_config.run.threads = 0;
    return open_rank_device(&(World){.size = 1, .local_size = 1}, &local_config);
}

static Hardware detect_local_cpu(const Config *config) {
    Device *device = open_local_device(config, DEVICE_CPU);
    double cores = ((const Cpu *)device->state)->thread_count,
           fp32_tflops = device->fp32_flops / cores / 1e12;
    double memory_bytes = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    Hardware cpu = {.name = "cpu",
                    .kind = DEVICE_CPU,
                    .ranks_per_node = MAX_RANKS_PER_NODE, /* so that any job is on one node */
                    .cores = cores,
                    .host_memory_gib = memory_bytes / 0x1p30,
                    RATES(device->has_fast_bf16 ? 2 * fp32_tflops : fp32_tflops, fp32_tflops, 10),
                    .kernel_microseconds = 3,
                    .matmul_share = 0.7,
                    ATTENTION(0.7, 0.7),
                    LINKS(3, 3, 10),
                    .link_share = 1,
                    .link_microseconds = 100};
    device_close(device);
    return cpu;
}

/* The result's `name` is null if there is no such preset. */
static Hardware find_preset(const char *name, const Config *config) {
    for (int i = 0; i < COUNT_OF(GPU_PRESETS); i++)
        if (strcasecmp(name, GPU_PRESETS[i].name) == 0)
            return GPU_PRESETS[i];
    return strcasecmp(name, "cpu") == 0 ? detect_local_cpu(config) : (Hardware){};
}

static const YamlNode *parse_hardware_file(NodePool *pool, const char *path) {
    const YamlNode *root = parse_yaml_file(pool, path);
    if (!root)
        raise_input_error("--hardware takes " PRESET_NAMES ", or a file; cannot read %s: %s", path,
                          strerror(errno));
    if (root->kind != NODE_MAP)
        raise_input_error(
            "%s is not a hardware file, which is a short YAML map such as `extends: h100`", path);
    for (int i = 0; i < root->count; i += 2) {
        const YamlNode *name = root->items[i];
        if (name->kind != NODE_SCALAR || root->items[i + 1]->kind != NODE_SCALAR)
            raise_input_error("%s: each line of a hardware file is a key with one value",
                              name->location);
        for (int j = 0; j < i; j += 2)
            if (strcmp(root->items[j]->text, name->text) == 0)
                raise_input_error("%s: repeated key \"%s\"", name->location, name->text);
    }
    return root;
}

static const HardwareKey *find_key(const YamlNode *name) {
    for (const HardwareKey *key = KEYS; key < KEYS + COUNT_OF(KEYS); key++)
        if (strcmp(name->text, key->name) == 0)
            return key;
    const char *closest_name = "extends";
    char *key_names = nullptr;
    for (const HardwareKey *key = KEYS; key < KEYS + COUNT_OF(KEYS); key++) {
        append_string(&key_names, ", %s", key->name);
        if (compute_edit_distance(name->text, key->name) <
            compute_edit_distance(name->text, closest_name))
            closest_name = key->name;
    }
    if (compute_edit_distance(name->text, closest_name) < NO_MATCH_DISTANCE)
        raise_input_error("%s: unknown key \"%s\"; did you mean \"%s\"?", name->location,
                          name->text, closest_name);
    raise_input_error("%s: unknown key \"%s\"; the keys are extends%s", name->location, name->text,
                      key_names);
}

static void set_key(Hardware *hardware, const YamlNode *name, const YamlNode *value) {
    const HardwareKey *key = find_key(name);
    if (!(key->kinds & 1 << hardware->kind))
        raise_input_error("%s: %s has no effect on hardware that extends %s", name->location,
                          key->name, hardware->name);
    double *field = (double *)((char *)hardware + key->offset);
    if (!parse_number(value->text, field) || *field < key->min || *field > key->max ||
        (key->is_integer && *field != floor(*field)))
        raise_input_error("%s: %s must be %s from %.7g to %.7g, not \"%s\"", value->location,
                          key->name, key->is_integer ? "an integer" : "a number", key->min,
                          key->max, value->text);
}

static Hardware read_hardware_file(const char *path, const Config *config) {
    NodePool pool = {};
    const YamlNode *root = parse_hardware_file(&pool, path), *base = node_lookup(root, "extends");
    /* Validate keys first, so that a mistyped `extends` is reported as an unknown key. */
    for (int i = 0; i < root->count; i += 2)
        if (strcmp(root->items[i]->text, "extends") != 0)
            find_key(root->items[i]);
    Hardware hardware = base ? find_preset(base->text, config) : (Hardware){};
    if (!hardware.name)
        raise_input_error("%s: `extends` must name the hardware to start from: " PRESET_NAMES,
                          base ? base->location : path);
    for (int i = 0; i < root->count; i += 2)
        if (strcmp(root->items[i]->text, "extends") != 0)
            set_key(&hardware, root->items[i], root->items[i + 1]);
    node_pool_free(&pool);
    return hardware;
}

static const char *choose_default_preset(const Config *config) {
    if (config->run.device != DEVICE_AUTO)
        return config->run.device == DEVICE_CUDA ? "h100" : "cpu";
    Device *device = open_local_device(config, DEVICE_AUTO);
    bool has_gpu = device->kind == DEVICE_CUDA;
    device_close(device);
    return has_gpu ? "h100" : "cpu";
}

Hardware hardware_load(const char *name, const Config *config) {
    name = name ? name : choose_default_preset(config);
    Hardware hardware = find_preset(name, config);
    if (hardware.name)
        name = hardware.name;
    else
        hardware = read_hardware_file(name, config);
    hardware.name = duplicate_string(name);
    if (config->run.device != DEVICE_AUTO && config->run.device != hardware.kind)
        warn("this plan is for %s, but run.device is %s", name,
             config->run.device == DEVICE_CUDA ? "cuda" : "cpu");
    return hardware;
}

void hardware_free(Hardware *hardware) { free(hardware->name); }

int hardware_count_nodes(const Hardware *hardware, const ProcessGroup *group) {
    int node_count = 1;
    for (int i = 1; i < group->size; i++)
        node_count += hardware_get_node(hardware, group->ranks[i]) !=
                      hardware_get_node(hardware, group->ranks[i - 1]);
    return node_count;
}
