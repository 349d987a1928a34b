#!/bin/sh
# Installs or uninstalls the libraries, headers and package files, from one list of files.
# tools/build.mk runs it with the directories in the environment.
#
#   tools/install.sh install|uninstall [SIBLING SIBLING_LIBS]...
set -eu
umask 022
action=$1
shift

# expand_tilde PATH: zsh and dash do not expand the tilde in `make install PREFIX=~/local`.
expand_tilde() {
    case $1 in \~ | \~/*) set -- "$HOME${1#?}" ;; esac
    printf '%s\n' "$1"
}

# normalize_path PATH: prints it absolute (relative to PREFIX), without `.`, `..` or extra slashes.
normalize_path() {
    path=$(expand_tilde "$1")
    case $path in /*) ;; *) path=$PREFIX/$path ;; esac
    printf '%s/\n' "$path" | sed -E -e :again -e 's,/\.?/,/,;t again' -e 's,(^|/[^/]+)/\.\./,/,;t again' -e 's,/$,,'
}

# make_relocatable PATH: prints it in terms of ${prefix}, if it is under PREFIX.
make_relocatable() {
    case $1 in "$PREFIX"/*) set -- "\${prefix}${1#"$PREFIX"}" ;; esac
    printf '%s\n' "$1"
}

escape_for_pkg_config() {
    printf '%s\n' "$1" | sed 's/[ #"'\'']/\\&/g'
}

# install_file MODE SOURCE DESTINATION: install(1) unlinks the old file, which a daemon may have mapped.
install_file() {
    echo "$action $DESTDIR$3"
    if [ "$action" = uninstall ]; then
        rm -f "$DESTDIR$3"
    elif [ "$1" = symlink ]; then
        ln -sfn "$2" "$DESTDIR$3"
    else
        install -D -m "$1" "$2" "$DESTDIR$3"
    fi
}

# install_template TEMPLATE DESTINATION: replaces each @NAME@ with that environment variable.
install_template() {
    awk -F @ '{ for (i = 1; i <= NF; i++) printf "%s", i % 2 ? $i : ENVIRON[$i]; print "" }' \
        "tools/templates/$1.in" >"$expanded_template"
    install_file 644 "$expanded_template" "$2"
}

# install_library NAME LIBS TEMPLATE
install_library() {
    export NAME="$1" LIBS="$2"
    install_file 644 "$BUILD/lib$1.a" "$LIBDIR/lib$1.a"
    install_file 755 "$BUILD/lib$1.so.1" "$LIBDIR/lib$1.so.1"
    install_file symlink "lib$1.so.1" "$LIBDIR/lib$1.so"
    install_template "$3" "$LIBDIR/pkgconfig/$1.pc"
}

case $(expand_tilde "$PREFIX") in
/* | '') ;;
*) echo "PREFIX must be an absolute path, not $PREFIX" >&2 && exit 1 ;;
esac
expanded_template=$(mktemp)
trap 'rm -f "$expanded_template"' EXIT

set -a # Exports the variables below for the templates.
DESTDIR=$(expand_tilde "$DESTDIR")
PREFIX=$(normalize_path "$PREFIX")
LIBDIR=$(normalize_path "$LIBDIR")
INCLUDEDIR=$(normalize_path "$INCLUDEDIR")
RELOCATABLE_LIBDIR=$(make_relocatable "$LIBDIR")
RELOCATABLE_INCLUDEDIR=$(make_relocatable "$INCLUDEDIR")
PC_PREFIX=$(escape_for_pkg_config "$PREFIX")
PC_LIBDIR=$(escape_for_pkg_config "$RELOCATABLE_LIBDIR")
PC_INCLUDEDIR=$(escape_for_pkg_config "$RELOCATABLE_INCLUDEDIR")
CMAKE_SIBLINGS=
case $LIBDIR in
"$PREFIX"/*) CMAKE_PREFIX=\${config_directory}/../..$(echo "${LIBDIR#"$PREFIX"}" | sed 's|/[^/][^/]*|/..|g') ;;
*) CMAKE_PREFIX=$PREFIX/ ;;
esac

for header in $PUBLIC_HEADERS; do
    install_file 644 "$header" "$INCLUDEDIR/${header##*/}"
done
install_file 644 tools/st-gdb.py "$PREFIX/share/st/st-gdb.py"
install_library st -pthread st.pc
while [ $# -gt 0 ]; do
    install_library "$1" "$2" sibling.pc
    CMAKE_SIBLINGS="${CMAKE_SIBLINGS}_st_import_sibling(${1#st-} $2)
"
    shift 2
done
install_template st-config.cmake "$LIBDIR/cmake/st/st-config.cmake"
install_template st-config-version.cmake "$LIBDIR/cmake/st/st-config-version.cmake"

[ "$action" = install ] || rmdir "$DESTDIR$LIBDIR/cmake/st" "$DESTDIR$PREFIX/share/st" 2>/dev/null || true
