# The HIP backend with no AMD GPU. pretended/ holds doubles of HIP and hsakmt, which the library loads as it would ROCm's.
set(rocm ${CMAKE_CURRENT_BINARY_DIR}/rocm)

# What the two doubles share with each other and with the tests.
add_library(pretended_gpus SHARED
  pretended/address_space.cpp
  pretended/engines.cpp
  pretended/link.cpp
  pretended/machine.cpp
  pretended/sdma_queue.cpp
  pretended/sysfs.cpp)
target_include_directories(pretended_gpus PUBLIC ..)
target_link_libraries(pretended_gpus PUBLIC warpwire_internal)

add_library(pretended_hip SHARED
  pretended/code_object.cpp
  pretended/hip_devices.cpp
  pretended/hip_memory.cpp
  pretended/hip_modules.cpp
  pretended/hip_streams.cpp
  pretended/hip_virtual_memory.cpp)
target_link_libraries(pretended_hip PRIVATE pretended_gpus warpwire_hip_headers)
set_target_properties(pretended_hip PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7 LIBRARY_OUTPUT_DIRECTORY ${rocm}/lib)

add_library(pretended_hsakmt SHARED pretended/hsakmt.cpp)
target_link_libraries(pretended_hsakmt PRIVATE pretended_gpus)
set_target_properties(pretended_hsakmt PROPERTIES OUTPUT_NAME hsakmt SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${rocm}/lib)

add_library(gfx_target OBJECT gfx_target.cpp)
target_link_libraries(gfx_target PUBLIC pretended_gpus test_support)
target_compile_definitions(gfx_target PRIVATE WW_PRETENDED_ROCM="${rocm}")
target_link_libraries(warpwire_suite PRIVATE gfx_target)

add_executable(warpwire_amd_tests
  backend_test.cpp
  engine_rig.cpp
  packets_test.cpp
  queues_test.cpp
  ring_test.cpp
  software_engine_test.cpp)
target_link_libraries(warpwire_amd_tests PRIVATE gfx_target test_targets)
add_dependencies(warpwire_suite pretended_hip pretended_hsakmt)
add_dependencies(warpwire_amd_tests pretended_hip pretended_hsakmt)

foreach(target pretended_gpus pretended_hip pretended_hsakmt gfx_target warpwire_amd_tests)
  target_compile_options(${target} PRIVATE ${test_flags})
endforeach()
