set(with_kernels 02_signals 03_moe_layer 05_barrier 06_direct_put 07_all_reduce 08_all_gather)

foreach(example 01_windows 04_missing_rank ${with_kernels})
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE warpwire::warpwire)
endforeach()

foreach(example 01_windows ${with_kernels})
  add_test(NAME example_${example} COMMAND warpwire_cli run -n 4 -- $<TARGET_FILE:${example}>)
endforeach()
add_test(NAME example_01_windows_on_two_nodes COMMAND warpwire_cli run -n 4 --nodes 2 -- $<TARGET_FILE:01_windows>)
add_test(NAME example_04_missing_rank COMMAND 04_missing_rank)

if(WARPWIRE_WITH_CUDA)
  # The examples that have kernels, once more for the GPU.
  foreach(example ${with_kernels})
    warpwire_add_cuda_twin(${example})
    add_test(NAME example_${example}_cuda COMMAND warpwire_cli run -n 2 -- $<TARGET_FILE:${example}_cuda>)
    set_tests_properties(example_${example}_cuda PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
    if(NOT WARPWIRE_REQUIRE_GPU)
      set_tests_properties(example_${example}_cuda PROPERTIES SKIP_REGULAR_EXPRESSION "The NVIDIA driver (cannot be loaded|offers no GPU)")
    endif()
  endforeach()
endif()

if(WARPWIRE_WITH_HIP)
  # A user's kernels are also compiled for the host. The library's own kernels never take this pass.
  add_test(NAME example_07_all_reduce_compiles_for_hip
           COMMAND ${WARPWIRE_HIP_COMPILER} -x hip -std=c++20 -O1 -nogpuinc -nogpulib --offload-arch=gfx942
                   --offload-host-only -Wall -Werror -D__HIP_PLATFORM_AMD__ -isystem ${WARPWIRE_HIP_INCLUDE}
                   -include hip/hip_runtime_api.h -I${PROJECT_SOURCE_DIR}/include
                   -c ${CMAKE_CURRENT_SOURCE_DIR}/07_all_reduce.cpp -o 07_all_reduce_hip.o)
endif()
