#!/bin/bash
# Stands in for the compiler whose name it is called by. Module sources go through ccache; any other call,
# and any call that fails there, goes to the real compiler exactly as it came.

name=${0##*/} work=${0%/bin/*}

compiler=
IFS=:
for directory in $PATH; do
    if [[ -x $directory/$name && ! $directory/$name -ef $0 ]]; then
        compiler=$directory/$name
        break
    fi
done
unset IFS

compile_cached() {
    local arguments=("$@") unpacked='(/[^ =,]*/selfgz[0-9]+)/'
    # NVIDIA's installer unpacks into a folder named after its process ID, and paths are part of the cache's key.
    # The link is never repointed, so that two builds cannot read each other's sources.
    if [[ ${!#} =~ ^$unpacked || $PWD/ =~ ^$unpacked ]]; then
        unpacked=${BASH_REMATCH[1]}
        [[ -L $work/source ]] || ln -sT -- "$unpacked" "$work/source" 2>/dev/null
        [[ $work/source -ef $unpacked ]] && arguments=("${arguments[@]//"$unpacked/"/"$work/source/"}")
    fi
    CCACHE_CONFIGPATH=$GPUGUARD_BUILD_CACHE/kit/ccache.conf CCACHE_DIR=$GPUGUARD_BUILD_CACHE/cache \
        CCACHE_TEMPDIR=$work/tmp "$GPUGUARD_BUILD_CACHE/kit/bin/ccache" "$compiler" "${arguments[@]}"
}

# The driver's conftest probes have a process ID in their names and often fail on purpose: caching slows them down.
is_module_source() {
    [[ -n ${GPUGUARD_BUILD_CACHE-} && $* == *-DKBUILD_MODNAME=* && $* != *conftest[0-9]* ]]
}

if [[ $name == shim ]]; then
    echo working # Comes last, so that env.sh learns that the file is whole and can be run from here.
elif [[ -z $compiler ]]; then
    echo "$name: command not found" >&2
    exit 127
else
    is_module_source "$@" && compile_cached "$@" || exec "$compiler" "$@"
fi
