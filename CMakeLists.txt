# The CUDA and HIP addons, built through cmake-js by scripts/build.mjs. The CPU addon is in binding.gyp.
cmake_minimum_required(VERSION 3.20)
set(FLASHTRACE_BACKEND cuda CACHE STRING "cuda or hip")
string(TOUPPER ${FLASHTRACE_BACKEND} language)
project(flashtrace LANGUAGES CXX ${language})

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_${language}_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_${language}_VISIBILITY_PRESET hidden)

include_directories(native)
include_directories(SYSTEM ${CMAKE_JS_INC})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

file(READ native/sources.json shared_list)
string(REGEX MATCHALL "[a-z_/]+\\.cc" shared_sources "${shared_list}")
list(TRANSFORM shared_sources PREPEND native/)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS native/sources.json)
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS native/gpu/*.cc native/${FLASHTRACE_BACKEND}/*.cc)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS native/gpu/*.cu native/${FLASHTRACE_BACKEND}/*.cu)

set(addon flashtrace_${FLASHTRACE_BACKEND})
add_library(${addon} MODULE ${shared_sources} ${host_sources} ${kernel_sources} ${CMAKE_JS_SRC})
set_target_properties(${addon} PROPERTIES PREFIX "" SUFFIX ".node")
target_compile_definitions(${addon} PRIVATE NAPI_CPP_EXCEPTIONS NAPI_VERSION=8)
target_link_libraries(${addon} PRIVATE ${CMAKE_JS_LIB} ${CMAKE_DL_LIBS})

include(native/${FLASHTRACE_BACKEND}/addon.cmake)
