add_library(warpwire SHARED
  backend/backend.cpp
  backend/cpu/block_pool.cpp
  backend/cpu/cpu_backend.cpp
  backend/cpu/shared_memory.cpp
  backend/cuda/trace.cpp
  backend/hip/rocm.cpp
  base/dtype.cpp
  base/fork.cpp
  base/interrupt.cpp
  base/libraries.cpp
  base/log.cpp
  base/system.cpp
  base/variables.cpp
  bootstrap/address.cpp
  bootstrap/connection.cpp
  bootstrap/doorman.cpp
  bootstrap/environment.cpp
  bootstrap/invitation.cpp
  bootstrap/inquiry.cpp
  bootstrap/mesh.cpp
  bootstrap/rendezvous.cpp
  bootstrap/replacement.cpp
  collectives/calls.cpp
  collectives/collectives.cpp
  comm/agreement.cpp
  comm/changes.cpp
  comm/comm_state.cpp
  comm/communicator.cpp
  comm/connecting.cpp
  comm/engine_rings.cpp
  comm/error_state.cpp
  comm/kernel.cpp
  comm/kernel_arguments.cpp
  comm/membership.cpp
  comm/shareable.cpp
  comm/small_heap.cpp
  comm/spawn.cpp
  comm/standing.cpp
  comm/streams.cpp
  comm/succession.cpp
  comm/transfers.cpp
  comm/window.cpp
  comm/window_memory.cpp
  comm/window_table.cpp
  jit/cache.cpp
  jit/files.cpp
  jit/gpu_compilers.cpp
  jit/headers.cpp
  jit/host_compiler.cpp
  jit/jit.cpp
  moe/combine.cpp
  moe/dispatch.cpp
  moe/exchange.cpp
  moe/expert_table.cpp
  moe/moe.cpp
  moe/queue.cpp
  moe/routing.cpp
  moe/schedule.cpp
  moe/shape.cpp
  net/cards.cpp
  net/settings.cpp
  net/striping.cpp
  net/ucx_client.cpp
  net/ucx_endpoint.cpp
  net/ucx_library.cpp
  net/ucx_server.cpp
  net/ucx_transport.cpp
  net/ucx_wire.cpp
  proxy/engine_path.cpp
  proxy/exposures.cpp
  proxy/link.cpp
  proxy/network.cpp
  proxy/network_share.cpp
  proxy/polling_thread.cpp
  proxy/proxy.cpp
  proxy/request_checks.cpp
  recovery/admission.cpp
  recovery/calls.cpp
  recovery/exclusion.cpp
  recovery/recovery.cpp
  recovery/survivors.cpp
  recovery/workspaces.cpp
  topology/kfd.cpp
  topology/pci_tree.cpp)
set_property(SOURCE net/ucx_library.cpp PROPERTY COMPILE_DEFINITIONS WW_UCX_PREFIX="${WARPWIRE_UCX}")
# Run-time compilation finds the headers from the library, in a build folder too.
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set_property(SOURCE jit/headers.cpp PROPERTY COMPILE_DEFINITIONS WW_LIBRARY_TO_HEADERS="${lib_to_include}")
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include ${PROJECT_BINARY_DIR}/include SYMBOLIC)
add_library(warpwire::warpwire ALIAS warpwire)
set_target_properties(warpwire PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
# What it holds of fmt, spdlog and the standard library must not stand in for another library's copy, such as torch's.
target_link_options(warpwire PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_compile_features(warpwire PUBLIC cxx_std_20)
target_include_directories(warpwire
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE .)
target_link_libraries(warpwire PRIVATE warpwire_fmt warpwire_spdlog Threads::Threads ${CMAKE_DL_LIBS})
warpwire_add_program(warpwire collectives_program collectives/device/kernels.cpp)
warpwire_add_program(warpwire comm_program comm/device/kernels.cpp)
warpwire_add_program(warpwire moe_program moe/device/kernels.cpp)
warpwire_add_program(warpwire relay_program moe/device/relay/kernels.cpp)

# Compiles backend/gpu for one vendor, with that vendor's own sources.
function(add_gpu_backend vendor)
  string(TOUPPER ${vendor} macro)
  add_library(warpwire_${vendor} OBJECT
    backend/gpu/copy_engine.cpp
    backend/gpu/host_copier.cpp
    backend/gpu/driver.cpp
    backend/gpu/gpu.cpp
    backend/gpu/gpu_backend.cpp
    backend/gpu/memory.cpp
    backend/gpu/streams.cpp
    ${ARGN})
  target_include_directories(warpwire_${vendor} PRIVATE . ${PROJECT_SOURCE_DIR}/include)
  target_compile_definitions(warpwire_${vendor} PRIVATE WW_FOR_${macro})
  target_link_libraries(warpwire_${vendor} PRIVATE warpwire_fmt)
  target_sources(warpwire PRIVATE $<TARGET_OBJECTS:warpwire_${vendor}>)
  target_compile_definitions(warpwire PRIVATE WW_WITH_${macro})
endfunction()

if(WARPWIRE_WITH_CUDA)
  add_gpu_backend(cuda backend/cuda/cuda_backend.cpp backend/cuda/vendor.cpp)
  # The library takes NVTX from there too.
  foreach(target warpwire warpwire_cuda)
    target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  endforeach()
endif()
if(WARPWIRE_WITH_HIP)
  add_gpu_backend(hip backend/hip/engine_rings.cpp backend/hip/hip_backend.cpp backend/hip/hsakmt.cpp
                  backend/hip/vendor.cpp)
  target_link_libraries(warpwire_hip PRIVATE warpwire_hip_headers)
  list(JOIN WARPWIRE_GFX " " architectures)
  target_compile_definitions(warpwire_hip PRIVATE WW_HIP_ARCHITECTURES="${architectures}")
  # HIP marks every result as one to check, and clean-up has no use for them.
  target_compile_options(warpwire_hip PRIVATE -Wno-unused-result -Wno-unused-value)
endif()

# For the project's own programs, which also use what is not public.
add_library(warpwire_internal INTERFACE)
target_include_directories(warpwire_internal INTERFACE .)
target_link_libraries(warpwire_internal INTERFACE warpwire warpwire_fmt Threads::Threads)
