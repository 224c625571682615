#!/bin/bash
python3 - > summary.json <<'EOF'
import csv
import json
import re
from collections import Counter
from datetime import datetime

# Delimiter, date format, and the columns of id, date, product, quantity, price and status.
DIALECTS = {
    "north": (",", "%Y-%m-%d", [0, 1, 2, 3, 4, 5]),
    "south": (";", "%d.%m.%Y", [1, 0, 3, 5, 4, 2]),
    "web": (",", "%m/%d/%Y", [0, 4, 1, 3, 2, 5]),
}
seen, months, units = set(), Counter(), Counter()
for shop, (delimiter, day_format, columns) in DIALECTS.items():
    with open(f"exports/{shop}.csv", newline="", encoding="utf-8-sig") as file:
        header, *rows = csv.reader(file, delimiter=delimiter)
    for row in rows:
        if not row or row == header:
            continue
        order, day, product, quantity, price, status = (row[i].strip().lower() for i in columns)
        if order in seen or status == "cancelled" or not quantity:
            continue
        seen.add(order)
        cents = int(re.sub(r"\D", "", price))  # Every price has two decimals.
        months[datetime.strptime(day, day_format).strftime("%Y-%m")] += int(quantity) * cents
        units[product] += int(quantity)

print(json.dumps({
    "orders": len(seen),
    "revenue_cents": sum(months.values()),
    "revenue_cents_by_month": months,
    "units_by_product": units,
}, indent=2))
EOF
