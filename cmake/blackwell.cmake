# Which formats the `blackwell` engine is built for, as `blackwell_formats`. Each is one of CUTLASS's kernels.

set(family ${VERGLAS_GPUS})
list(FILTER family INCLUDE REGEX "^10[037]$")
if(family)
  set(blackwell_formats nvfp4 mxfp4 mxfp8)
elseif(VERGLAS_TESTS)
  # One is enough to test planning, and to find the instructions in the binary.
  set(blackwell_formats nvfp4)
else()
  return()
endif()

# NVIDIA's package nvidia-cutlass carries the headers.
find_package(Python QUIET COMPONENTS Interpreter)
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('cutlass_library').origin)"
                OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
cmake_path(GET package PARENT_PATH package)
find_path(VERGLAS_CUTLASS cutlass/detail/sm100_blockscaled_layout.hpp PATHS "${package}/source/include" NO_DEFAULT_PATH
          DOC "The include folder of CUTLASS 4.2")

if(NOT VERGLAS_CUTLASS OR CUDAToolkit_VERSION VERSION_LESS 12.9)
  set(severity WARNING)
  if(VERGLAS_REQUIRE_ENGINES)
    set(severity FATAL_ERROR)
  endif()
  message(${severity} "The blackwell engine is left out. It needs nvcc 12.9, and nvidia-cutlass from pip or VERGLAS_CUTLASS")
  set(blackwell_formats "")
endif()
