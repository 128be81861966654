cmake_minimum_required(VERSION 3.20)
project(kvpass LANGUAGES C)

option(KVPASS_SANITIZE "Build the tests' shared libraries with gcc's AddressSanitizer and UBSan" OFF)
if(KVPASS_SANITIZE)
  # -w: the checks enlarge stack frames, and the plain build has had the warnings.
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g -w)
  link_libraries(asan ubsan c)
endif()

add_subdirectory(lib)
if(NOT KVPASS_TESTING AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(lib/cuda)
endif()
