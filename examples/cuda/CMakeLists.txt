# nvcc is slow, and particular about the host's compiler, so this is built only with the tests or by
# name: cmake --build build --target push-from-stream
if(NOT CMAKE_CROSSCOMPILING)
  find_package(CUDAToolkit QUIET)
endif()
if(NOT CUDAToolkit_FOUND)
  message(NOTICE "No CUDA Toolkit: the example push-from-stream is left out. "
                 "GPU buffers work all the same.")
  return()
endif()

set(source ${CMAKE_CURRENT_SOURCE_DIR}/push_from_stream.cu)
add_custom_command(
  OUTPUT push_from_stream.o
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -c -Xcompiler -fPIC -I${PROJECT_SOURCE_DIR}/include
          -o push_from_stream.o ${source}
  DEPENDS ${source}
  VERBATIM)
add_executable(push-from-stream push_from_stream.o)
target_link_libraries(push-from-stream PRIVATE pslite CUDA::cudart_static stdc++)
set_target_properties(push-from-stream PROPERTIES LINKER_LANGUAGE C)
if(NOT PSLITE_BUILD_TESTS)
  set_target_properties(push-from-stream PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
