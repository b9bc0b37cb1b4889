"""Three more narrow workloads of made-up prompts, for `learning.py`. No setting was tuned on them.

python -m tests.benchmarks.narrow sql|reviews|bookings > prompts.jsonl
"""

import json
import random
import sys

# Each has an instruction, the forms of a prompt, and the choices for each of the forms' fields.
WORKLOADS = {
    "sql": (
        "Write one SQLite query for the request, and then say in one sentence what it does.",
        "From {table}, list the {count} rows with the {end} {column}.|"
        "What is the {total} {column} in {table} for each {group}?|"
        "Count the rows of {table} whose {column} is above {count}, by {group}.",
        {
            "table": "orders|invoices|shipments|refunds|products|payments|returns|quotes|parcels|contracts",
            "column": "price|weight|quantity|discount|tax|cost|rating|duration|margin",
            "group": "region|customer|month|supplier|status|warehouse|channel",
            "total": "average|total|largest|smallest",
            "end": "highest|lowest",
        },
    ),
    "reviews": (
        "You reply to reviews of the Larch Hotel. Thank the guest, mention what they liked, apologise for "
        "what they did not, and invite them back.",
        "We stayed {count} nights. We loved the {good}, but the {thing} was {bad}.|"
        "The {thing} was {bad}. At least the {good} was excellent.|"
        "Wonderful {good}! Sadly our {thing} was {bad} for all {count} days.",
        {
            "good": "breakfast|pool|view|garden|bar|location|spa|library|terrace|gym|restaurant|service",
            "thing": "shower|bed|lift|carpet|television|window|heating|kettle|balcony|fridge",
            "bad": "broken|dirty|noisy|too old|unusable|disappointing",
        },
    ),
    "bookings": (
        "You work at the desk of a clinic. Confirm each appointment in a short, polite message that repeats "
        "its details and says what to bring.",
        "Book a {visit} on {day} at {count}:00, please. {reason}|"
        "{reason} Could I come for a {visit} next {day}, at about {count}:30?|"
        "I need a {visit}. {day} at {count}:15 suits me. {reason}",
        {
            "visit": "check-up|blood test|vaccination|scan|hearing test|consultation|dental cleaning",
            "day": "Monday|Tuesday|Wednesday|Thursday|Friday|Saturday",
            "reason": "My employer asked for it.|I missed the last one.|I am going abroad.|It is my first "
            "visit.|I have a referral.|It is for my son.|I have just moved here.",
        },
    ),
}


def prompts(name, count):
    """No two of the prompts are the same."""
    (instruction, forms, fields), chooser, texts = WORKLOADS[name], random.Random(0), {}
    while len(texts) < count:
        chosen = {field: chooser.choice(choices.split("|")) for field, choices in fields.items()}
        texts[chooser.choice(forms.split("|")).format(count=chooser.randrange(2, 13), **chosen)] = None
    return [[{"role": "system", "content": instruction}, {"role": "user", "content": text}] for text in texts]


if __name__ == "__main__":
    for messages in prompts(sys.argv[1], 200):
        print(json.dumps({"messages": messages}))
