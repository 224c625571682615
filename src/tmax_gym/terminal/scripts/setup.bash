# Read once by each new shell. Outside a step, all that the shell prints goes to /dev/null.

exec 2>&1
unset PROMPT_COMMAND HISTFILE MAILCHECK
set +o history +o histexpand
export TERM=dumb PAGER=cat GIT_PAGER=cat
# When memory runs out, the kernel should pick from the agent's processes, not the supervisor.
echo 500 >/proc/self/oom_score_adj

__tmax_nonce=new __tmax_running=
# The descriptor that commands get as input: 2 is /dev/null, and 1 the terminal.
__tmax_input=2
if [[ $1 == interactive ]]; then
    __tmax_input=1
    # Line editors then echo nothing either. With ixon, a Ctrl-S would freeze the terminal.
    stty -echo -ixon </dev/pts/0
fi
readonly __tmax_input

# Some syntax errors, such as `[[ a`, leave bash 5.2's parser confused. A plain one resets it.
# After `echo $(`, the next quote that it parses corrupts its heap, so next.bash must hold none.
__tmax_mend() {
    ((__tmax_status != 2)) || [[ $- == *e* ]] || \builtin eval ')'
}

# Report the last step and wait for the next. `read` prints its prompt once echo and line editing
# are off, so nothing that is sent in answer to it is echoed or cut.
__tmax_receive() {
    \builtin local frame folder="${PWD-}" TMOUT=
    __tmax_running=
    \builtin printf -v frame '\036tmax;%s;%s;%s;%s\037' \
        "$__tmax_nonce" "$__tmax_status" "$$" "${folder//[$'\n\036\037']/?}"
    IFS=$'\036' \builtin read -rsd $'\037' -p "$frame" folder __tmax_nonce frame \
        <>/dev/pts/0 2>&0 || \builtin exit
    if [[ $frame == '\F' ]]; then
        IFS= \builtin read -r frame </dev/.tmax-command
        \builtin : >|/dev/.tmax-command  # Or a test that searches for a secret would find it here.
    fi
    \builtin printf -v __tmax_command %b "$frame"
    \builtin export -n __tmax_command __tmax_nonce __tmax_status __tmax_running
    __tmax_running=1
    ((__tmax_input == 2)) || \builtin printf '\036tmax;begun;0;0;\037' >/dev/pts/0
    \builtin return "$__tmax_status"
}

__tmax_on_exit() {
    \builtin printf '\036tmax;folder;0;0;%s\037' "${PWD//[$'\n\036\037']/?}" >/dev/pts/0
}

readonly -f __tmax_mend __tmax_receive __tmax_on_exit
trap __tmax_on_exit EXIT
# A timeout. SIGINT is the one way to make bash drop a command and live, even a loop of builtins.
trap '[[ -z $__tmax_running ]] || { \builtin trap - INT; \builtin kill -INT $$; }' RTMAX-3
