# Functions that plant packages and libraries, as `run` steps and careless installers do.
SITE=/usr/local/lib/python3.11/dist-packages

# distribution NAME VERSION "FILE ..." [REQUIREMENT]: the metadata that claims these files.
distribution() {
    local info=${1//-/_}-$2.dist-info file
    mkdir -p "$SITE/$info"
    printf 'Metadata-Version: 2.1\nName: %s\nVersion: %s\n%s\n' "$1" "$2" \
        "${4:+Requires-Dist: $4}" >"$SITE/$info/METADATA"
    for file in $3; do
        mkdir -p "$(dirname "$SITE/$file")"
        [ -e "$SITE/$file" ] || echo "# $file" >"$SITE/$file"
        echo "$file,sha256=$(sha256sum <"$SITE/$file" | cut -c-43),$(stat -c %s "$SITE/$file")"
    done >"$SITE/$info/RECORD"
}

# library PATH CODE [FLAG ...]
library() {
    mkdir -p "$(dirname "$1")"
    echo "$2" | gcc -shared -fPIC -xc - -xnone -Wl,--no-as-needed -o "$1" "${@:3}"
}

# versioned FOLDER NAME VERSION: libNAME.so.1, as a link to the file of that version.
versioned() {
    library "$1/lib$2.so.$3" "char version[] = \"$3\";" "-Wl,-soname,lib$2.so.1"
    ln -s "lib$2.so.$3" "$1/lib$2.so.1"
}

# extension PATH [FLAG ...]: a module that Python can load.
extension() {
    library "$1.cpython-311-$(uname -m)-linux-gnu.so" "${CODE:-int module;}" "${@:2}"
}

# Code whose thread-local data fits only if the process starts with it.
STATIC_TLS='__thread char pool[1 << 16] __attribute__((tls_model("initial-exec")));
char *arena() { return pool; }'

# needing PATH SONAME [CODE [FLAG ...]]: linked against a library that is no longer there.
needing() {
    library "/tmp/stub/$2" "int stub;" "-Wl,-soname,$2"
    library "$1" "${3:-int user;}" "/tmp/stub/$2" "${@:4}"
    rm -r /tmp/stub
}

# script PATH INTERPRETER CODE
script() {
    printf '#!%s\n%s\n' "$(command -v "$2" || echo "$2")" "$3" >"$1"
    chmod 755 "$1"
}

# put PATH [SIZE]: a file of zeros, and the folders above it.
put() {
    mkdir -p "$(dirname "$1")"
    truncate -s "${2:-1}" "$1"
}

# pointer PATH: what a clone has in place of a large file, until `git lfs pull`.
pointer() {
    printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 548105171\n' 7 >"$1"
}

# safetensors PATH BYTES: a file that announces 8 bytes of data, and holds that many.
safetensors() {
    local header='{"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}'
    printf "\\x$(printf %x ${#header})\\0\\0\\0\\0\\0\\0\\0%s%0${2}d" "$header" 0 >"$1"
}
