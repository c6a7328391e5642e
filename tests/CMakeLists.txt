find_package(GTest REQUIRED)

# Tests spend their time in the library, and compile much faster with less optimisation.
set(test_flags $<$<CONFIG:Release>:-O1> ${WARPWIRE_QUICK_FLAGS})

add_library(test_support STATIC
  support/collective_rig.cpp
  support/main.cpp
  support/moe_rig.cpp
  support/process.cpp
  support/ranks.cpp
  support/reference.cpp
  support/reference_formats.cpp
  support/shuffled_network.cpp
  support/target.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC warpwire_internal GTest::gtest)
warpwire_add_program(test_support test_program support/kernels.cpp)

# Compiles the library's and the suite's kernels once more, for a target that only tests use.
add_library(test_targets INTERFACE)
function(add_test_target name)
  set(moe_source ${PROJECT_SOURCE_DIR}/src/moe/device/kernels.cpp)
  set(collectives_source ${PROJECT_SOURCE_DIR}/src/collectives/device/kernels.cpp)
  set(comm_source ${PROJECT_SOURCE_DIR}/src/comm/device/kernels.cpp)
  set(relay_source ${PROJECT_SOURCE_DIR}/src/moe/device/relay/kernels.cpp)
  set(test_source support/kernels.cpp)
  foreach(program collectives comm moe relay test)
    add_library(${program}_${name} OBJECT ${${program}_source})
    target_include_directories(${program}_${name} PRIVATE .)
    target_link_libraries(${program}_${name} PRIVATE warpwire_internal)
    target_compile_definitions(${program}_${name} PRIVATE WW_KERNEL_TABLE=${program}_${name} ${ARGN})
    target_compile_options(${program}_${name} PRIVATE ${test_flags})
    target_sources(test_targets INTERFACE $<TARGET_OBJECTS:${program}_${name}>)
    # The linter need not read the same kernels for each width.
    if(name STREQUAL fiber64)
      set_target_properties(${program}_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    endif()
  endforeach()
endfunction()

# The suite runs on every target.
add_executable(warpwire_suite
  suite/channel_test.cpp
  suite/collective_test.cpp
  suite/device_api_test.cpp
  suite/kernel_test.cpp
  suite/moe_failure_test.cpp
  suite/moe_formats_test.cpp
  suite/moe_halves_test.cpp
  suite/moe_layouts_test.cpp
  suite/moe_memory_test.cpp
  suite/moe_nodes_test.cpp
  suite/moe_placement_test.cpp
  suite/moe_routing_test.cpp
  suite/moe_shapes_test.cpp
  suite/moe_streams_test.cpp
  suite/network_test.cpp
  suite/process_test.cpp
  suite/recovery_test.cpp
  suite/soak_test.cpp
  suite/transfer_test.cpp
  suite/window_test.cpp)
target_link_libraries(warpwire_suite PRIVATE test_support test_targets warpwire_bench)
if(WARPWIRE_SANITIZE STREQUAL thread)
  add_test_target(unordered WW_TARGET_HEADER="support/unordered_target.hpp")
elseif(NOT WARPWIRE_SANITIZE)
  # The sanitizers cannot follow a switch between fibers.
  add_library(fiber_scheduler STATIC fiber/scheduler.cpp)
  target_include_directories(fiber_scheduler PRIVATE .)
  target_compile_options(fiber_scheduler PRIVATE ${test_flags})
  target_link_libraries(test_targets INTERFACE fiber_scheduler)
  foreach(lanes 32 64)
    add_test_target(fiber${lanes} WW_TARGET_HEADER="fiber/target.hpp" WW_TARGET=fiber${lanes}_target WW_FIBER_LANES=${lanes})
  endforeach()
endif()

# These need no particular device.
add_executable(warpwire_host_tests
  host/address_test.cpp
  host/cards_test.cpp
  host/cli_test.cpp
  host/communicator_test.cpp
  host/cpu_rows_test.cpp
  host/devices_test.cpp
  host/doctor_test.cpp
  host/environment_test.cpp
  host/hsakmt_abi_test.cpp
  host/jit_test.cpp
  host/kfd_test.cpp
  host/limits_test.cpp
  host/rocm_test.cpp
  host/router_log_test.cpp
  host/ucx_abi_test.cpp
  host/ucx_messages_test.cpp)
if(EXISTS ${WARPWIRE_UCX}/include/ucp/api/ucp.h)
  set_source_files_properties(host/ucx_abi_test.cpp PROPERTIES
    COMPILE_DEFINITIONS WW_HAS_UCX_HEADERS COMPILE_OPTIONS "-isystem;${WARPWIRE_UCX}/include")
endif()
if(WARPWIRE_HSAKMT)
  cmake_path(GET WARPWIRE_HSAKMT PARENT_PATH hsakmt_folder)
  set_source_files_properties(host/hsakmt_abi_test.cpp PROPERTIES COMPILE_OPTIONS "-isystem;${hsakmt_folder}/../include")
endif()
target_link_libraries(warpwire_host_tests PRIVATE test_support warpwire_bench warpwire_nlohmann_json)
target_compile_definitions(warpwire_host_tests PRIVATE WW_PROGRAM_PATH="$<TARGET_FILE:warpwire_cli>")
add_dependencies(warpwire_host_tests warpwire_cli)

# ROCm's libraries look beside themselves after LD_LIBRARY_PATH, and the copies that torch bundles before it.
add_library(rocm_stand_in MODULE host/rocm_stand_in.cpp)
add_library(bundled_stand_in MODULE host/rocm_stand_in.cpp)
target_link_options(rocm_stand_in PRIVATE LINKER:--enable-new-dtags)
target_link_options(bundled_stand_in PRIVATE LINKER:--disable-new-dtags)
set_target_properties(rocm_stand_in bundled_stand_in PROPERTIES BUILD_RPATH $ORIGIN)
add_dependencies(warpwire_host_tests rocm_stand_in bundled_stand_in)
target_compile_definitions(warpwire_host_tests PRIVATE
  WW_SOURCE_PATH="${PROJECT_SOURCE_DIR}"
  WW_LIBRARY_PATH="$<TARGET_FILE:warpwire>"
  WW_ROCM_STAND_IN="$<TARGET_FILE:rocm_stand_in>"
  WW_BUNDLED_STAND_IN="$<TARGET_FILE:bundled_stand_in>")

target_compile_options(warpwire_suite PRIVATE ${test_flags})
target_compile_options(warpwire_host_tests PRIVATE ${test_flags})

add_subdirectory(fuzz)

if(WARPWIRE_SANITIZE)
  set(slow --slow)
  set(too_long :MoeScale.*)
endif()
if(WARPWIRE_SANITIZE STREQUAL thread)
  set(network --shuffled)
endif()

# add_suite(<name> <target> <filter> <row path> [arguments])
function(add_suite name target filter row_path)
  add_test(NAME ${name} COMMAND warpwire_suite --target=${target} --gtest_filter=${filter} ${slow} ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT WARPWIRE_ROW_PATH=${row_path} SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

# Those that deal their own ranks into nodes, and those that hold in any nodes.
set(with_own_nodes MoeNodes.*:MoeScale.*:Network.*:TwoLinks.*)
set(in_any_nodes Channel.*:Transfer.*:Collective.*:Moe*)
set(slow_and_local Transfer.Offsets*:Channel.AnIdle*)

add_test(NAME host COMMAND warpwire_host_tests ${slow})
add_suite(cpu cpu -Cuda.*${too_long} auto ${network})
set(across_nodes ${in_any_nodes}:-${with_own_nodes}:${slow_and_local})
add_suite(cpu_nodes cpu Processes.*:${across_nodes} auto --nodes=2 ${network})
# Those that try how the bulk kernels share out their work.
set(of_bundles MoeShapes.*Side*:MoeShapes.*SeveralTiles*:MoeShapes.EveryTopK*:MoeShapes.AnyBound*:MoePlacement.*)
if(NOT WARPWIRE_SANITIZE STREQUAL thread)
  add_suite(cpu_bulk cpu Moe*:Recovery.TheOthers*:-${with_own_nodes} bulk)
endif()

if(WARPWIRE_SANITIZE STREQUAL thread)
  add_suite(cpu_bulk cpu ${of_bundles} bulk)
  add_suite(tsan_sees_a_missing_release unordered MoeStreams.RoundsWithNoBarrier* auto)
  set_tests_properties(tsan_sees_a_missing_release PROPERTIES PASS_REGULAR_EXPRESSION "ThreadSanitizer: data race")
elseif(NOT WARPWIRE_SANITIZE)
  add_test(NAME cpu_processes
           COMMAND warpwire_cli run -n 8 -- $<TARGET_FILE:warpwire_suite> --rank-per-process --gtest_brief=1
                   --gtest_filter=Moe*:DeviceApi.*:Channel.*:Transfer.*:Collective.*:-${with_own_nodes}:${slow_and_local})
  set(not_on_fibers Cuda.*:${slow_and_local})
  if(WARPWIRE_WITH_HIP AND gfx942 IN_LIST WARPWIRE_GFX AND gfx950 IN_LIST WARPWIRE_GFX AND gfx1250 IN_LIST WARPWIRE_GFX)
    add_subdirectory(amd)
    add_test(NAME amd COMMAND warpwire_amd_tests)
    # The gfx targets run the fiber targets' kernels, so they take these tests over from them.
    set(through_hip Channel.*:Transfer.*:Collective.*:DeviceApi.*:Windows.*:MoeFormats.*:MoeStreams.Graphs*:Recovery.*)
    string(APPEND not_on_fibers :${through_hip})
    add_suite(gfx942 gfx942 ${through_hip}:-${slow_and_local} auto --shuffled)
    add_suite(gfx1250 gfx1250 ${through_hip}:-${slow_and_local} auto --shuffled)
    add_suite(gfx950_by_proxy gfx950 Channel.*:-${slow_and_local} auto --shuffled --by-proxy)
    add_suite(gfx942_nodes gfx942 Channel.*:Transfer.*:-${slow_and_local} auto --nodes=2 ${network})
  else()
    foreach(name amd gfx942 gfx1250 gfx950_by_proxy gfx942_nodes)
      add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "Skipped: it needs the HIP backend for all three architectures.")
      set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
    endforeach()
  endif()
  add_suite(fiber32 fiber32 -${not_on_fibers} auto --shuffled)
  add_suite(fiber32_bulk fiber32 ${of_bundles} bulk --shuffled)
  add_suite(fiber64 fiber64 -${not_on_fibers}:MoeNodes.SendersWait* auto --shuffled)
  add_suite(fiber32_nodes fiber32 ${across_nodes} auto --nodes-in-turn=3 --shuffled)
  add_test(NAME installed_package
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/check_install.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR})
endif()

if(WARPWIRE_WITH_CUDA)
  if(NOT WARPWIRE_REQUIRE_GPU)
    set(optional --optional)
  endif()
  target_sources(warpwire_suite PRIVATE suite/cuda_test.cpp)
  target_include_directories(warpwire_suite SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  find_path(WARPWIRE_NVTX nvtx3/nvToolsExt.h PATHS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} NO_DEFAULT_PATH)
  if(WARPWIRE_NVTX)
    add_library(nvtx_listener MODULE host/nvtx_listener.cpp)
    target_include_directories(nvtx_listener SYSTEM PRIVATE ${WARPWIRE_NVTX})
    target_compile_options(nvtx_listener PRIVATE -Wno-cast-function-type)
    add_test(NAME nvtx_ranges COMMAND warpwire_cli bench moe --backend=cpu --ranks=1 --hidden=8 --tokens=1 --halves)
    set_tests_properties(nvtx_ranges PROPERTIES
      ENVIRONMENT NVTX_INJECTION64_PATH=$<TARGET_FILE:nvtx_listener>
      PASS_REGULAR_EXPRESSION
      "dispatch_send..warpwire dispatch_recv..warpwire combine_send..warpwire combine_recv.*warpwire dispatch..warpwire combine")
  endif()
  add_suite(cuda cuda * vector ${optional})
  add_suite(cuda_bulk cuda Moe*:Recovery.TheOthers*:-${with_own_nodes} bulk ${optional})
  add_suite(cuda_nodes cuda ${across_nodes} auto --nodes=2 ${optional})
  set_tests_properties(cuda cuda_bulk cuda_nodes PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
endif()
