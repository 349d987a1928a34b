# A user's project: the README's program in C and in C++, shared and static.
cmake_minimum_required(VERSION 4.4)
project(readme C CXX)

find_package(st 99 QUIET)
if(st_FOUND)
  message(FATAL_ERROR "a later version was accepted")
endif()
find_package(st 2.0 REQUIRED)
find_package(st REQUIRED)

foreach(language c cc)
  foreach(library st st-static)
    add_executable(${language}-${library} readme.${language})
    target_link_libraries(${language}-${library} st::${library})
  endforeach()
endforeach()
