"""Write made-up questions to a bank, as chats at two sites and as a table of texts and classes.

Each question belongs to one of three teams. In a chat, the answer names that team.
"""

import csv
import json
from pathlib import Path

QUESTIONS = [
    "I have a problem with my {}.",
    "Who can help me with my {}?",
    "Can you check my {}?",
    "I want to ask about my {}.",
    "Something is wrong with my {}.",
]
SUBJECTS = {
    "cards": ["credit card", "debit card", "new card", "lost card", "travel card", "card's PIN"],
    "loans": ["loan", "car loan", "student loan", "home loan", "mortgage", "loan's interest"],
    "payments": ["payment", "last payment", "rent payment", "transfer", "bank transfer", "refund"],
}
rows = [
    (question.format(subject), team)
    for question in QUESTIONS
    for team, subjects in SUBJECTS.items()
    for subject in subjects
]

Path("chats").mkdir(exist_ok=True)
for name, site_rows in {"chats/north.jsonl": rows[0::2], "chats/south.jsonl": rows[1::2]}.items():
    with Path(name).open("w", encoding="utf-8") as file:
        for question, team in site_rows:
            messages = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": f"Please call our {team} team."},
            ]
            print(json.dumps({"messages": messages}), file=file)
    print(f"{name}: {len(site_rows)} chats")

with Path("questions.csv").open("w", newline="", encoding="utf-8") as file:
    csv.writer(file).writerows([("question", "team"), *rows])
print(f"questions.csv: {len(rows)} rows")
