# Compares the libraries' symbols with their public headers, and checks the archives' member names.
. tests/test.sh

# get_make_variable NAME
get_make_variable() {
    MAKEFLAGS='' make -s --eval "print-variable: ; @echo \$($1)" print-variable
}

# list_declared_functions HEADER...: excludes the functions of the headers that they include.
list_declared_functions() {
    for header; do
        ${CC:-cc} $(get_make_variable ST_CPPFLAGS) -E "$header" |
            awk -v name="\"$header\"" '/^# [0-9]/ { own = $3 == name } own'
    done | grep -Eo '\<st_[a-z0-9_]+\(' | tr -d '(' | grep -v '_t$' | sort -u
}

# list_exported_symbols FILE: prints them with their versions, except those in a private node.
list_exported_symbols() {
    nm -D --defined-only "$1" | awk '$2 != "A" && $3 !~ /@ST_[A-Z_]*PRIVATE$/ { print $3 }'
}

# check_library NAME HEADER...
check_library() {
    name=$1
    shift
    list_declared_functions "$@" >"$temp_dir/declared"
    expect_line '^st_' "$temp_dir/declared"
    # A sibling may also interpose functions of libc, and weakly those of libstdc++ and gRPC.
    : >"$temp_dir/libc"
    [ "$name" = libst ] ||
        list_exported_symbols "$(${CC:-cc} -print-file-name=libc.so.6)" | sed 's/@.*//' >"$temp_dir/libc"
    [ "$name" != libst-hook ] ||
        nm -D --defined-only "$BUILD/$name.so.1" |
        awk '$2 == "W" && $3 ~ /^(_ZNSt|__cxa_guard_|grpc_)/ { print $3 }' >>"$temp_dir/libc"
    list_exported_symbols "$BUILD/$name.so.1" >"$temp_dir/exported"
    ! grep '^st_' "$temp_dir/exported" | grep -v '@@ST_' || fail "$name exports the symbols above without a version"
    sed 's/@.*//' "$temp_dir/exported" | grep -Fxvf "$temp_dir/libc" | sort | diff "$temp_dir/declared" - ||
        fail "$name: < is declared but not exported, and > the reverse"
}

test_each_library_exports_exactly_what_its_headers_declare() {
    require_program nm binutils
    headers=$(get_make_variable PUBLIC_HEADERS | tr ' ' '\n')
    for sibling in $(get_make_variable SIBLINGS); do
        check_library "libst-$sibling" $(echo "$headers" | grep "^$sibling/")
        headers=$(echo "$headers" | grep -v "^$sibling/")
    done
    check_library libst $headers
}

test_the_archive_defines_no_name_outside_its_prefix() {
    require_program nm binutils
    nm -g --defined-only "$BUILD/libst.a" | awk 'NF == 3 { print $3 }' >"$temp_dir/names"
    expect_line '^st_init$' "$temp_dir/names"
    # Names with a dot are compiler-generated, and cannot collide with a C identifier.
    ! grep -Ev '^st_|\.' "$temp_dir/names" || fail 'libst.a defines the symbols above without the st_ prefix'
}

# Merging archives extracts them first, and `ar x` keeps one member of each name.
test_the_members_of_each_archive_have_distinct_names() {
    require_program ar binutils
    for name in st $(get_make_variable SIBLINGS | sed 's/[^ ][^ ]*/st-&/g'); do
        ar t "$BUILD/lib$name.a" >"$temp_dir/members"
        expect_line '\.o$' "$temp_dir/members"
        ! sort "$temp_dir/members" | uniq -d | grep . || fail "lib$name.a has duplicate members, listed above"
    done
}

run_suite "$@"
