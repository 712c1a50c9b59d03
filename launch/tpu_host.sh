#!/usr/bin/env bash
# What tpu.sh does on each host: tpu_host.sh install EXTRAS | start COMMAND... | stop | status | log
set -euo pipefail
folder=$HOME/dlmjax-run
mkdir -p "$folder"
cd "$folder"

# The run holds the lock, so a stale process id is never believed.
is_running() {
    ! flock --nonblock lock true
}

stop() {
    is_running || return 0
    kill -TERM "$(<pid)" || true
    flock --timeout 300 lock true || kill -KILL "$(<pid)" || true
    flock --timeout 60 lock true
}

action=$1
shift
case $action in
install)
    stop
    rm -rf code status
    mkdir code
    tar -xzf "$HOME/dlmjax.tar.gz" -C code
    # The TPU images have an older Python than dlmjax needs, and uv fetches the one whose JAX `make test-tpu` compiles with.
    export PATH=$PATH:$HOME/.local/bin
    type -P uv >/dev/null || python3 -m pip install --quiet --user uv
    [[ -d venv ]] || uv venv --quiet --python 3.11 venv
    uv pip install --quiet --python venv/bin/python --editable "./code[$1]"
    ;;
start)
    exec 9>lock
    flock --nonblock 9 || exit 0 # gcloud repeats a command whose connection dropped.
    rm -f status
    setsid nohup bash "$HOME/tpu_host.sh" supervise "$@" </dev/null >>log 2>&1 &
    ;;
supervise)
    trap : TERM # When the machine shuts down, the run gets its own SIGTERM, and this outlasts its save.
    (cd code && PATH=$folder/venv/bin:$PATH DLMJAX_CLUSTER=tpu exec "$@" 9>&-) &
    echo $! >pid
    while true; do
        status=0
        wait $! || status=$?
        kill -0 $! 2>/dev/null || break
    done
    echo "$status" >status
    ;;
stop) stop ;;
status)
    if is_running; then now=running; elif [[ -s status ]]; then now=$(<status); else now=none; fi
    echo "dlmjax-status: $now"
    ;;
log) tail -n 40 log ;;
*) exit 2 ;;
esac
