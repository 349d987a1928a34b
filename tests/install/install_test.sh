# Installing from the tarball and from a clone, and building against the installation.
. tests/install/source_tree.sh

# Commits a copy of the sources, clones that as $temp_dir/clone, and changes to it.
enter_clone() {
    for tool in git cmake pkg-config g++; do
        require_program $tool $tool
    done
    enter_copy
    unset $(git rev-parse --local-env-vars)
    export GIT_CONFIG_GLOBAL=/dev/null
    git init -q
    git add .
    git -c user.name=test -c user.email=test@localhost commit -q -m sources
    git clone -q . ../clone
    cd ../clone
}

# build_with_pkg_config COMPILER SOURCE PACKAGE LIBDIR. The output of pkg-config is shell-quoted.
build_with_pkg_config() {
    eval "$1 -o shared $2 $(pkg-config --cflags --libs "$3")"
    expect_program_runs ./shared "$4"
    eval "$1 -o static $2 -Wl,-Bstatic $(pkg-config --static --cflags --libs "$3") -Wl,-Bdynamic"
    expect_program_runs ./static
}

# check_installation PREFIX LIBDIR
check_installation() {
    mkdir "$temp_dir/user"
    cd "$temp_dir/user"
    cp ../readme.c readme.c
    cp ../readme.c readme.cc
    export PKG_CONFIG_LIBDIR="$2/pkgconfig"

    pkg-config --cflags st >flags
    expect_line -fstack-clash-protection flags
    build_with_pkg_config cc readme.c st "$2"
    build_with_pkg_config g++ readme.cc st "$2"

    cp "$source_directory/tests/install/CMakeLists.txt" .
    cmake -B cmake-build -DCMAKE_PREFIX_PATH="$1" -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
    cmake --build cmake-build
    expect_line -fstack-clash-protection cmake-build/compile_commands.json
    for language in c cc; do
        expect_program_runs cmake-build/$language-st "$2"
        expect_program_runs cmake-build/$language-st-static
    done
}

# Each installed header is self-contained, and each sibling's .pc file lists all its dependencies.
check_every_library() {
    for header in "$1"/include/*; do
        for compiler in 'cc -xc -std=c99' 'g++ -xc++ -std=c++11'; do
            $compiler -D_DEFAULT_SOURCE -pedantic -Wall -Wextra -Werror -fsyntax-only -I"$1/include" "$header"
        done
    done
    for archive in "$1"/lib/libst-*.a; do
        [ -e "$archive" ] || continue
        name=${archive##*/lib}
        undefined_symbol_flags=$(nm -g --defined-only "$archive" | awk '$3 ~ /^st_[a-z]/ { printf " -u %s", $3 }')
        build_with_pkg_config "cc $undefined_symbol_flags -Wl,--no-as-needed" readme.c "${name%.a}" "$1/lib"
    done
}

test_the_tarball_installs_under_a_prefix() {
    enter_clone
    make dist
    tar -x -f build/libst-*.tar.gz -C ..
    cd ../libst-[0-9]*
    make -j2 install PREFIX="$temp_dir/prefix" CFLAGS=-O0
    cmp tools/st-gdb.py "$temp_dir/prefix/share/st/st-gdb.py"
    check_installation "$temp_dir/prefix" "$temp_dir/prefix/lib"
    [ -d "../libst-$(pkg-config --modversion st)" ] || fail 'the version in st.pc differs from that of the tarball'
    check_every_library "$temp_dir/prefix"
}

test_a_clone_installs_through_destdir_and_uninstalls() {
    enter_clone
    prefix="$temp_dir/my software"
    libdir=$prefix/lib/$(cc -print-multiarch)
    libdir=${libdir%/}
    set -- PREFIX="$prefix" LIBDIR="$libdir" CFLAGS=-O0
    (umask 077 && make -j2 install DESTDIR="$temp_dir/staged" "$@")
    [ ! -e "$prefix" ] || fail 'DESTDIR was ignored'
    mv "$temp_dir/staged$prefix" "$prefix"
    ! find "$prefix" ! -perm -o=r | grep . || fail 'the files above are not world-readable'
    check_installation "$prefix" "$libdir"

    touch "$libdir/libother.a"
    make -C ../clone uninstall "$@"
    [ "$(find "$prefix" ! -type d)" = "$libdir/libother.a" ] || fail "files remain after uninstall: $(find "$prefix" ! -type d)"
}

test_a_copy_without_git_archives_the_same_files() {
    enter_clone
    make dist
    tar -t -f build/libst-*.tar.gz | sort >../first
    tar -x -f build/libst-*.tar.gz # inside an unrelated repository
    cd libst-[0-9]*
    mkdir build-other LINUX_older_DBG
    ln -s LINUX_older_DBG obj
    make dist
    make dist BUILD=out
    tar -t -f out/libst-*.tar.gz | sort | diff "$temp_dir/first" -
}

# install_with_home DIRECTORY SETTING...: installs the existing build, with HOME=$temp_dir/DIRECTORY.
install_with_home() {
    home=$temp_dir/$1
    shift
    HOME=$home make -o libraries install BUILD="$build_directory" DESTDIR='~/staged' "$@"
}

test_equivalent_paths_install_the_same_files() {
    install_with_home plain PREFIX=/opt/st LIBDIR=lib64
    for libdir in lib64/ ./lib64 lib/../lib64 ../st/./lib64// /opt//st/lib64/.; do
        install_with_home equivalent PREFIX=/opt/./st// LIBDIR=$libdir INCLUDEDIR=./include/
        diff -r "$temp_dir/plain" "$temp_dir/equivalent"
        rm -r "$temp_dir/equivalent"
    done
}

# run_find_package ARGUMENTS: succeeds if find_package(st ARGUMENTS) does.
run_find_package() {
    printf 'cmake_minimum_required(VERSION 4.4)\nproject(user NONE)\nfind_package(st %s)\n' "$1" \
        >"$temp_dir/CMakeLists.txt"
    cmake -S "$temp_dir" -B "$temp_dir/cmake-build" -Dst_DIR="$temp_dir/home/lib/cmake/st" 2>"$temp_dir/err"
}

test_cmake_rejects_a_component_that_is_not_installed() {
    require_program cmake cmake
    install_with_home home DESTDIR= PREFIX='~'
    run_find_package 'REQUIRED COMPONENTS st OPTIONAL_COMPONENTS absent'
    ! run_find_package 'REQUIRED COMPONENTS absent' || fail 'find_package accepted the component "absent"'
    expect_line 'libst-absent is not installed' "$temp_dir/err"
}

test_cmake_links_a_static_sibling_with_its_dependencies() {
    require_program cmake cmake
    [ -e "$build_directory/libst-tls.a" ] || skip 'needs libssl-dev'
    install_with_home home DESTDIR= PREFIX='~'
    echo 'int main(void) { return 0; }' >"$temp_dir/main.c"
    symbols=$(nm -g --defined-only "$build_directory/libst-tls.a" | awk '$3 ~ /^st_[a-z]/ { printf ",-u,%s", $3 }')
    cat >"$temp_dir/CMakeLists.txt" <<EOF
cmake_minimum_required(VERSION 4.4)
project(user C)
find_package(st REQUIRED COMPONENTS tls)
add_executable(main main.c)
target_link_libraries(main st::tls-static -Wl$symbols)
EOF
    cmake -S "$temp_dir" -B "$temp_dir/cmake-build" -DCMAKE_PREFIX_PATH="$temp_dir/home"
    cmake --build "$temp_dir/cmake-build"
    "$temp_dir/cmake-build/main"
}

test_a_tilde_expands_to_the_home_directory() {
    install_with_home home DESTDIR= PREFIX='~' LIBDIR='~/lib64' INCLUDEDIR='~/headers'
    [ -e "$temp_dir/home/headers/st.h" ] || fail 'st.h is not in ~/headers'
    expect_line '^libdir=\$\{prefix\}/lib64$' "$temp_dir/home/lib64/pkgconfig/st.pc"
}

test_a_relative_prefix_is_rejected() {
    ! make uninstall BUILD="$temp_dir/build" PREFIX=local 2>"$temp_dir/err" || fail 'PREFIX=local was accepted'
    expect_line 'PREFIX must be an absolute path' "$temp_dir/err"
}

run_suite "$@"
