# A user's project, built against the installed package alone.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(warpwire 0.1 REQUIRED)
foreach(program readme 02_signals)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE warpwire::warpwire)
endforeach()
