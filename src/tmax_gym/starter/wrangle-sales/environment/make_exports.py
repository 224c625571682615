"""Write the same kind of orders in three CSV dialects, with seeded flaws."""

import csv
import random
from datetime import date, timedelta
from pathlib import Path

EXPORTS = Path("/app/exports")
PRICES = {"desk lamp": 2499, "chair, oak": 11950, "standing desk": 104900, "cable tray": 1810}
rng = random.Random(11)


def make_order(number):
    product = rng.choice(list(PRICES))
    return {
        "id": f"ord-{number:04}",
        "day": date(2024, 1, 1) + timedelta(days=rng.randrange(91)),
        "product": product,
        "quantity": "" if rng.random() < 0.06 else str(rng.randint(1, 9)),
        "price": (PRICES[product] - rng.choice([0, 0, 101, 250])) / 100,
        "status": rng.choice(["paid", "paid", "paid", "shipped", "shipped", "cancelled"]),
    }


def smudge(text):
    return rng.choice([text, text, text.upper(), text.title(), f" {text}", f"{text}  "])


def export(name, orders, columns, *, day_format, price_text, delimiter=",", encoding="utf-8"):
    with (EXPORTS / name).open("w", newline="", encoding=encoding) as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(columns.values())
        for index, order in enumerate(orders, start=1):
            day, price = order["day"].strftime(day_format), price_text(order["price"])
            row = order | {"day": day, "price": price}
            writer.writerow(smudge(row[field]) for field in columns)
            if index % 35 == 0:
                writer.writerows([[], columns.values()])


orders = [make_order(number) for number in range(1, 181)]
EXPORTS.mkdir()
export(
    "north.csv",
    orders[:60] + orders[20:26],
    {
        "id": "order_id",
        "day": "date",
        "product": "product",
        "quantity": "quantity",
        "price": "unit_price",
        "status": "status",
    },
    day_format="%Y-%m-%d",
    price_text=lambda price: f"{price:.2f}",
)
export(
    "south.csv",
    orders[60:120],
    {
        "day": "Day",
        "id": "Order",
        "status": "State",
        "product": "Article",
        "price": "Price each",
        "quantity": "Pieces",
    },
    day_format="%d.%m.%Y",
    price_text=lambda price: f"{price:.2f}".replace(".", ","),
    delimiter=";",
)
export(
    "web.csv",
    orders[120:] + orders[5:120:9],
    {
        "id": "ID",
        "product": "ITEM",
        "price": "UNIT PRICE",
        "quantity": "QTY",
        "day": "PLACED",
        "status": "STATUS",
    },
    day_format="%m/%d/%Y",
    price_text=lambda price: f"${price:,.2f}",
    encoding="utf-8-sig",
)
