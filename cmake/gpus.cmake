# Which GPUs a build is for. Each architecture adds minutes to it, and so does the `hopper` engine.

execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE present ERROR_QUIET)
string(REPLACE "." "" present "${present}")
string(REPLACE "\n" ";" present "${present}")
list(FILTER present INCLUDE REGEX "^([89]|1[0-9])[0-9]$")
list(REMOVE_DUPLICATES present)

if(present)
  set(has_gpu ON)
  set(gpus ${present})
elseif(VERGLAS_TESTS)
  # Nothing will run on a GPU, and the code only has to compile.
  set(gpus 80)
else()
  # As in a Docker build, whose result runs elsewhere.
  set(gpus 80 90)
endif()
set(VERGLAS_GPUS "${gpus}" CACHE STRING "Compute capabilities that the cuda engine is compiled for")

option(VERGLAS_TWIN "Build the tests that run the blackwell engine's parts on other GPUs" ${has_gpu})

set(with_hopper ON)
if(VERGLAS_PRESENT_ONLY AND NOT present)
  set(VERGLAS_CUDA OFF)
elseif(VERGLAS_PRESENT_ONLY AND NOT 90 IN_LIST present)
  set(with_hopper OFF)
endif()
