add_executable(ucx_put ucx_put.cpp)
target_link_libraries(ucx_put PRIVATE warpwire_bench)
add_executable(ring_rate ring_rate.cpp)
target_link_libraries(ring_rate PRIVATE warpwire::warpwire)
if(WARPWIRE_WITH_CUDA)
  warpwire_add_cuda_twin(ring_rate)
endif()
if(NOT WARPWIRE_SANITIZE)
  add_test(NAME ucx_put COMMAND warpwire_cli run -n 2 --nodes 2 -- $<TARGET_FILE:ucx_put> cpu)
  add_test(NAME ring_rate COMMAND ring_rate)
  set_tests_properties(ucx_put ring_rate PROPERTIES TIMEOUT 120)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(NOT MPI_FOUND OR WARPWIRE_SANITIZE)
  add_test(NAME mpi_alltoallv COMMAND ${CMAKE_COMMAND} -E echo "Skipped: it needs MPI, and a build with no sanitizer")
  set_tests_properties(mpi_alltoallv PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
  return()
endif()

add_executable(mpi_alltoallv mpi_alltoallv.cpp)
target_link_libraries(mpi_alltoallv PRIVATE warpwire_bench MPI::MPI_CXX warpwire_CLI11)

# They also show that ranks can start under a real mpirun.
add_test(NAME mpi_bench_put COMMAND ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:warpwire_cli> bench put --backend cpu -e 64K)
add_test(NAME mpi_bench_all_reduce
         COMMAND ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:warpwire_cli> bench all-reduce --backend cpu -e 64K)
add_test(NAME mpi_alltoallv COMMAND ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:mpi_alltoallv> --tokens 16)
set_tests_properties(mpi_alltoallv mpi_bench_put mpi_bench_all_reduce PROPERTIES TIMEOUT 120 ENVIRONMENT
  "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1;OMPI_MCA_rmaps_base_oversubscribe=1;OMPI_MCA_btl=self,vader;OMPI_MCA_oob_tcp_if_include=lo")
