cmake_minimum_required(VERSION 3.26)
project(installed LANGUAGES CXX)

find_package(verglas REQUIRED)
add_executable(first_graph ../../examples/first_graph.cc)
target_link_libraries(first_graph PRIVATE verglas::verglas)

add_executable(own_engine ../../examples/own_engine.cc)
target_link_libraries(own_engine PRIVATE verglas::verglas)

add_executable(hybrid_block ../../examples/hybrid_block.cc)
target_link_libraries(hybrid_block PRIVATE verglas::verglas)

enable_testing()
add_test(NAME first_graph COMMAND first_graph)
add_test(NAME own_engine COMMAND own_engine)
add_test(NAME hybrid_block COMMAND hybrid_block 32)
add_test(NAME exports COMMAND "${CMAKE_NM}" --dynamic --defined-only --demangle $<TARGET_FILE:verglas::verglas>)
set_tests_properties(exports PROPERTIES PASS_REGULAR_EXPRESSION "verglas::Graph::plan"
                     FAIL_REGULAR_EXPRESSION " [A-Za-z] (cuda|std::|verglas::(cpu|cuda_engine|gpu|hopper|host|reference)::)")
