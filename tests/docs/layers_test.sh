# Includes and field accesses follow the layering in docs/architecture.md.
. tests/test.sh

LAYERS='flow net http tls hook'

# find_header DIRECTORY NAME: prints the header's path, or fails for a system header.
find_header() {
    for include_directory in "$1" . $LAYERS; do
        [ ! -e "$include_directory/$2" ] || { realpath --relative-to=. "$include_directory/$2" && return; }
    done
    return 1
}

# check_includes DIRECTORY PATTERN: each project header that a file of DIRECTORY includes is st.h,
# is in DIRECTORY, or matches the extended regular expression PATTERN.
check_includes() {
    for file in "$1"/*.[ch]; do
        for name in $(sed -n 's/^# *include *["<]\([^">]*\).*/\1/p' "$file"); do
            header=$(find_header "$1" "$name") || continue
            echo "$header" | grep -Eqx "st\.h|$1/.*|$2" || fail "$file includes $header"
        done
    done
}

test_the_root_holds_only_the_files_of_the_design() {
    [ "$(echo $(git ls-files ':(glob)*.[chS]' 2>/dev/null))" = \
        'event.c io.c key.c md.S sched.c st.h sync.c' ] || [ ! -e .git ] ||
        fail "the root holds $(echo ./*.[chS])"
}

test_the_core_includes_no_layer() {
    for directory in . core core/debug core/sanitizers; do
        check_includes $directory 'core/.*'
    done
}

test_each_layer_includes_only_runtime_h_and_what_lower_layers_offer() {
    check_includes flow 'core/runtime\.h'
    for layer in hook net; do
        check_includes $layer 'core/runtime\.h|flow/(st_flow|flow_internal)\.h'
    done
    for layer in http tls; do
        check_includes $layer 'core/runtime\.h|flow/(st_flow|flow_internal)\.h|net/(st_net|net_internal)\.h'
    done
}

test_no_layer_accesses_a_field_of_a_thread_or_a_vp() {
    require_program clang-query-22 clang-tools-22
    query='match memberExpr(unless(isExpansionInFileMatching("(^|/)core/")),
        member(hasAncestor(recordDecl(hasAnyName("_st_thread", "st__vp")))))'
    sources=$(for layer in $LAYERS; do
        [ ! -e "$BUILD/obj/$layer" ] || echo $layer/*.c
    done)
    clang-query-22 -c "$(echo $query)" $sources -- -std=c23 -D_GNU_SOURCE -I. \
        $(printf -- '-I%s ' $LAYERS) >"$temp_dir/matches"
    expect_line '^0 matches' "$temp_dir/matches"
}

run_suite "$@"
