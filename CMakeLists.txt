cmake_minimum_required(VERSION 3.20)
project(kvpass LANGUAGES C)
add_subdirectory(lib)
