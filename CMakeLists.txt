# The CUDA addon, built through cmake-js by scripts/build.mjs. The CPU addon is in binding.gyp.
cmake_minimum_required(VERSION 3.20)
project(flashtrace LANGUAGES CXX CUDA)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

# Only the headers: the libraries are opened at run time.
find_path(CUBLASLT_INCLUDE cublasLt.h REQUIRED
  HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ENV CUBLASLT_INCLUDE)
find_path(NVRTC_INCLUDE nvrtc.h REQUIRED
  HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ENV NVRTC_INCLUDE)

include_directories(native)
include_directories(SYSTEM ${CMAKE_JS_INC} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CUBLASLT_INCLUDE}
  ${NVRTC_INCLUDE})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

file(READ native/sources.json shared_list)
string(REGEX MATCHALL "[a-z_/]+\\.cc" shared_sources "${shared_list}")
list(TRANSFORM shared_sources PREPEND native/)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS native/sources.json)
file(GLOB_RECURSE gpu_sources CONFIGURE_DEPENDS
  native/gpu/*.cc native/gpu/*.cu native/cuda/*.cc native/cuda/*.cu)

add_library(flashtrace_cuda MODULE ${shared_sources} ${gpu_sources} ${CMAKE_JS_SRC})
set_target_properties(flashtrace_cuda PROPERTIES PREFIX "" SUFFIX ".node" CUDA_ARCHITECTURES OFF)
target_compile_definitions(flashtrace_cuda PRIVATE NAPI_CPP_EXCEPTIONS NAPI_VERSION=8)
target_link_libraries(flashtrace_cuda PRIVATE ${CMAKE_JS_LIB} ${CMAKE_DL_LIBS})

# scripts/build.mjs narrows this to the machine's own chips, which builds in about half the time.
set(FLASHTRACE_CHIPS "75;80;90;ptx" CACHE STRING "Of 75, 80 (which serves 86 and 89), 90, and ptx for later chips")

# Compiles `source` as compute_<virtual>, for those of the listed chips that are wanted. With none of
# them it keeps the PTX alone, so that the addon still links.
function(compile_for source virtual)
  set(codes "")
  foreach(chip IN LISTS ARGN)
    if(chip IN_LIST FLASHTRACE_CHIPS)
      string(REPLACE "sm_ptx" "compute_${virtual}" code "sm_${chip}")
      list(APPEND codes "-gencode=arch=compute_${virtual},code=${code}")
    endif()
  endforeach()
  if(NOT codes)
    set(codes "-gencode=arch=compute_${virtual},code=compute_${virtual}")
  endif()
  set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${codes})
endfunction()

list(FILTER gpu_sources INCLUDE REGEX "\\.cu$")
foreach(source IN LISTS gpu_sources)
  file(RELATIVE_PATH name ${CMAKE_CURRENT_SOURCE_DIR} ${source})
  if(name MATCHES "/sm90/")
    # wgmma exists only in sm_90a. The warning is for scripts/build.mjs --strict.
    set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
    if(name MATCHES "/plain_")
      set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS -Xptxas=--warn-on-spills)
    endif()
  elseif(name MATCHES "/turing")
    compile_for(${source} 75 75 90) # Hopper runs every path, so that all can be tested on it.
  elseif(name MATCHES "/ampere")
    compile_for(${source} 80 80 90 ptx)
  else()
    compile_for(${source} 75 75 80 90 ptx)
  endif()
endforeach()
