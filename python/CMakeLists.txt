find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cc)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_DOMAIN verglas NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE verglas)
target_link_options(_core PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/binding/exports.map")

# Outside a wheel build the extension lands in the package's folder, so that python/ can go on PYTHONPATH.
set(package "${CMAKE_CURRENT_SOURCE_DIR}/verglas")
if(SKBUILD)
  set(package "${CMAKE_CURRENT_BINARY_DIR}")
endif()
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
nanobind_add_stub(python_package MODULE _core OUTPUT "${package}/_core.pyi" PYTHON_PATH "${package}" DEPENDS _core
                  INCLUDE_PRIVATE)
install(TARGETS _core LIBRARY DESTINATION verglas COMPONENT python)
install(FILES "${package}/_core.pyi" DESTINATION verglas COMPONENT python)
