# Decides whether the CUDA backend is built, and for which GPUs. Sets WARPWIRE_WITH_CUDA and WARPWIRE_GENCODE.

set(WARPWIRE_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO for wherever nvcc is")
set(WARPWIRE_CUDA_ARCHITECTURES "" CACHE STRING "By default 80;90a;100, as far as nvcc knows them")

set(WARPWIRE_WITH_CUDA OFF)
if(NOT WARPWIRE_CUDA)
  return()
endif()

find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
set(nvcc_version 0)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
  string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" nvcc_version "${nvcc_banner}")
endif()
if(nvcc_version VERSION_LESS 12.4)
  if(NOT WARPWIRE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "WARPWIRE_CUDA is on, but there is no nvcc 12.4 or later. Set CMAKE_CUDA_COMPILER.")
  endif()
  message(STATUS "No CUDA backend: it needs nvcc 12.4 or later")
  return()
endif()

set(architectures ${WARPWIRE_CUDA_ARCHITECTURES})
if(NOT architectures)
  set(architectures 80 90a)
  if(nvcc_version VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100)
  endif()
endif()
set(WARPWIRE_GENCODE "")
foreach(architecture IN LISTS architectures)
  list(APPEND WARPWIRE_GENCODE -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
if(80 IN_LIST architectures)
  # The driver compiles this for GPUs that are newer than the list.
  list(APPEND WARPWIRE_GENCODE -gencode=arch=compute_80,code=compute_80)
endif()

# Unless the GPUs are named, examples are left for the driver to finish, which shortens the build.
set(WARPWIRE_TWIN_GENCODE -gencode=arch=compute_80,code=compute_80)
if(WARPWIRE_CUDA_ARCHITECTURES)
  set(WARPWIRE_TWIN_GENCODE ${WARPWIRE_GENCODE})
endif()

# WARPWIRE_GENCODE stands in for this, since older versions of CMake do not know "90a".
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
set(WARPWIRE_WITH_CUDA ON)
message(STATUS "CUDA backend for: ${architectures}")
