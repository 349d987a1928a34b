# Helpers for suites that build as a user does: in a copy of the tree, with default make variables.
. tests/test.sh

source_directory=$PWD
unset MAKEFLAGS CC CXX AR CFLAGS CXXFLAGS CPPFLAGS EXTRA_CFLAGS LDFLAGS LDLIBS WERROR \
    PREFIX LIBDIR INCLUDEDIR DESTDIR LD_LIBRARY_PATH
build_directory=$BUILD
unset BUILD

# Copies the sources to $temp_dir/tree and changes to it.
# Extracts the README's program to $temp_dir/readme.c.
enter_copy() {
    mkdir "$temp_dir/tree"
    tar -c --exclude=./.git --exclude='./build*' --exclude="./$build_directory" --exclude='./LINUX_*' \
        --exclude=./obj . | tar -x -C "$temp_dir/tree"
    awk '/^```/ && inside { exit } inside; /^```c$/ { inside = 1 }' README.md >"$temp_dir/readme.c"
    cd "$temp_dir/tree"
}

# expect_program_runs PROGRAM [LIBDIR]: PROGRAM succeeds and prints output. It loads
# LIBDIR/libst.so.1, or no libst.so.1 if LIBDIR is omitted.
expect_program_runs() {
    LD_LIBRARY_PATH=${2:-} ldd "$1" >"$temp_dir/libraries" 2>&1 || true
    [ "$(sed -n 's|^\tlibst.so.1 => \(.*\) (.*|\1|p' "$temp_dir/libraries")" = "${2:+$2/libst.so.1}" ] ||
        fail "$1 loads: $(cat "$temp_dir/libraries")"
    LD_LIBRARY_PATH=${2:-} "$1" >"$temp_dir/out" || fail "$1 failed"
    expect_line . "$temp_dir/out"
}
