cmake_minimum_required(VERSION 3.13)
project(kernels C)

# The tuner must find the library through LD_LIBRARY_PATH.
set(CMAKE_SKIP_RPATH ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib64)
include_directories(include)

add_library(kernels SHARED tools/kernels.c)
target_compile_definitions(kernels PRIVATE KERNEL_CASE="${CATLASS_LIBRARY_KERNELS}")
add_executable(mstuner_catlass tools/tuner.c)
target_link_libraries(mstuner_catlass kernels)
