#!/bin/sh
# usage: find-nvcc-host-compiler.sh NVCC [FLAG ...]
#
# Prints the path of a host compiler that NVCC accepts, or nothing if it accepts its default one.
# If CUDAHOSTCXX or NVCC_CCBIN is set, that compiler is the only candidate. If no candidate works,
# exits with status 1 and prints nvcc's error for the first one on stderr.
directory=$(mktemp -d) || exit
trap 'rm -rf "$directory"' EXIT
echo '__global__ void probe() {}' >"$directory/probe.cu"

compile_probe() {
    "$@" -std=c++20 -c "$directory/probe.cu" -o "$directory/probe.o" >"$directory/log" 2>&1
}

requested=${CUDAHOSTCXX:-${NVCC_CCBIN-}}
if [ "$requested" ]; then
    path=$(command -v "$requested") || path=$requested # nvcc also accepts a directory
    compile_probe "$@" -ccbin "$path" && echo "$path" && exit
    cat "$directory/log" >&2
    exit 1
fi

compile_probe "$@" && exit
mv "$directory/log" "$directory/default.log"
for candidate in g++-15 g++-14 g++-13 g++-12 g++-11 /usr/bin/g++ clang++; do
    path=$(command -v "$candidate") && compile_probe "$@" -ccbin "$path" && echo "$path" && exit
done
cat "$directory/default.log" >&2
exit 1
