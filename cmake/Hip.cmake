# Decides whether the HIP backend is built, and for which GPUs. Sets WARPWIRE_WITH_HIP, WARPWIRE_GFX and
# WARPWIRE_HIP_COMMAND, and makes the target warpwire_hip_headers.

set(WARPWIRE_HIP AUTO CACHE STRING "Build the HIP backend: ON, OFF, or AUTO for wherever clang and HIP 7's headers are")
set(WARPWIRE_HIP_ARCHITECTURES "" CACHE STRING "By default gfx942;gfx950;gfx1250, as far as the compiler knows them")

set(WARPWIRE_WITH_HIP OFF)
if(NOT WARPWIRE_HIP)
  return()
endif()

set(rocm_folders $ENV{WARPWIRE_ROCM} $ENV{ROCM_PATH} /opt/rocm)
find_program(WARPWIRE_HIP_COMPILER NAMES amdclang++ clang++-22 HINTS ${rocm_folders} PATH_SUFFIXES bin llvm/bin)
find_path(WARPWIRE_HIP_INCLUDE hip/hip_version.h HINTS ${rocm_folders} ${PROJECT_SOURCE_DIR}/build/hip
          PATH_SUFFIXES include)

# Kernels use only the compiler's builtins. Contraction would change the bits of a sum, and a stack in shared
# memory would keep other blocks off the compute unit.
set(WARPWIRE_HIP_COMMAND ${WARPWIRE_HIP_COMPILER} -x hip -std=c++20 -O3 -ffp-contract=off -nogpuinc -nogpulib
    --offload-device-only --no-gpu-bundle-output -mllvm -disable-promote-alloca-to-lds -Wall -Wextra)

set(WARPWIRE_GFX "")
set(hip_major "")
if(WARPWIRE_HIP_COMPILER AND WARPWIRE_HIP_INCLUDE)
  file(STRINGS ${WARPWIRE_HIP_INCLUDE}/hip/hip_version.h hip_major REGEX "define HIP_VERSION_MAJOR 7$")
  # It came with 7.0.2.
  file(STRINGS ${WARPWIRE_HIP_INCLUDE}/hip/hip_runtime_api.h has_uncached REGEX hipMemAllocationTypeUncached)
  set(WARPWIRE_GFX ${WARPWIRE_HIP_ARCHITECTURES})
  if(NOT WARPWIRE_GFX)
    # The compiler may lack its lld, the standard headers, or an architecture's builtins.
    foreach(architecture gfx942 gfx950 gfx1250)
      execute_process(COMMAND ${WARPWIRE_HIP_COMMAND} --offload-arch=${architecture} -I${PROJECT_SOURCE_DIR}/include
                              ${CMAKE_CURRENT_LIST_DIR}/hip_probe.cpp
                              -o ${PROJECT_BINARY_DIR}/CMakeFiles/probe.hsaco
                      RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
      if(status EQUAL 0)
        list(APPEND WARPWIRE_GFX ${architecture})
      endif()
    endforeach()
  endif()
endif()
if(NOT hip_major OR NOT has_uncached OR NOT WARPWIRE_GFX)
  set(needs "ROCm 7.0.2 or a later 7, or clang 22 with its lld and HIP 7's headers")
  if(NOT WARPWIRE_HIP STREQUAL "AUTO")
    message(FATAL_ERROR "WARPWIRE_HIP is on, but it needs ${needs}. Set WARPWIRE_HIP_COMPILER and "
                        "WARPWIRE_HIP_INCLUDE, or run scripts/install-hip.sh.")
  endif()
  message(STATUS "No HIP backend: it needs ${needs}")
  return()
endif()

add_library(warpwire_hip_headers INTERFACE)
target_include_directories(warpwire_hip_headers SYSTEM INTERFACE ${WARPWIRE_HIP_INCLUDE})
target_compile_definitions(warpwire_hip_headers INTERFACE __HIP_PLATFORM_AMD__)
set(WARPWIRE_WITH_HIP ON)
message(STATUS "HIP backend for: ${WARPWIRE_GFX}")

# ROCm has hsakmt only as a static library. As a module of its own, the library needs libdrm only where it is used.
find_library(WARPWIRE_HSAKMT libhsakmt.a HINTS ${rocm_folders} PATH_SUFFIXES lib)
set(hsakmt_needs "")
foreach(library drm drm_amdgpu numa)
  find_library(WARPWIRE_LIB_${library} ${library} HINTS ${rocm_folders} PATH_SUFFIXES lib lib/rocm_sysdeps/lib)
  list(APPEND hsakmt_needs ${WARPWIRE_LIB_${library}})
endforeach()
if(NOT WARPWIRE_HSAKMT OR hsakmt_needs MATCHES NOTFOUND)
  message(STATUS "No SDMA from kernels: it needs ROCm's libhsakmt.a, libdrm-dev and libnuma-dev")
  return()
endif()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cpp CONTENT "")
add_library(warpwire_hsakmt MODULE ${PROJECT_BINARY_DIR}/empty.cpp)
target_link_libraries(warpwire_hsakmt PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,${WARPWIRE_HSAKMT}>" ${hsakmt_needs})
# The runtime holds a copy of its own.
target_link_options(warpwire_hsakmt PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)
set_target_properties(warpwire_hsakmt PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS warpwire_hsakmt LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
