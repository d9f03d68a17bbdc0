/* Runs the Python package in prepare/, which is `longship prepare`. */
#pragma once

#include <jansson.h>

/* Replaces this process with the package, or raises an error that says how to install it. Call it
 * before MPI is initialized. */
[[noreturn]] void exec_prepare_command(int argument_count, char *const *arguments);

/* Runs the package as a child process, with the argument `flag` and `request` on its standard
 * input. Returns the JSON that it prints, or null if it is absent or fails. Takes ownership of
 * `request`. */
[[nodiscard]] json_t *call_python_package(const char *flag, json_t *request);
