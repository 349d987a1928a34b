# The C++ hooks with each way of linking libst-hook and libstdc++, and under ThreadSanitizer.
. tests/test.sh

export TSAN_OPTIONS=atexit_sleep_ms=0
archives="$BUILD/libst-hook.a $BUILD/libst.a"
suite_objects="$BUILD/obj/tests/hook/cxx_test.o $BUILD/obj/tests/test.o $BUILD/obj/tests/support.o"

# link_program COMPILER OUTPUT ARGUMENT...: builds $temp_dir/OUTPUT.
link_program() {
    [ -e "$BUILD/libst-hook.a" ] || skip 'needs glibc'
    require_program g++ g++
    require_program nm binutils
    ! nm "$BUILD/libst.a" | grep -Eq ' U __(asan|tsan)_init' || skip 'needs a libst.a without sanitizers'
    compiler=$1 output=$2
    shift 2
    libraries=$(cd "$BUILD" && pwd)
    $compiler -D_GNU_SOURCE -I. -Iflow -Ihook -pthread -o "$temp_dir/$output" \
        -L"$libraries" -Wl,-rpath,"$libraries" "$@"
}

# run_cxx_suite REGEX EXCLUDED_REGEX ARGUMENT...: links cxx_test, and runs the selected tests.
run_cxx_suite() {
    selected=$1 excluded=$2
    shift 2
    link_program g++ cxx_test "$@" -latomic
    T=$selected EXCEPT=$excluded JOBS=2 sh tests/run "$temp_dir/cxx_test"
}

test_the_shared_library_parks() {
    run_cxx_suite . '' $suite_objects -lst-hook -lst
}

test_a_static_libstdcxx_parks() {
    run_cxx_suite on_one_vp '' $suite_objects $archives -static-libstdc++ -static-libgcc
    run_cxx_suite on_one_vp '' $suite_objects -lst-hook -lst -static-libstdc++
}

# This is the reference for the suite's expected results.
test_the_functions_of_libstdcxx_pass_the_same_tests() {
    run_cxx_suite on_pthreads '' $suite_objects "$(g++ -print-file-name=libstdc++.so)" -lst-hook -lst
}

test_a_program_that_hides_the_hooks_still_runs_on_pthreads() {
    run_cxx_suite on_pthreads '' $suite_objects $archives -Wl,--exclude-libs,ALL
}

test_thread_sanitizer_finds_no_races() {
    link_program g++ suite.o -std=c++23 -g1 -fsanitize=thread -c tests/hook/cxx_test.cc
    objects="$temp_dir/suite.o ${suite_objects#* }"
    run_cxx_suite . '' -fsanitize=thread $objects $archives
    # libtsan precedes a shared libst-hook, and has its own guards, once-routines and conditions.
    run_cxx_suite . 'static_guard|call_once|async|condition' -fsanitize=thread $objects -lst-hook -lst
}

test_a_c_program_needs_no_libstdcxx_but_can_load_it() {
    link_program g++ library.so -std=c++23 -shared -fPIC tests/hook/cxx_library.cc
    for linked in '-lst-hook -lst' "$archives -rdynamic"; do
        link_program gcc loader tests/hook/cxx_loader.c $linked
        ! ldd "$temp_dir/loader" | grep -F 'libstdc++' || fail 'the C program needs libstdc++'
        "$temp_dir/loader" "$temp_dir/library.so" wait_for_peer
        "$temp_dir/loader" "$temp_dir/library.so" retry_call_once
    done
}

test_a_private_copy_of_libstdcxx_wakes_a_green_thread() {
    echo '{ global: start_delayed_future; local: *; };' >"$temp_dir/exports.map"
    link_program g++ library.so -std=c++23 -shared -fPIC tests/hook/cxx_library.cc \
        -static-libstdc++ -Wl,--version-script="$temp_dir/exports.map"
    link_program g++ program -xc++ - -xnone "$temp_dir/library.so" -lst-hook -lst <<'END'
#include <future>
#include <st_hook.h>

extern "C" void start_delayed_future(std::future<int> *future);

int main()
{
    std::future<int> future;

    if (st_init() < 0 || st_hook_enable(1) < 0)
        return 1;
    start_delayed_future(&future);
    return future.get() != 1;
}
END
    "$temp_dir/program"
}

run_suite "$@"
