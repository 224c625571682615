# Ends the command that the shell $1 is running, with everything below it. Earlier background jobs
# stay. If $2 is given, the shell ends too. Builtins only: there may be no process left to fork.

shell=$1 end_shell=$2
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
    [[ $3 == "$foreground" ]] && victims+=("$pid")
done
for ((next = 0; next < ${#victims[@]}; next++)); do
    victims+=(${children[${victims[next]}]})
    children[${victims[next]}]=
done

((foreground > 1 && foreground != shell)) && kill -KILL -- "-$foreground"
kill -KILL "${victims[@]}"
[[ $end_shell ]] && kill -KILL "$shell"
exit 0
