#include "tests/emulator/memory.h"

#include "tests/emulator/grid.h"
#include "tests/emulator/report.h"
#include "tests/emulator/settings.h"

#include <algorithm>
#include <csignal>
#include <cstring>
#include <sys/mman.h>
#include <unistd.h>
#include <vector>

namespace emulator {
namespace {

constexpr size_t ALIGNMENT = 256;
constexpr size_t GUARD_BYTES = 1 << 20;
constexpr size_t POISON_FILE_BYTES = 1 << 20;
constexpr int READ_WRITE = PROT_READ | PROT_WRITE;

/* Reads as NaN, like POISON, but differs from it, so that a copy of POISON is detected. */
constexpr char REDZONE_PATTERN[] = {'\xf5', '\xff'};

/* Layout: guard pages, `pages`, guard pages. The redzones are the unused bytes of `pages` before
 * `start` and after end(). */
struct Allocation {
    Space space;
    char *pages;
    size_t page_bytes;
    char *start;
    size_t bytes;

    char *end() const { return start + bytes; }
    bool contains_with_guards(const void *address) const {
        return address >= pages - GUARD_BYTES && address < pages + page_bytes + GUARD_BYTES;
    }
    template <class Visit> void for_each_redzone_byte(Visit visit) const {
        for (char *byte = std::max(pages, start - ALIGNMENT); byte < start; byte++)
            visit(*byte, REDZONE_PATTERN[(byte - pages) % 2]);
        for (char *byte = end(); byte < pages + page_bytes; byte++)
            visit(*byte, REDZONE_PATTERN[(byte - pages) % 2]);
    }
};

std::vector<Allocation> &allocations = *new std::vector<Allocation>;
int protection_key = -1;
int poison_file = -1;
int access_depth;
struct sigaction previous_handler;

const char *get_space_name(Space space) {
    return space == Space::DEVICE ? "device" : space == Space::SHARED ? "shared" : "pinned";
}

size_t round_up(size_t bytes, size_t alignment) {
    return (bytes + alignment - 1) / alignment * alignment;
}

void check_system_call(bool succeeded, const char *call) {
    if (!succeeded)
        report_fatal_error("%s failed: %s", call, strerror(errno));
}

const Allocation *find_allocation(const void *address) {
    for (const Allocation &allocation : allocations)
        if (allocation.contains_with_guards(address))
            return &allocation;
    return nullptr;
}

[[noreturn]] void fail_out_of_bounds(const Allocation &allocation, const char *description,
                                     const char *address) {
    report_fatal_error("%s out of bounds, at byte %td of %zu bytes of %s memory", description,
                       address - allocation.start, allocation.bytes,
                       get_space_name(allocation.space));
}

void on_segmentation_fault(int, siginfo_t *info, void *) {
    const char *address = static_cast<const char *>(info->si_addr);
    const Allocation *allocation = find_allocation(address);
    if (allocation && address >= allocation->start && address < allocation->end())
        report_fatal_error("host code accessed device memory, at byte %td of %zu",
                           address - allocation->start, allocation->bytes);
    if (allocation)
        fail_out_of_bounds(*allocation, "an access", address);
    if (!format_grid_position().empty())
        report_fatal_error("an access to %p, which is in no allocation", info->si_addr);
    sigaction(SIGSEGV, &previous_handler,
              nullptr); /* the instruction faults again, into that handler */
}

void initialize_memory() {
    if (get_settings().protection_keys)
        protection_key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
    poison_file = memfd_create("poison", MFD_CLOEXEC);
    check_system_call(poison_file >= 0, "memfd_create");
    std::vector<char> poison(POISON_FILE_BYTES / 16, static_cast<char>(POISON));
    for (size_t offset = 0; offset < POISON_FILE_BYTES; offset += poison.size())
        check_system_call(write(poison_file, poison.data(), poison.size()) > 0, "write");
}

/* Done at every allocation, because MPI and cmocka install handlers of their own at any time. */
void install_handler() {
    struct sigaction handler = {}, replaced;
    handler.sa_sigaction = on_segmentation_fault;
    handler.sa_flags = SA_SIGINFO;
    check_system_call(!sigaction(SIGSEGV, &handler, &replaced), "sigaction");
    if (replaced.sa_sigaction != on_segmentation_fault)
        previous_handler = replaced;
}

/* Copy-on-write mappings of one file, so that a page uses no memory until it is written. */
char *map_poison(size_t bytes) {
    void *mapping = mmap(nullptr, bytes + 2 * GUARD_BYTES, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    check_system_call(mapping != MAP_FAILED, "mmap");
    char *pages = static_cast<char *>(mapping) + GUARD_BYTES;
    for (size_t offset = 0; offset < bytes; offset += POISON_FILE_BYTES)
        check_system_call(mmap(pages + offset, std::min(POISON_FILE_BYTES, bytes - offset),
                               READ_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, poison_file,
                               0) != MAP_FAILED,
                          "mmap");
    return pages;
}

void set_protection(const Allocation &allocation, int protection) {
    if (allocation.space == Space::DEVICE)
        check_system_call(
            !pkey_mprotect(allocation.pages, allocation.page_bytes, protection, protection_key),
            "mprotect");
}

/* A protection key grants one thread access, with no system call. mprotect grants it to all. */
void set_access(bool is_enabled) {
    if (protection_key >= 0)
        check_system_call(!pkey_set(protection_key, is_enabled ? 0 : PKEY_DISABLE_ACCESS),
                          "pkey_set");
    else
        for (const Allocation &allocation : allocations)
            set_protection(allocation, is_enabled ? READ_WRITE : PROT_NONE);
}

} // namespace

char *allocate(Space space, size_t bytes) {
    if (space == Space::DEVICE && bytes > get_free_device_bytes())
        return nullptr;
    if (space == Space::PINNED && bytes > get_settings().max_pinned_bytes)
        return nullptr;
    if (poison_file < 0)
        initialize_memory();
    install_handler();
    size_t page_bytes = round_up(bytes + 1, static_cast<size_t>(getpagesize()));
    char *pages = map_poison(page_bytes);
    Allocation allocation = {space, pages, page_bytes,
                             pages + page_bytes - round_up(bytes, ALIGNMENT), bytes};
    allocation.for_each_redzone_byte([](char &byte, char expected) { byte = expected; });
    set_protection(allocation, protection_key >= 0 || access_depth ? READ_WRITE : PROT_NONE);
    allocations.push_back(allocation);
    return allocation.start;
}

bool release(Space space, void *memory) {
    const Allocation *allocation = find_allocation(memory);
    if (!allocation || allocation->start != memory || allocation->space != space)
        return false;
    check_system_call(
        !munmap(allocation->pages - GUARD_BYTES, allocation->page_bytes + 2 * GUARD_BYTES),
        "munmap");
    allocations.erase(allocations.begin() + (allocation - allocations.data()));
    return true;
}

size_t get_free_device_bytes() {
    size_t bytes = get_settings().memory_bytes;
    for (const Allocation &allocation : allocations)
        bytes -= allocation.space == Space::DEVICE ? allocation.bytes : 0;
    return bytes;
}

Space get_memory_space(const void *memory, size_t bytes, const char *description) {
    const Allocation *allocation = find_allocation(memory);
    if (!allocation)
        return Space::PAGEABLE;
    const char *first = static_cast<const char *>(memory);
    if (first < allocation->start || first + bytes > allocation->end())
        fail_out_of_bounds(*allocation, description,
                           first < allocation->start ? first : first + bytes - 1);
    return allocation->space;
}

void require_device_memory(const void *memory, size_t bytes, const char *description) {
    if (get_memory_space(memory, bytes, description) != Space::DEVICE)
        report_fatal_error("%s is not in device memory", description);
}

void check_redzones() {
    for (const Allocation &allocation : allocations)
        allocation.for_each_redzone_byte([&](const char &byte, char expected) {
            if (byte != expected)
                fail_out_of_bounds(allocation, "a write", &byte);
        });
}

DeviceAccess::DeviceAccess() {
    if (access_depth++ == 0)
        set_access(true);
}

DeviceAccess::~DeviceAccess() {
    if (--access_depth == 0)
        set_access(false);
}

} // namespace emulator
