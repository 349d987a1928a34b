# Comparisons with State Threads 1.9, as Debian's libst-dev installs it.
. tests/test.sh

# build_with_original PROGRAM OUTPUT ARGUMENT...: compiles PROGRAM against the original's header.
build_with_original() {
    # This library may be installed under the same path; only the original has this symbol.
    grep -qs _st_this_vp /usr/lib/libst.a || skip "needs libst-dev"
    source=tests/core/$1.c output=$2
    shift 2
    ${CC:-cc} -std=c23 -D_GNU_SOURCE -O1 -o "$temp_dir/$output" "$source" "$@" ||
        skip "needs libst-dev for this compiler"
}

# check_same_output PROGRAM ARGUMENTS COMMAND...: COMMAND prints what PROGRAM does on the original.
check_same_output() {
    program=$1 arguments=$2
    shift 2
    build_with_original "$program" original /usr/lib/libst.a
    "$temp_dir/original" $arguments >"$temp_dir/expected"
    expect_line '^done$' "$temp_dir/expected"
    "$@" $arguments >"$temp_dir/actual"
    cmp -s "$temp_dir/expected" "$temp_dir/actual" ||
        fail "$(diff -U 20 -F '^seed' "$temp_dir/expected" "$temp_dir/actual" | head -n 50)"
}

test_random_programs_give_the_same_trace() {
    check_same_output random_program '1 3000' ${EMULATOR:-} "$BUILD/tests/core/random_program"
}

test_every_wait_has_the_same_result_and_errno() {
    check_same_output wait_outcomes '' ${EMULATOR:-} "$BUILD/tests/core/wait_outcomes"
}

test_a_program_linked_to_the_original_runs_on_this_shared_library() {
    build_with_original random_program dynamic ${EXTRA_CFLAGS:-} /usr/lib/libst.so
    LD_LIBRARY_PATH=$BUILD ldd "$temp_dir/dynamic" >"$temp_dir/libraries"
    expect_line "$BUILD/libst.so.1" "$temp_dir/libraries"
    check_same_output random_program '1 300' env LD_LIBRARY_PATH="$BUILD" "$temp_dir/dynamic"
}

run_suite "$@"
