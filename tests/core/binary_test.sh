# ELF properties of the built library and programs.
. tests/test.sh

test_the_shared_library_and_programs_keep_the_stack_non_executable() {
    require_program readelf binutils
    for file in "$BUILD/libst.so.1" "$BUILD/tests/core/random_program" "$BUILD/examples/echo"; do
        readelf -lW "$file" >"$temp_dir/headers"
        expect_line 'GNU_STACK.* RW +0' "$temp_dir/headers"
    done
}

test_the_soname_is_that_of_state_threads() {
    require_program readelf binutils
    readelf -d "$BUILD/libst.so.1" >"$temp_dir/dynamic"
    expect_line 'SONAME.*\[libst\.so\.1\]' "$temp_dir/dynamic"
}

run_suite "$@"
