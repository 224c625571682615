#!/bin/bash
requests() { gzip -cdf logs/access.log* | grep '^2024-05-14T' | sort; }
errors() { requests | awk '$6 >= 500 && $6 <= 599'; }
commonest() { sort | uniq -c | sort -rn | awk 'NR == 1 { print $2 }'; }

{
    echo "server_errors=$(errors | wc -l)"
    echo "first_error=$(errors | awk 'NR == 1 { print $2 }')"
    echo "worst_path=$(errors | awk '{ print $5 }' | cut -d '?' -f 1 | commonest)"
    echo "noisiest_client=$(requests | awk '$6 == 401 { print $3 }' | commonest)"
} > triage.txt
