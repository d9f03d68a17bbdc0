#include "tests/emulator/report.h"

#include "tests/emulator/grid.h"

#include <cstdarg>
#include <cstdio>
#include <cxxabi.h>
#include <dlfcn.h>
#include <fstream>
#include <link.h>
#include <unistd.h>
#include <vector>

namespace emulator {
namespace {

void print_message(const std::string &position, const char *format, va_list arguments) {
    char message[512];
    vsnprintf(message, sizeof message, format, arguments);
    fprintf(stderr, "emulator: %s%s\n", message, position.c_str());
}

template <class T> std::vector<T> read_table(std::ifstream &file, size_t offset, size_t bytes) {
    std::vector<T> table(bytes / sizeof(T));
    file.seekg(static_cast<std::streamoff>(offset));
    file.read(reinterpret_cast<char *>(table.data()), static_cast<std::streamsize>(bytes));
    return table;
}

/* Kernels have internal linkage, so dladdr alone does not know them. */
std::string find_symbol_name(const void *function) {
    Dl_info info;
    link_map *program;
    if (!dladdr1(function, &info, reinterpret_cast<void **>(&program), RTLD_DL_LINKMAP))
        return "?";
    std::ifstream file("/proc/self/exe", std::ios::binary);
    auto header = read_table<Elf64_Ehdr>(file, 0, sizeof(Elf64_Ehdr))[0];
    auto sections =
        read_table<Elf64_Shdr>(file, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
    for (const Elf64_Shdr &section : sections) {
        if (section.sh_type != SHT_SYMTAB)
            continue;
        const Elf64_Shdr &names = sections[section.sh_link];
        for (auto symbol : read_table<Elf64_Sym>(file, section.sh_offset, section.sh_size))
            if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC &&
                program->l_addr + symbol.st_value == reinterpret_cast<uintptr_t>(function))
                return &read_table<char>(file, names.sh_offset, names.sh_size)[symbol.st_name];
    }
    return "?";
}

} // namespace

std::string get_function_name(const void *function) {
    std::string name = find_symbol_name(function);
    if (char *demangled = abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr)) {
        name = demangled;
        free(demangled);
    }
    for (std::string prefix : {"(anonymous namespace)::", "void "})
        while (name.find(prefix) != std::string::npos)
            name.erase(name.find(prefix), prefix.size());
    size_t end = 0; /* of the name: template arguments may have parentheses too */
    for (int depth = 0; end < name.size() && (depth > 0 || name[end] != '('); end++)
        depth += (name[end] == '<') - (name[end] == '>');
    return name.substr(0, end);
}

void report_fatal_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_message(format_grid_position(), format, arguments);
    va_end(arguments);
    fflush(stdout);
    _exit(EXIT_FAULT_DETECTED);
}

void print_diagnostic(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_message("", format, arguments);
    va_end(arguments);
}

} // namespace emulator
