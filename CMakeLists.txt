# The CUDA addon, built through cmake-js by scripts/build.mjs. The CPU addon is in binding.gyp.
cmake_minimum_required(VERSION 3.20)
project(flashtrace LANGUAGES CXX CUDA)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

# Only the header: the library is opened at run time.
find_path(CUBLASLT_INCLUDE cublasLt.h REQUIRED
  HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ENV CUBLASLT_INCLUDE)

include_directories(native)
include_directories(SYSTEM ${CMAKE_JS_INC} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CUBLASLT_INCLUDE})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

file(READ native/sources.json shared_list)
string(REGEX MATCHALL "[a-z_/]+\\.cc" shared_sources "${shared_list}")
list(TRANSFORM shared_sources PREPEND native/)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS native/sources.json)
file(GLOB gpu_sources CONFIGURE_DEPENDS native/gpu/*.cc native/gpu/*.cu native/cuda/*.cc)
file(GLOB sm90_sources CONFIGURE_DEPENDS native/cuda/sm90/*.cc native/cuda/sm90/*.cu)

# wgmma exists only in sm_90a. The report of ptxas is what scripts/build.mjs --strict reads.
add_library(sm90 OBJECT ${sm90_sources})
set_target_properties(sm90 PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(sm90 PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;-Xptxas=--warn-on-spills>")

add_library(flashtrace_cuda MODULE ${shared_sources} ${gpu_sources} ${CMAKE_JS_SRC})
set_target_properties(flashtrace_cuda PROPERTIES
  PREFIX "" SUFFIX ".node" CUDA_ARCHITECTURES "75-virtual;90-real")
target_compile_definitions(flashtrace_cuda PRIVATE NAPI_CPP_EXCEPTIONS NAPI_VERSION=8)
target_link_libraries(flashtrace_cuda PRIVATE sm90 ${CMAKE_JS_LIB} ${CMAKE_DL_LIBS})
