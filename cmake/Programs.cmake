# warpwire_add_program(<target> <name> <source>)
#
# Compiles a file of kernels (see src/backend/program.hpp) for the CPU and for every GPU in the build, and embeds the
# results in <target>. "<name>.hpp" then declares `const Program& <name>()`.
function(warpwire_add_program target name source)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/programs)
  cmake_path(ABSOLUTE_PATH source)
  set_property(SOURCE ${source} APPEND PROPERTY COMPILE_DEFINITIONS
               "$<$<STREQUAL:$<TARGET_PROPERTY:NAME>,${target}>:WW_KERNEL_TABLE=${name}_host_kernels>")
  set(image "")
  if(WARPWIRE_WITH_CUDA)
    set(image ${folder}/${name}.fatbin)
    set(includes $<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>)
    add_custom_command(
      OUTPUT ${image}
      COMMAND ${CMAKE_CUDA_COMPILER} -x cu -std=c++20 -O3 --fatbin --threads 0 ${WARPWIRE_GENCODE}
              $<$<BOOL:${WARPWIRE_WERROR}>:--Werror=all-warnings>
              "-I$<JOIN:$<FILTER:${includes},EXCLUDE,^/usr/include$>,;-I>" -MD -MF ${image}.d -o ${image} ${source}
      DEPENDS ${source}
      DEPFILE ${image}.d
      COMMENT "Compiling ${name} for CUDA"
      COMMAND_EXPAND_LISTS VERBATIM)
    set_source_files_properties(${folder}/${name}.cpp PROPERTIES OBJECT_DEPENDS ${image})
  endif()
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/program.hpp.in ${folder}/${name}.hpp)
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/program.cpp.in ${folder}/${name}.cpp)
  set_source_files_properties(${source} ${folder}/${name}.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_sources(${target} PRIVATE ${source} ${folder}/${name}.cpp ${image})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${folder}>)
endfunction()

# Builds <name>.cpp, a program with kernels of its own, once more for the GPU, as <name>_cuda.
function(warpwire_add_cuda_twin name)
  configure_file(${name}.cpp ${name}.cu COPYONLY)
  add_executable(${name}_cuda ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
  set_target_properties(${name}_cuda PROPERTIES UNITY_BUILD OFF)
  target_compile_options(${name}_cuda PRIVATE -std=c++20 ${WARPWIRE_GENCODE})
  target_link_libraries(${name}_cuda PRIVATE warpwire::warpwire)
endfunction()
