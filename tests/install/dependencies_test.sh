# What the shared library needs at run time.
. tests/test.sh

test_libst_needs_only_libc() {
    require_program readelf binutils
    readelf -d "$BUILD/libst.so.1" | sed -n 's/.*NEEDED.*\[\(.*\)\]/\1/p' >"$temp_dir/needed"
    expect_line '^libc\.so' "$temp_dir/needed"
    ! grep -Ev '^(libc\.|ld-|lib[a-z]*san\.)' "$temp_dir/needed" || fail "libst.so.1 needs more than libc"
}

test_a_cxx_exception_runs_the_cleanups_of_the_shared_library() {
    require_program "${CXX:-c++}" g++
    cat >"$temp_dir/throw.cc" <<'END'
#include <st_flow.h>

static void *create_resource(void *attempt_count, st_utime_t)
{
    if (++*static_cast<int *>(attempt_count) == 1)
        throw 1;
    return attempt_count;
}

int main()
{
    int attempt_count = 0;

    st_init();

    st_pool_t pool = st_pool_new(1, create_resource, [](void *) {}, &attempt_count);

    try {
        st_pool_take(pool, 0);
    } catch (int) {
        return st_pool_take(pool, 0) ? 0 : 1;
    }
    return 2;
}
END
    ${CXX:-c++} -I. -Iflow ${EXTRA_CFLAGS:-} -o "$temp_dir/throw" "$temp_dir/throw.cc" -L"$BUILD" -lst
    LD_LIBRARY_PATH=$BUILD ASAN_OPTIONS=detect_leaks=0 "$temp_dir/throw"
}

run_suite "$@"
