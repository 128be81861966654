# One relocatable object per instruction set. An export links one of them into its module.
option(KVPASS_TESTING "Treat warnings as errors, and build shared libraries for the tests to load" OFF)

set(CMAKE_C_STANDARD 11)
set(abi ${PROJECT_SOURCE_DIR}/python/kvpass/targets/kernels/abi.py)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
add_custom_command(OUTPUT abi.h COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/abi_header.py ${abi} abi.h
                   DEPENDS abi_header.py ${abi} VERBATIM)
add_custom_target(abi DEPENDS abi.h)
include_directories(${CMAKE_CURRENT_BINARY_DIR})
set(sources attend_f32.c attend_i16.c attention.c cache.c convolve.c embedding.c epilogue.c freestanding.c gemm.c gemm_tile.c gemv.c
            linear.c pack_inputs.c scan.c spans.c tile.c unpack.c)

# IREE's executables have no libc, so nothing may turn into a call to sqrtf, and no loop into one to memcpy.
add_compile_options(-O2 -ffreestanding -fPIC -fno-stack-protector -fno-math-errno -ffp-contract=fast
                    -fno-asynchronous-unwind-tables -Wall -Wextra -Wshadow -Wvla -Wframe-larger-than=98304)
# Where the tile's inner loop happens to start is otherwise worth a fifth of a prefill's time.
add_compile_options(-falign-loops=64)
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-fno-tree-loop-distribute-patterns)
endif()
if(KVPASS_TESTING)
  add_compile_options(-Werror)
endif()

function(add_kernels isa)
  if(KVPASS_TESTING)
    add_library(${isa} SHARED ${sources})
    target_link_options(${isa} PRIVATE -nostdlib -Wl,--no-undefined)
  else()
    add_executable(${isa} ${sources})
    set_target_properties(${isa} PROPERTIES SUFFIX .o C_VISIBILITY_PRESET hidden)
    target_link_options(${isa} PRIVATE -r -nostdlib)
    install(FILES $<TARGET_FILE:${isa}> DESTINATION kvpass/targets/cpu/objects)
  endif()
  target_compile_options(${isa} PRIVATE ${ARGN})
  add_library(${isa}_probes MODULE probes.c)
  target_compile_options(${isa}_probes PRIVATE ${ARGN})
  add_dependencies(${isa} abi)
  add_dependencies(${isa}_probes abi)
  target_link_options(${isa}_probes PRIVATE -nostdlib)
  install(FILES $<TARGET_FILE:${isa}_probes> DESTINATION kvpass/runtime/probes RENAME ${isa}.so)
endfunction()

if(CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
  add_library(pack_bf12 MODULE pack_bf12.c)
  add_dependencies(pack_bf12 abi)
  target_compile_options(pack_bf12 PRIVATE -O3)
  install(FILES $<TARGET_FILE:pack_bf12> DESTINATION kvpass/ir/native RENAME pack_bf12.so)
  add_library(exchange MODULE exchange.c heartbeat.c)
  install(FILES $<TARGET_FILE:exchange> DESTINATION kvpass/runtime/native RENAME exchange.so)
  add_library(channels MODULE channels.c)
  target_link_options(channels PRIVATE "LINKER:-soname,libmpi.so")
  install(FILES $<TARGET_FILE:channels> DESTINATION kvpass/runtime/native RENAME channels.so)
  add_library(vulkan_signals MODULE vulkan_signals.c)
  target_link_libraries(vulkan_signals PRIVATE ${CMAKE_DL_LIBS})
  install(FILES $<TARGET_FILE:vulkan_signals> DESTINATION kvpass/runtime/native RENAME vulkan_signals.so)
endif()

# IREE links ELF objects only. Elsewhere the package has no kernels, and exports use generated code.
if(CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF" AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_compile_options(-mno-outline-atomics -ffixed-x18)
  if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
    add_compile_options(-fno-schedule-insns)  # which moves a tile's loads up until its totals spill
  endif()
  add_kernels(portable)
  add_kernels(neon -DKVPASS_NEON)
  add_kernels(neondot -DKVPASS_NEON -march=armv8.2-a+dotprod)
  add_kernels(neoni8mm -DKVPASS_NEON -march=armv8.2-a+dotprod+i8mm+bf16)
elseif(CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
  add_kernels(portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_kernels(avx2 -DKVPASS_AVX2 -mavx2 -mfma -mf16c)
    add_kernels(avx512 -DKVPASS_AVX512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw)
    add_kernels(avx512vnni -DKVPASS_AVX512 -DKVPASS_VNNI -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512vnni)
  endif()
  find_program(KVPASS_ARM_COMPILER aarch64-linux-gnu-gcc DOC "Lets this host export for Arm")
  if(KVPASS_ARM_COMPILER AND NOT KVPASS_TESTING)
    include(ExternalProject)
    ExternalProject_Add(arm SOURCE_DIR ${PROJECT_SOURCE_DIR} BINARY_DIR ${CMAKE_CURRENT_BINARY_DIR}/arm
                        BUILD_ALWAYS ON INSTALL_COMMAND ""
                        CMAKE_ARGS -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_FLAGS=
                                   -DCMAKE_C_COMPILER=${KVPASS_ARM_COMPILER} -DPython_EXECUTABLE=${Python_EXECUTABLE}
                        BUILD_COMMAND ${CMAKE_COMMAND} --build . --target neon neondot neoni8mm)
    foreach(isa neon neondot neoni8mm)
      install(FILES ${CMAKE_CURRENT_BINARY_DIR}/arm/lib/${isa}.o DESTINATION kvpass/targets/cpu/objects)
    endforeach()
  endif()
endif()
