"""Fixed texts to measure a model on. Nothing in them repeats: a model that copies hardly shows an error."""

import random
from collections.abc import Callable
from itertools import count

import numpy as np

_FEWEST_DISTINCT_TOKENS = 16

# Not `verify`'s text, which would then check a choice on what the choice was made from.
PROBE = """\
Nobody in the workshop could say why the 1908 clock lost four minutes every Sunday. Ines took it apart \
twice, oiled the escapement, and found nothing. Then she noticed the sun: once a week the blinds stayed \
up, and warm brass is longer than cold.

Q: What is 17% of 2,450?
A: About 416.5, since 0.17 * 2450 = 416.5.

for (int i = 0; i < n; i++) { total += prices[i] * counts[i]; }

Le marché ouvre à sept heures, même en hiver. Octopuses have three hearts, two of which pump blood \
through their gills; the third stops while they swim, so they prefer to crawl. Please send the revised \
contract by Friday, and copy our accountant, who is travelling until the end of March.
"""

VERIFICATION = """\
The ferry left at 6:40, before the bakery had opened, and Marta counted the buoys as they passed: red, \
green, red. Why do harbours use those two colours? Her father, who had sailed for thirty years, said \
that it depends on which side of the world you are on.

def mean(values):
    return sum(values) / len(values)

Water boils at a lower temperature on a mountain because the air presses on it less. At 3,000 metres an \
egg therefore needs longer, and tea never tastes quite right.

The council voted seven to two on Tuesday night to close the old swimming baths, whose roof has leaked \
since the storms of last autumn. Repairs would cost nearly as much as a new building, according to a \
surveyor's report, and fewer than ninety people use the pool on an average day. Campaigners promised to \
appeal.

To make the sauce, soften a chopped onion in butter, stir in a spoonful of flour, and add warm milk a \
little at a time. Season with nutmeg. If lumps appear, push everything through a sieve and tell no one.

SELECT city, COUNT(*) AS visits FROM bookings WHERE year >= 2019 GROUP BY city ORDER BY visits DESC;

"You kept the letter?" asked Tomasz.
"I kept the envelope," she said. "It had the better stamp."
He laughed, although he had been dreading this conversation for a month, and went to see about the \
horses.

A prime number has exactly two divisors. Suppose there were only finitely many; multiply them all \
together and add one. The result leaves a remainder when divided by any of them, so our list must be \
incomplete.

Der Zug nach Hamburg fährt heute von Gleis neun ab. La biblioteca cierra temprano los sábados.

Bees that have found good flowers return to the hive and dance. The angle of their run gives the \
direction relative to the sun, while its duration tells the distance. Young workers learn the steps by \
following older ones, and those raised without teachers make mistakes for the rest of their lives.

Shopping list:
- 2 kg potatoes
- lamp bulbs (E27, warm white)
- a birthday card for Uncle Ravi

Interest rates affect house prices slowly, since most owners fix their mortgages for several years. \
Economists disagree about how long the delay is, but few expect much change before next spring. \
Meanwhile rents keep climbing, particularly near universities and hospitals.

{"name": "thermostat", "rooms": ["kitchen", "attic"], "target": 19.5, "enabled": true}

By the time the expedition reached the glacier, two of its sledges were broken and the cook had \
resigned. The captain's diary, usually so cheerful, records only the wind speed for eleven days in a \
row. What finally saved them was a whaling ship, blown far off its course, whose lookout mistook their \
tent for a walrus.

If the printer shows a blinking orange light, open the rear cover, remove any crumpled paper, and hold \
the power button until you hear a click. Should that fail, contact support with your serial number.
"""


def _shuffled(text: str, seed: int) -> str:
    words = text.split()
    return " ".join(random.Random(seed).sample(words, len(words)))


def sample_ids(
    text: str, encode: Callable[[str], list[int]] | None, vocab_size: int, length: int
) -> list[int]:
    """The text, and then its words in other orders. Random ids, if there is no tokenizer that knows them."""
    ids = [token for token in encode(text) if token < vocab_size] if encode else []
    if encode is None or len(set(ids)) < _FEWEST_DISTINCT_TOKENS:
        return list(np.random.default_rng(len(text)).integers(vocab_size, size=length).tolist())
    longer, seeds = text, count()
    while len(ids) < length:
        longer += "".join(f"\n{_shuffled(text, next(seeds))}" for _ in range(len(longer) // len(text)))
        ids = [token for token in encode(longer) if token < vocab_size]
    return ids[:length]
