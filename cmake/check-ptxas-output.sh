#!/bin/sh
# Runs an nvcc command, and fails if ptxas spilled registers or reported a loss of performance
# (C75xx). Some of those messages are only "info", which no flag turns into an error.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
if printf '%s\n' "$output" | grep -Eq 'Registers are spilled|\(C75[0-9][0-9]\)'; then
    echo "ptxas spilled registers or reported a performance loss." \
        "-DLONGSHIP_CHECK_PTXAS=OFF disables this check." >&2
    exit 1
fi
exit "$status"
