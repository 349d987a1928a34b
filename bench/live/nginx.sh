# shellcheck shell=sh
# Executes a single-process nginx with the RTMP module, listening on $PORT.
#
#   nginx.sh DIRECTORY MESSAGE_COUNT    its prefix; how many messages it corks for each player

module=/usr/lib/nginx/modules/ngx_rtmp_module.so
[ -r $module ] || exit 127

# nginx makes a system call for each chunk, so chunk_size fits the largest frame.
cat >"$1/nginx.conf" <<END
load_module $module;
daemon off; master_process off; pid nginx.pid;
events { worker_connections 6000; }
rtmp {
    access_log off;
    server {
        listen 127.0.0.1:$PORT; chunk_size 65000; out_cork $2; ping 0;
        application live { live on; buffer 1s; interleave on; }
    }
}
END
cd "$1" && exec /usr/sbin/nginx -p ./ -c nginx.conf -e stderr
