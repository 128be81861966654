# One file of PTX, from which an export takes the kernels that it needs.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import nvidia.cuda_nvrtc" RESULT_VARIABLE lacks_nvrtc ERROR_QUIET)
if(lacks_nvrtc)
  message(WARNING "Without nvidia-cuda-nvrtc-cu12, --target cuda will have only the portable kernels")
  return()
endif()

set(abi ${PROJECT_SOURCE_DIR}/python/kvpass/targets/kernels/abi.py)
file(GLOB sources CONFIGURE_DEPENDS *.cu *.cuh)
add_custom_command(OUTPUT kernels.ptx COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/build_ptx.py ${abi} kernels.ptx
                   DEPENDS build_ptx.py ${abi} ${sources} VERBATIM)
add_custom_target(ptx ALL DEPENDS kernels.ptx)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kernels.ptx DESTINATION kvpass/targets/cuda/objects)
