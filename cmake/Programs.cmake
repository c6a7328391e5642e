# warpwire_add_program(<target> <name> <source>)
#
# Compiles a file of kernels (see src/backend/program.hpp) for the CPU and for every GPU in the build, and embeds the
# results in <target>. "<name>.hpp" then declares `const Program& <name>()`.
function(warpwire_add_program target name source)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/programs)
  cmake_path(ABSOLUTE_PATH source)
  set_property(SOURCE ${source} APPEND PROPERTY COMPILE_DEFINITIONS
               "$<$<STREQUAL:$<TARGET_PROPERTY:NAME>,${target}>:WW_KERNEL_TABLE=${name}_host_kernels>")
  set(includes "-I$<JOIN:$<FILTER:$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>,EXCLUDE,^/usr/include$>,;-I>")
  set(images "")
  set(embedded "")
  set(cuda_image nullptr)
  if(WARPWIRE_WITH_CUDA)
    set(image ${folder}/${name}.fatbin)
    add_custom_command(
      OUTPUT ${image}
      COMMAND ${CMAKE_CUDA_COMPILER} -x cu -std=c++20 -O3 --fatbin --threads 0 ${WARPWIRE_GENCODE}
              $<$<BOOL:${WARPWIRE_WERROR}>:--Werror=all-warnings>
              "${includes}" -MD -MF ${image}.d -o ${image} ${source}
      DEPENDS ${source}
      DEPFILE ${image}.d
      COMMENT "Compiling ${name} for CUDA"
      COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND images ${image})
    set(cuda_image ${name}_cuda)
    string(APPEND embedded "WW_EMBED(${cuda_image}, \"${image}\")\n")
  endif()
  set(hip_count 0)
  set(hip_images "")
  if(WARPWIRE_WITH_HIP)
    foreach(architecture IN LISTS WARPWIRE_GFX)
      set(image ${folder}/${name}.${architecture}.hsaco)
      # Clang passes over -MD when it compiles for the device alone.
      add_custom_command(
        OUTPUT ${image}
        COMMAND ${WARPWIRE_HIP_COMMAND} --offload-arch=${architecture} $<$<BOOL:${WARPWIRE_WERROR}>:-Werror>
                "${includes}" -Xclang -dependency-file -Xclang ${image}.d -Xclang -MT -Xclang ${image}
                -o ${image} ${source}
        DEPENDS ${source}
        DEPFILE ${image}.d
        COMMENT "Compiling ${name} for ${architecture}"
        COMMAND_EXPAND_LISTS VERBATIM)
      list(APPEND images ${image})
      math(EXPR hip_count "${hip_count} + 1")
      string(APPEND hip_images "HipImage{\"${architecture}\", ${name}_${architecture}}, ")
      string(APPEND embedded "WW_EMBED(${name}_${architecture}, \"${image}\")\n")
    endforeach()
  endif()
  set_source_files_properties(${folder}/${name}.cpp PROPERTIES OBJECT_DEPENDS "${images}")
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/program.hpp.in ${folder}/${name}.hpp)
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/program.cpp.in ${folder}/${name}.cpp)
  set_source_files_properties(${source} ${folder}/${name}.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_sources(${target} PRIVATE ${source} ${folder}/${name}.cpp ${images})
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
