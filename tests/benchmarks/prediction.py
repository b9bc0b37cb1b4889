"""Edits of a 60-line file with and without `prediction`: python -m tests.benchmarks.prediction URL"""

import sys
import time

import httpx

from tests.support.server import Client

FILE = '''\
import csv
from dataclasses import dataclass

LOW_STOCK = 5


@dataclass
class Item:
    name: str
    price: float
    count: int = 0


class Shop:
    """The items on sale, by name."""

    def __init__(self):
        self.items = {}
        self.takings = 0.0

    def add(self, item):
        if item.name in self.items:
            self.items[item.name].count += item.count
        else:
            self.items[item.name] = item

    def sell(self, name, count):
        item = self.items[name]
        if count > item.count:
            raise ValueError(f"Only {item.count} left")
        item.count -= count
        self.takings += count * item.price

    def running_low(self):
        return [item for item in self.items.values() if item.count < LOW_STOCK]

    def worth(self):
        return sum(item.price * item.count for item in self.items.values())


def load(path):
    shop = Shop()
    with open(path, newline="") as file:
        for name, price, count in csv.reader(file):
            shop.add(Item(name, float(price), int(count)))
    return shop


def save(shop, path):
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        for item in shop.items.values():
            writer.writerow([item.name, item.price, item.count])


if __name__ == "__main__":
    shop = load("stock.csv")
    for item in shop.running_low():
        print("Order more", item.name)
    print("The stock is worth", shop.worth())
'''
EDITS = ["Rename the class Shop to Store everywhere.", "Add a docstring to the function load."]


def main(url):
    server = Client()
    server.http = httpx.Client(base_url=url, timeout=600, trust_env=False)
    for number, edit in enumerate(EDITS):
        chat = [{"role": "user", "content": f"```python\n{FILE}```\n\n{edit} Reply with the whole new file."}]
        arms, texts, seconds = (
            {"without": {}, "with": {"prediction": {"type": "content", "content": FILE}}},
            {},
            {},
        )
        for arm in list(arms)[:: -1 if number % 2 else 1]:
            began = time.perf_counter()
            stream = server.stream(chat, max_tokens=600, cache_salt=f"{time.time()}", **arms[arm])
            chunks, first = [next(stream)], time.perf_counter()
            chunks += stream
            seconds[arm] = time.perf_counter() - first, time.perf_counter() - began
            texts[arm] = "".join(
                c["delta"].get("content") or "" for chunk in chunks for c in chunk["choices"]
            )
            print(f"{edit} {arm}: {seconds[arm][0]:.1f} s of decoding, {chunks[-1]['usage']}")
        decoding, whole = (a / b for a, b in zip(seconds["without"], seconds["with"], strict=True))
        same, edited = texts["with"] == texts["without"], FILE.strip() not in texts["with"]
        print(f"{decoding:.2f}x decoding, {whole:.2f}x with the prompt; same text: {same}; edited: {edited}")


if __name__ == "__main__":
    main(sys.argv[1])
