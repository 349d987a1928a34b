# Runs the shell commands of docs/tls.md. Only their addresses are replaced, by free loopback ports.
. tests/test.sh

page=$PWD/docs/tls.md

# Enters $temp_dir, where the page's relative paths and `proxy` resolve.
enter_directory() {
    [ -e "$BUILD/libst-tls.a" ] || skip 'needs libssl-dev'
    [ -z "${EMULATOR:-}" ] || skip 'the commands run programs without an emulator'
    require_program openssl openssl
    ln -s "$(cd "$BUILD" && pwd)" "$temp_dir/build"
    cd "$temp_dir"
    PATH=$PATH:$temp_dir/build/examples
    awk '/^```/ { inside = 0 } inside; /^```sh$/ { inside = 1 }' "$page" |
        sed -e ':join' -e '/\\$/ { N; s/\\\n//; b join' -e '}' -e 's/ *#.*//; s/ *&$//' >commands
}

# get_command PATTERN [SED_SCRIPT]: prints the one command that matches, edited by the script.
get_command() {
    [ "$(grep -Ec -- "$1" commands)" = 1 ] || fail "expected one command that matches '$1'"
    grep -E -- "$1" commands | sed -E "${2:-}"
}

# start_command NAME PATTERN SED_SCRIPT: starts a server, and sets $address and $port.
start_command() {
    command_line=$(get_command "$2" "$3")
    start_server "$1.log" sh -c "exec $command_line"
}

create_certificate() {
    command_line=$(get_command '^openssl req ')
    sh -c "$command_line" 2>req.log || fail "$(cat req.log)"
}

# start_client NAME PORT: runs the page's client, with input from NAME.in and output to NAME.out.
start_client() {
    command_line=$(get_command '^openssl s_client ' "s/:7000/:$2/")
    mkfifo "$1.in"
    : >"$1.out"
    start_background sh -c "exec $command_line <>$1.in >$1.out 2>$1.log"
}

test_each_command_is_run_by_a_test_below() {
    enter_directory
    [ "$(grep -c . commands)" = 6 ] || fail "expected 6 commands: $(cat commands)"
}

test_the_chat_commands_connect_two_clients() {
    enter_directory
    create_certificate
    start_command chat '^build/examples/chat ' 's/:7000/:0/'
    for name in first second; do
        start_client $name "$port"
        wait_until grep -qx welcome $name.out
    done
    echo hello >first.in
    wait_until grep -qx hello second.out
}

# The chain is: client, TLS proxy, plain proxy, proxy to TLS, TLS proxy, echo server.
test_the_proxy_commands_relay_and_our_client_accepts_the_certificate() {
    enter_directory
    create_certificate
    cp cert.pem fullchain.pem
    export SSL_CERT_FILE="$temp_dir/cert.pem"
    for host in localhost 127.0.0.1; do
        start_server "echo-$host.log" build/examples/echo 127.0.0.1:0
        start_command "back-$host" '^proxy .*--cert' "s/:8080/:$port/; s/ :443/ 127.0.0.1:0/"
        start_command "client-$host" '^proxy .*--to-tls' "s/--to [^ ]*/--to $host:$port/; s/:6379/:0/"
        start_command "plain-$host" '^proxy .* -j ' "s/:8080/:$port/; s/ :80\$/ 127.0.0.1:0/"
        start_command "front-$host" '^proxy .*--cert' "s/:8080/:$port/; s/ :443/ 127.0.0.1:0/"
        start_client $host "$port"
        echo hello >$host.in
        wait_until grep -qx hello $host.out
    done
}

run_suite "$@"
