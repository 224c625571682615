#!/bin/bash
# Apply the rules from last to first, so that an earlier rule overrides a later one.
find site -type d -exec chmod 755 {} +
find site -type f -exec chmod 644 {} +
find site -type f -print0 | while IFS= read -r -d '' file; do
    if [ "$(head -c 2 "$file")" = '#!' ]; then chmod 755 "$file"; fi
done
chmod 1777 site/uploads
find site/uploads -type f -exec chmod 644 {} +
find site -type f -name '*.key' -exec chmod 600 {} +
find site/secrets -type d -exec chmod 700 {} +
find site/secrets -type f -exec chmod 600 {} +
