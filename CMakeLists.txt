cmake_minimum_required(VERSION 3.20)
project(stagewire LANGUAGES CXX)

option(STAGEWIRE_STRICT "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)
find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(warnings -Wall -Wextra -Wconversion $<$<BOOL:${STAGEWIRE_STRICT}>:-Werror>)

# Everything that knows nothing of Python.
file(GLOB core_sources CONFIGURE_DEPENDS
     csrc/os/*.cpp csrc/memory/*.cpp csrc/channel/*.cpp csrc/core/*.cpp csrc/gpu/*.cpp)
add_library(stagewire_core STATIC ${core_sources})
target_include_directories(stagewire_core PUBLIC csrc)
target_link_libraries(stagewire_core PUBLIC Threads::Threads)
target_compile_options(stagewire_core PRIVATE ${warnings})

file(GLOB python_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${python_sources})
target_link_libraries(_native PRIVATE stagewire_core)
target_compile_options(_native PRIVATE ${warnings})

# tests/fuzz/run builds this, with the compiler and flags that it needs.
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzz_reader tests/fuzz/reader.cpp)
  target_link_libraries(fuzz_reader PRIVATE stagewire_core -fsanitize=fuzzer)
  target_compile_options(fuzz_reader PRIVATE ${warnings})
endif()

install(TARGETS _native LIBRARY DESTINATION stagewire)
