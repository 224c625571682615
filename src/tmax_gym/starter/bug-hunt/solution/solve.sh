#!/bin/bash
# The culprit is the oldest commit that charges the wrong fee for exactly one hour.
for commit in $(git -C parking rev-list --reverse HEAD); do
    if [ "$(git -C parking show "$commit:fee.py" | python3 - 60)" != 250 ]; then
        echo "$commit" > culprit.txt
        break
    fi
done

sed -i 's|minutes // 60 + 1|(minutes + 59) // 60|' parking/fee.py
