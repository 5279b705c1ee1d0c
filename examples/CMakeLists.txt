add_executable(gdn_prefill gdn_prefill.cc)
target_link_libraries(gdn_prefill PRIVATE verglas)
target_compile_definitions(gdn_prefill PRIVATE WITH_CUDA=$<BOOL:${VERGLAS_CUDA}>)
add_test(NAME gdn_prefill COMMAND gdn_prefill 256)
