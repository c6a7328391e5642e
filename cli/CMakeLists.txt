# The benchmark is a library, since the baselines and the tests use it too.
add_library(warpwire_bench STATIC
  bench/channel_bench.cpp
  bench/channel_report.cpp
  bench/collective_bench.cpp
  bench/config.cpp
  bench/exchange_rig.cpp
  bench/floor.cpp
  bench/moe_bench.cpp
  bench/network_floor.cpp
  bench/patterns.cpp
  bench/report.cpp
  bench/router_log.cpp
  bench/stopwatch.cpp
  bench/workload.cpp)
target_include_directories(warpwire_bench PUBLIC .)
target_link_libraries(warpwire_bench PUBLIC warpwire_internal PRIVATE warpwire_nlohmann_json)
warpwire_add_program(warpwire_bench bench_program bench/device/kernels.cpp)

add_executable(warpwire_cli
  main.cpp
  bench_command.cpp
  doctor_command.cpp
  run_command.cpp
  doctor/amd_traps.cpp
  doctor/environment.cpp
  doctor/examine.cpp
  doctor/json.cpp
  doctor/nvidia_links.cpp
  doctor/runtimes.cpp
  doctor/text.cpp
  doctor/trials.cpp)
set_target_properties(warpwire_cli PROPERTIES OUTPUT_NAME warpwire)
target_compile_definitions(warpwire_cli PRIVATE WW_VERSION="${PROJECT_VERSION}")
target_compile_options(warpwire_cli PRIVATE ${WARPWIRE_QUICK_FLAGS})
target_link_libraries(warpwire_cli PRIVATE warpwire_bench warpwire_CLI11 warpwire_nlohmann_json ${CMAKE_DL_LIBS})
