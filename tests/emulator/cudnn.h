/* The mock of cuDNN's graph API: descriptors, and an interpreter of operation graphs. */
#pragma once

#include <cstring>
#include <cudnn_graph.h>
#include <map>
#include <vector>

namespace emulator {

struct Descriptor {
    cudnnBackendDescriptorType_t type;
    bool finalized = false;
    std::map<cudnnBackendAttributeName_t, std::vector<char>> attributes = {};

    bool has_attribute(cudnnBackendAttributeName_t name) const { return attributes.contains(name); }

    template <class T> std::vector<T> get_values(cudnnBackendAttributeName_t name) const {
        std::vector<T> values(has_attribute(name) ? attributes.at(name).size() / sizeof(T) : 0);
        if (!values.empty())
            memcpy(values.data(), attributes.at(name).data(), values.size() * sizeof(T));
        return values;
    }

    /* Zero if it was never set. */
    template <class T> T get_value(cudnnBackendAttributeName_t name) const {
        T value = {};
        if (has_attribute(name))
            memcpy(&value, attributes.at(name).data(), sizeof value);
        return value;
    }

    const Descriptor *get_descriptor(cudnnBackendAttributeName_t name) const {
        return get_value<const Descriptor *>(name);
    }
};

/* Every tensor of an operation graph, those that hold offsets and sizes too. */
std::vector<const Descriptor *> collect_tensors(const Descriptor &graph);

/* By the tensors' ids. Values that are passed from the host have been read already. */
struct Arguments {
    std::map<int64_t, char *> addresses;
    std::map<int64_t, float> constants;
};

/* Runs in stream order, with access to device memory. */
void run_graph(const Descriptor &graph, const Arguments &arguments);

} // namespace emulator
