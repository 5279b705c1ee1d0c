include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
                     FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

# Test code is not worth optimising hard, and the sanitizers are for the library.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1> $<$<BOOL:${VERGLAS_SANITIZE}>:-fno-sanitize=all>)

file(GLOB support CONFIGURE_DEPENDS support/*.cc)
add_library(test_support STATIC ${support})
target_include_directories(test_support PUBLIC . "${PROJECT_SOURCE_DIR}/src")
target_compile_definitions(test_support PUBLIC VERGLAS_HAS_CUDA=$<BOOL:${VERGLAS_CUDA}>
                           PRIVATE VERGLAS_SANITIZE=$<BOOL:${VERGLAS_SANITIZE}>)
target_link_libraries(test_support PUBLIC verglas GTest::gmock GTest::gtest_main)

# Installs the library, then builds and runs a separate project against it.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
if(NOT VERGLAS_SANITIZE)
  add_test(NAME install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}" --component library)
  add_test(NAME installed COMMAND "${CMAKE_CTEST_COMMAND}" --build-and-test "${CMAKE_CURRENT_SOURCE_DIR}/installed"
           "${CMAKE_CURRENT_BINARY_DIR}/installed" --build-generator "${CMAKE_GENERATOR}"
           --build-options "-DCMAKE_PREFIX_PATH=${prefix}" --test-command "${CMAKE_CTEST_COMMAND}" --output-on-failure)
  set_tests_properties(install PROPERTIES FIXTURES_SETUP prefix)
  set_tests_properties(installed PROPERTIES FIXTURES_REQUIRED prefix)
endif()

# No function or table of one instruction set can stand in for that of another, or for a program's own.
foreach(isa IN LISTS isas)
  add_test(NAME ${isa}_symbols COMMAND "${CMAKE_NM}" --extern-only --defined-only --demangle "${PROJECT_BINARY_DIR}/src/${isa}.o")
  set_tests_properties(${isa}_symbols PROPERTIES PASS_REGULAR_EXPRESSION " T verglas::cpu::${isa}::kernels\\(\\)"
                       FAIL_REGULAR_EXPRESSION " [BDRVW] ; T .* T ")
endforeach()

# Runs an example under a stand-in for a profiler.
if(VERGLAS_CUDA)
  add_library(print_ranges MODULE nvtx/print_ranges.cu)
  add_test(NAME nvtx COMMAND own_engine)
  set_tests_properties(nvtx PROPERTIES ENVIRONMENT "NVTX_INJECTION64_PATH=$<TARGET_FILE:print_ranges>"
                       PASS_REGULAR_EXPRESSION "domain verglas\n\\[rms_norm: cpu/[a-z_]+\\]\n\\[softcap: mine/softcap\\]\n")
endif()

# The time of these runs is in the library and in test_support, so the cases themselves only need to compile quickly.
if(VERGLAS_SANITIZE)
  add_compile_options(-O0)
endif()

# One program for each folder that has *_test.cc files: <folder>_test.
file(GLOB folders CONFIGURE_DEPENDS */*_test.cc)
list(TRANSFORM folders REPLACE ".*/([^/]+)/[^/]+$" "\\1")
list(REMOVE_DUPLICATES folders)
if(NOT (VERGLAS_TWIN AND blackwell_formats))
  list(REMOVE_ITEM folders blackwell)
endif()
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  add_executable(${folder}_test ${sources})
  target_link_libraries(${folder}_test PRIVATE test_support)
  add_test(NAME ${folder} COMMAND ${folder}_test)
endforeach()

if(TARGET blackwell_test)
  add_library(twin OBJECT blackwell/twin.cu)
  set_target_properties(twin PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_sources(blackwell_test PRIVATE blackwell/stand_in.cu $<TARGET_OBJECTS:twin>)
  get_target_property(architectures verglas_cuda CUDA_ARCHITECTURES)
  set_target_properties(blackwell_test PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_link_libraries(twin PRIVATE test_support)
  foreach(target twin blackwell_test)
    target_include_directories(${target} SYSTEM PRIVATE "${VERGLAS_CUTLASS}")
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  endforeach()
endif()
