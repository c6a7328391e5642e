find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# The project's warnings are for its own code, and nanobind's is compiled in this folder too.
get_directory_property(warnings COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")

# The linter reads these files one by one.
set(CMAKE_UNITY_BUILD OFF)

nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  binding/communicator.cpp
  binding/device_handles.cpp
  binding/dlpack.cpp
  binding/kernel.cpp
  binding/module.cpp
  binding/moe.cpp binding/moe_options.cpp
  binding/rank.cpp
  binding/shareable_memory.cpp
  binding/tensor_reader.cpp)
target_compile_options(_core PRIVATE ${warnings})
target_compile_definitions(_core PRIVATE WW_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE warpwire_internal)

# The package's folder is the prefix: lib/, include/ and bin/ lie inside it.
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
install(TARGETS _core LIBRARY DESTINATION .)

# Python runs a .pth file only if it lies in site-packages itself.
if(SKBUILD)
  install(FILES warpwire-compat.pth _warpwire_compat.py DESTINATION "${SKBUILD_PLATLIB_DIR}")
endif()
