# The make targets and variables that projects which bundle State Threads depend on.
. tests/install/source_tree.sh

# create_logging_wrapper TOOL: creates $temp_dir/TOOL, which logs its arguments to $temp_dir/TOOL.log.
create_logging_wrapper() {
    printf '#!/bin/sh\necho "$*" >>"$0.log"\nexec %s "$@"\n' "$1" >"$temp_dir/$1"
    chmod +x "$temp_dir/$1"
}

test_linux_debug_accepts_the_make_variables_of_state_threads() {
    enter_copy
    cp ../readme.c shout.c # a user's program, which must not be linked into the library
    create_logging_wrapper cc
    create_logging_wrapper ar
    mkdir "LINUX_$(uname -r)_DBG"
    touch "LINUX_$(uname -r)_DBG/libst.so" # from an earlier build; -lst would prefer it
    EXTRA_CFLAGS='-O0 -DMD_HAVE_EPOLL -DMALLOC_STACK -DMD_ASAN -DMD_VALGRIND -DDEBUG_STATS' \
        make linux-debug STATIC_ONLY=yes CC="$temp_dir/cc" AR="$temp_dir/ar" LD=ld RANLIB=ranlib
    expect_line 'DMALLOC_STACK.* md\.S$' "$temp_dir/cc.log"
    expect_line 'DMALLOC_STACK.* sched\.c$' "$temp_dir/cc.log"
    expect_line 'libst\.a' "$temp_dir/ar.log"
    [ "$(readlink obj)" = "LINUX_$(uname -r)_DBG" ] || fail "obj points to $(readlink obj)"
    [ "$(echo obj/lib*)" = obj/libst.a ] || fail "expected only obj/libst.a, found $(echo obj/lib*)"

    # st.h and libst.a are sufficient, whichever parts a program uses.
    mkdir ../vendor
    cp obj/st.h obj/libst.a ../vendor
    cd ..
    cc -Ivendor -o program readme.c -Wl,--whole-archive vendor/libst.a -Wl,--no-whole-archive -ldl -lpthread
    expect_program_runs ./program

    # SRS is C++98, and older programs are C89.
    printf '#include <st.h>\nint main(void) { return st_init() || st_usleep(ST_UTIME_NO_WAIT); }\n' >old.c
    for compiler in 'cc -xc' $(command -v c++); do
        $compiler -ansi -pedantic -Wno-long-long -Werror -Ivendor old.c -xnone vendor/libst.a -ldl -lpthread
        ./a.out
    done
}

test_linux_optimized_builds_the_shared_library_and_clean_removes_all_output() {
    enter_copy
    find . | sort >../before
    mkdir LINUX_older_DBG
    ln -s LINUX_older_DBG obj
    make -j2 linux-optimized EXTRA_CFLAGS='-g0 -flto'
    [ "$(readlink obj)" = "LINUX_$(uname -r)_OPT" ] || fail "obj points to $(readlink obj)"
    cc -Iobj -o ../shared ../readme.c -Lobj -lst
    expect_program_runs ../shared "$PWD/obj"
    cc -O2 -flto -Iobj -o ../static ../readme.c obj/libst.a -ldl -lpthread
    expect_program_runs ../static
    make clean
    find . | sort | diff ../before -
}

test_clean_ignores_the_build_environment_variable() {
    enter_copy
    mkdir ../other
    BUILD=../other make clean
    [ -d ../other ] || fail 'make clean removed the directory in the environment variable BUILD'
}

# expect_compile_count COUNT SETTING...: make with those settings compiles COUNT of two objects.
expect_compile_count() {
    expected_count=$1
    shift
    make build/obj/key.o build/obj/md.o "$@" >"$temp_dir/out"
    [ "$(grep -c ' -c ' "$temp_dir/out")" = "$expected_count" ] || fail "with $*: $(cat "$temp_dir/out")"
}

test_only_changed_settings_cause_a_rebuild() {
    enter_copy
    expect_compile_count 2
    expect_compile_count 0
    for setting in CC='cc -pipe' CFLAGS=-O0 CPPFLAGS=-DX LDFLAGS=-s "EXTRA_CFLAGS=-DX='\"a  b\\n\"'"; do
        expect_compile_count 2 "$setting"
        expect_compile_count 0 "$setting"
        expect_compile_count 2
    done
}

run_suite "$@"
