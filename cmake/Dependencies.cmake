# Finds the libraries that warpwire is built with. Each becomes a target warpwire_<name>.

find_package(Threads REQUIRED)

# warpwire_depend_on(<name> <its target> <its target for headers alone> <Debian package> <GitHub repository> <commit>)
#
# A wheel has to run where these are not installed, so it takes their headers alone. pip cannot install system
# packages, so a wheel's build downloads those that are missing.
function(warpwire_depend_on name target header_target package repository commit)
  add_library(warpwire_${name} INTERFACE)
  if(NOT SKBUILD)
    find_package(${name} REQUIRED)
    target_link_libraries(warpwire_${name} INTERFACE ${target})
    return()
  endif()

  find_package(${name} QUIET)
  if(TARGET ${header_target})
    # Not its libraries: spdlog's headers would bring in fmt's shared one.
    get_property(includes TARGET ${header_target} PROPERTY INTERFACE_INCLUDE_DIRECTORIES)
    get_property(definitions TARGET ${header_target} PROPERTY INTERFACE_COMPILE_DEFINITIONS)
    target_compile_definitions(warpwire_${name} INTERFACE ${definitions})
  else()
    message(WARNING "${name} is not installed, so it is downloaded. Without access to GitHub, install ${package}.")
    include(FetchContent)
    FetchContent_Declare(${name} URL https://github.com/${repository}/archive/${commit}.tar.gz
                         SOURCE_SUBDIR not-built)
    FetchContent_MakeAvailable(${name})
    FetchContent_GetProperties(${name} SOURCE_DIR source)
    set(includes ${source}/include)
  endif()
  target_include_directories(warpwire_${name} SYSTEM INTERFACE ${includes})
endfunction()

# The commits are those of fmt 10.2.1, spdlog 1.13.0, CLI11 2.4.2 and nlohmann-json 3.11.3.
warpwire_depend_on(fmt fmt::fmt fmt::fmt-header-only libfmt-dev
                   fmtlib/fmt e69e5f977d458f2650bb346dadf2ad30c5320281)
warpwire_depend_on(spdlog spdlog::spdlog spdlog::spdlog_header_only libspdlog-dev
                   gabime/spdlog 7c02e204c92545f869e2f04edaab1f19fe8b19fd)
warpwire_depend_on(CLI11 CLI11::CLI11 CLI11::CLI11 libcli11-dev
                   CLIUtils/CLI11 6c7b07a878ad834957b98d0f9ce1dbe0cb204fc9)
warpwire_depend_on(nlohmann_json nlohmann_json::nlohmann_json nlohmann_json::nlohmann_json nlohmann-json3-dev
                   nlohmann/json 9cca280a4d0ccf0c08f47a99aa71d1b0e52f8d03)
if(SKBUILD)
  target_compile_definitions(warpwire_fmt INTERFACE FMT_HEADER_ONLY=1)
endif()
