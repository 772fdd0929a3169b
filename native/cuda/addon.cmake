# What CMakeLists.txt needs to know of CUDA.
set_target_properties(${addon} PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static)
# nvcc's own compression of PTX leaves the release's tarball larger than plain text does.
target_compile_options(${addon} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--no-compress>)

# Only the headers: the libraries are opened at run time.
find_path(CUBLASLT_INCLUDE cublasLt.h REQUIRED
  HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ENV CUBLASLT_INCLUDE)
find_path(NVRTC_INCLUDE nvrtc.h REQUIRED
  HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ENV NVRTC_INCLUDE)
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CUBLASLT_INCLUDE} ${NVRTC_INCLUDE})

# scripts/build.mjs narrows this to the machine's own chips, which builds in about half the time.
set(FLASHTRACE_CHIPS "75;80;90;ptx" CACHE STRING
  "Of 75, 80 (which serves 86 and 89), 90, 100 and 120 (which need CUDA 12.8), and ptx for later chips")

# Compiles `source`, which needs compute_<virtual>, for those of the listed chips that are wanted. With
# none of them it keeps the PTX alone, so that the addon still links.
function(compile_for source virtual)
  set(codes "")
  foreach(chip IN LISTS ARGN)
    if(chip IN_LIST FLASHTRACE_CHIPS)
      set(arch ${virtual})
      # compute_75 takes a dozen instructions to round each number to bfloat16.
      if(NOT chip STREQUAL "75" AND NOT source MATCHES "/turing")
        set(arch 80)
      endif()
      string(REPLACE "sm_ptx" "compute_${arch}" code "sm_${chip}")
      # These kernels start early on Hopper, and only compute_90 has the instruction that they wait with,
      # or those that convert float8.
      if(chip STREQUAL "90" AND source MATCHES "/(tile_lists|rotary|reduce|float8_blocks|grouped/launch|skinny/ampere|decode/ampere(_float8)?)\\.cu$")
        set(arch 90)
      endif()
      list(APPEND codes "-gencode=arch=compute_${arch},code=${code}")
    endif()
  endforeach()
  if(NOT codes)
    set(codes "-gencode=arch=compute_${virtual},code=compute_${virtual}")
  endif()
  set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${codes})
endfunction()

foreach(source IN LISTS kernel_sources)
  file(RELATIVE_PATH name ${CMAKE_CURRENT_SOURCE_DIR} ${source})
  if(name MATCHES "/sm90/")
    # wgmma exists only in sm_90a. The warning is for scripts/build.mjs --strict.
    set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS
      -gencode=arch=compute_90a,code=sm_90a -Xptxas=--warn-on-spills)
  elseif(name MATCHES "/turing")
    compile_for(${source} 75 75 90) # Hopper runs every path, so that all can be tested on it.
  elseif(name MATCHES "/ampere")
    compile_for(${source} 80 80 90 100 120 ptx)
  else()
    compile_for(${source} 75 75 80 90 100 120 ptx)
  endif()
endforeach()
