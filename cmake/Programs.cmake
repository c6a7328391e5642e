set(WARPWIRE_KERNELS_FROM "" CACHE PATH "Another build of these sources, whose GPU kernels this one takes")

# Adds a GPU's image of a program to `images` and `embedded`. The command gets its -o and its source from here.
macro(warpwire_add_image symbol file)
  set(image ${folder}/${file})
  if(WARPWIRE_KERNELS_FROM)
    string(REPLACE ${PROJECT_BINARY_DIR} ${WARPWIRE_KERNELS_FROM} image ${image})
  else()
    add_custom_command(
      OUTPUT ${image}
      COMMAND ${ARGN} "${includes}" -o ${image} ${source}
      DEPENDS ${source}
      DEPFILE ${image}.d
      COMMENT "Compiling ${file}"
      COMMAND_EXPAND_LISTS VERBATIM)
  endif()
  list(APPEND images ${image})
  string(APPEND embedded "WW_EMBED(${symbol}, \"${image}\")\n")
endmacro()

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
    set(cuda_image ${name}_cuda)
    warpwire_add_image(${cuda_image} ${name}.fatbin
                       ${CMAKE_CUDA_COMPILER} -x cu -std=c++20 -O3 --fatbin --threads 0 ${WARPWIRE_GENCODE}
                       $<$<BOOL:${WARPWIRE_WERROR}>:--Werror=all-warnings> -MD -MF ${folder}/${name}.fatbin.d)
  endif()
  set(hip_count 0)
  set(hip_images "")
  if(WARPWIRE_WITH_HIP)
    foreach(architecture IN LISTS WARPWIRE_GFX)
      set(code ${name}.${architecture}.hsaco)
      # Clang passes over -MD when it compiles for the device alone.
      warpwire_add_image(${name}_${architecture} ${code}
                         ${WARPWIRE_HIP_COMMAND} --offload-arch=${architecture} $<$<BOOL:${WARPWIRE_WERROR}>:-Werror>
                         -Xclang -dependency-file -Xclang ${folder}/${code}.d -Xclang -MT -Xclang ${folder}/${code})
      math(EXPR hip_count "${hip_count} + 1")
      string(APPEND hip_images "HipImage{\"${architecture}\", ${name}_${architecture}}, ")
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
  target_compile_options(${name}_cuda PRIVATE -std=c++20 ${WARPWIRE_TWIN_GENCODE})
  target_link_libraries(${name}_cuda PRIVATE warpwire::warpwire)
endfunction()
