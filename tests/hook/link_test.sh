# Each way of linking libst-hook either works or reports an error.
. tests/test.sh

# build_program ARGUMENT...: builds link_program.c as $temp_dir/program.
build_program() {
    [ -e "$BUILD/libst-hook.a" ] || skip 'needs glibc'
    libraries=$(cd "$BUILD" && pwd)
    ${CC:-cc} -O2 -D_GNU_SOURCE -I. -Ihook -o "$temp_dir/program" tests/hook/link_program.c \
        -L"$libraries" -Wl,-rpath,"$libraries" -pthread "$@"
}

# expect_output EXPECTED ARGUMENT...: builds and runs the program, which must print EXPECTED.
expect_output() {
    expected=$1
    shift
    build_program "$@"
    "$temp_dir/program" >"$temp_dir/out"
    expect_line "^$expected\$" "$temp_dir/out"
}

archives="$BUILD/libst-hook.a $BUILD/libst.a"

test_shared_and_static_libraries_work() {
    expect_output parked -Wl,--as-needed -lst-hook -lst
    expect_output parked "$BUILD/libst-hook.a" -lst
    expect_output parked $archives -no-pie -Wl,--gc-sections
}

test_a_fortified_program_is_hooked_and_still_checked() {
    require_program nm binutils
    expect_output parked -D_FORTIFY_SOURCE=2 -D_FILE_OFFSET_BITS=64 -lst-hook -lst
    nm -u "$temp_dir/program" >"$temp_dir/names"
    ulimit -c 0
    for call in read recv recvfrom poll ppoll; do
        expect_line "__${call}_chk" "$temp_dir/names"
        ! "$temp_dir/program" "$call" 2>"$temp_dir/errors" || fail "$call overran its buffer"
        expect_line 'buffer overflow detected' "$temp_dir/errors"
    done
}

test_address_sanitizer_still_checks_hooked_calls() {
    echo 'int main(void) { return 0; }' | ${CC:-cc} -fsanitize=address -xc -o "$temp_dir/empty" - ||
        skip 'needs libasan'
    for linked in '-lst-hook -lst' "$archives"; do
        expect_output parked -fsanitize=address -U_FORTIFY_SOURCE $linked
        ! "$temp_dir/program" read 2>"$temp_dir/errors" || fail 'read overran its buffer'
        expect_line 'AddressSanitizer: .*buffer-overflow' "$temp_dir/errors"
    done
}

test_hooks_that_no_call_would_reach_are_refused() {
    expect_output refused -Wl,--no-as-needed -lc -lst-hook -lst
    expect_output refused $archives -Wl,--exclude-libs,ALL
}

test_two_copies_of_libst_are_refused() {
    expect_output refused -lst-hook "$BUILD/libst.a"
}

test_a_fully_static_program_reports_an_error() {
    build_program -static $archives 2>/dev/null || return 0 # a link error also passes
    ulimit -c 0
    ! "$temp_dir/program" 2>"$temp_dir/errors" || fail 'the static program exited with status 0'
    expect_line 'needs libc as a shared library' "$temp_dir/errors"
}

run_suite "$@"
