/* The emulator's messages. Each is one line on standard error that starts with "emulator: ". */
#pragma once

#include <string>

namespace emulator {

constexpr int EXIT_FAULT_DETECTED = 70;

/* For a fault that on a GPU would cause a wrong result, a hang or a lost context. Inside a kernel,
 * the message names the kernel, block and thread. */
[[noreturn]] void report_fatal_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

void print_diagnostic(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Prints `reason` and returns `status`, the real library's error code for the call. */
template <class Status> Status reject_call(Status status, const char *reason) {
    print_diagnostic("rejected: %s", reason);
    return status;
}

/* With its template arguments, from the program's symbol table. */
std::string get_function_name(const void *function);

} // namespace emulator
