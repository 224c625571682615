# Ends the command that the shell $1 is running, with everything below it. Background jobs stay.
# $2 says how far to go. `$(...)` runs in the shell's own process group: "command" spares the
# orphans that earlier ones left there, "group" does not, and "shell" ends the shell as well.
# Builtins only: there may be no process left to fork.

shell=$1 reach=$2
read -rd '' line <"/proc/$shell/stat"
set -- ${line##*) }
foreground=$6
kill -CONT "$shell"
kill -s RTMAX-3 "$shell"

declare -A children
victims=()
for file in /proc/[0-9]*/stat; do
    line=
    read -rd '' line <"$file"
    set -- ${line##*) }  # State, parent, group, ...
    pid=${line%% *}
    [[ $pid && $pid != "$shell" && $pid != 1 ]] || continue
    children[$2]+=" $pid"
    [[ $3 == "$foreground" ]] || continue
    [[ $reach == command && $3 == "$shell" && $2 != "$shell" ]] || victims+=("$pid")
done
for ((next = 0; next < ${#victims[@]}; next++)); do
    victims+=(${children[${victims[next]}]})
    children[${victims[next]}]=
done

((foreground > 1 && foreground != shell)) && kill -KILL -- "-$foreground"
kill -KILL "${victims[@]}"
[[ $reach == shell ]] && kill -KILL "$shell"
exit 0
