# shellcheck shell=bash
# Bash reads this file, through BASH_ENV, before it runs the driver container's script.
# It puts the compiler shim first on PATH. On any fault it leaves PATH alone, and the driver simply compiles.
# Everything is inside functions, so that a truncated copy does nothing.

_gpuguard_link_compilers() {
    local root=$1 work=$2 directory compiler IFS=:
    # What the cache holds becomes kernel code, so it must be ours alone.
    [[ -O $root && ! -L $root/cache && -O $root/cache && $(stat -c %a -- "$root/cache") == *700 ]] || return
    CCACHE_CONFIGPATH=$root/kit/ccache.conf "$root/kit/bin/ccache" --get-config max_size || return

    mkdir -m 700 -- "$work"
    [[ ! -L $work && -O $work ]] && mkdir -p -- "$work/bin" || return
    # A copy keeps working when the kit is replaced during a build.
    install -m 700 -- "$root/kit/shim.sh" "$work/shim.$$" && mv -f -- "$work/shim.$$" "$work/shim" || return
    [[ $("$work/shim") == working ]] || return

    # Link only compilers that exist: the driver's Makefile picks the first name that it can find.
    for directory in $PATH; do
        for compiler in "$directory"/{cc,gcc,gcc-[0-9]*,*-linux*-gcc,*-linux*-gcc-[0-9]*}; do
            if [[ -x $compiler && ! -L $work/bin/${compiler##*/} ]]; then
                ln -s -- ../shim "$work/bin/${compiler##*/}"
            fi
        done
    done
    return 0
}

_gpuguard_use_build_cache() {
    local root=${BASH_ENV%/kit/env.sh} work=${TMPDIR:-/tmp}/gpuguard-build-cache
    unset BASH_ENV # The build starts thousands of shells, and they inherit PATH.
    if (_gpuguard_link_compilers "$root" "$work") </dev/null >/dev/null 2>&1; then
        export GPUGUARD_BUILD_CACHE=$root PATH=$work/bin:$PATH
    else
        echo "gpuguard: the compiler cache in $root is unusable; compiling without it" >&2
    fi
}

_gpuguard_use_build_cache
unset -f _gpuguard_use_build_cache _gpuguard_link_compilers
