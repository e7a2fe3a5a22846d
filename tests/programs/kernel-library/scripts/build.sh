#!/bin/bash
# Usage: build.sh --clean -DNAME=VALUE TARGET. Like many real scripts, it writes among its sources.
set -eu
rm -rf build
echo "/* last built with $2 */" >> include/kernels.h
cmake -S . -B build "$2"
cmake --build build --target "$3"
"build/$3"
