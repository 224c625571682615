#!/bin/bash
sed -i \
    -e 's|^port = .*|port = 8080|' \
    -e 's|^file = .*|file = /app/data/stock-current.json|' \
    -e 's|^low-below = .*|low_below = 5|' \
    service.ini

nohup python3 /app/server.py < /dev/null > server.log 2>&1 &

for _ in $(seq 100); do
    (: < /dev/tcp/127.0.0.1/8080) 2> /dev/null && break
    sleep 0.1
done
python3 -c 'from urllib.request import urlopen; print(urlopen("http://127.0.0.1:8080/health").read())'
