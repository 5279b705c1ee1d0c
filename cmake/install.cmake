# What `cmake --install` gives: the headers, a shared library that exports only what they declare, and a package for
# `find_package(verglas)`. The CUDA runtime is inside the library, so its users need no CUDA toolkit.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(whole "${PROJECT_BINARY_DIR}/src/verglas.o")
set(exports "${CMAKE_CURRENT_LIST_DIR}/exports.map")
set_source_files_properties("${whole}" PROPERTIES GENERATED ON)
add_library(verglas_shared SHARED "${whole}")
set_target_properties(verglas_shared PROPERTIES LINKER_LANGUAGE CXX OUTPUT_NAME verglas EXPORT_NAME verglas
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
                      LINK_DEPENDS "${exports}")
target_compile_features(verglas_shared INTERFACE cxx_std_20)
target_link_libraries(verglas_shared PRIVATE verglas)
target_link_options(verglas_shared PRIVATE "LINKER:--version-script=${exports}")

set(package "${CMAKE_INSTALL_LIBDIR}/cmake/verglas")
write_basic_package_version_file(verglas-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS verglas_shared EXPORT verglas LIBRARY COMPONENT library INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/verglas TYPE INCLUDE COMPONENT library)
install(EXPORT verglas NAMESPACE verglas:: FILE verglas-config.cmake DESTINATION "${package}" COMPONENT library)
install(FILES "${PROJECT_BINARY_DIR}/verglas-config-version.cmake" DESTINATION "${package}" COMPONENT library)
