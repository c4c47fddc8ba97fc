"""The requests that guessing.py times, by kind. A model wrote them for this benchmark."""

LETTER = """Dear Ms Okafor,

Thank you for you're letter of 3 March about the damp in the back bedroom. I visited the flat on \
Tuesday with a roofer, who found that two tiles has slipped above the window and that the gutter \
is blocked with leafs. He can repair both on the morning of 18 March, if the weather is dry. The \
wall will need about three weeks to dry out, after witch I will have it repainted at my own cost. \
Please let me no whether somebody can be at home to let him in.

Yours sincerely,
Martin Hale"""

REPORT = """The town council voted on Monday to close Bridge Street to cars for a trial period of \
six months, starting in May. Buses, bicycles and delivery vans before ten in the morning will \
still be allowed through. Supporters said that air pollution outside the primary school had been \
above the legal limit for three years in a row, and that two children were injured at the crossing \
last autumn. Several shop owners spoke against the plan, arguing that most of their customers \
drive in from nearby villages and would go to the retail park instead. In response, the council \
agreed to make the first two hours of parking free at the Mill Lane car park for the length of the \
trial. Traffic counts, air quality and shop takings will be measured every month, and a final \
decision is expected in December."""

NOTES = """Priya said that the release is blocked by a memory leak in the image cache, which only \
appears after about six hours under load. Tom will try to reproduce it on the staging cluster by \
Wednesday. Lena reported that the new billing page has passed its accessibility review, but the \
German translation is still missing. The team agreed to move the release from 12 June to 19 June. \
Priya will tell the support team about the new date, and Lena will ask the agency for the \
translation by Friday."""

FUNCTION = """def summarise(orders):
    res = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"]
        if customer not in res:
            res[customer] = {"count": 0, "total": 0.0}
        res[customer]["count"] += 1
        res[customer]["total"] += order["price"] * order["quantity"]
    return sorted(res.items(), key=lambda item: item[1]["total"], reverse=True)"""

SETTINGS = """{
  "name": "inventory-service",
  "port": 8080,
  "database": {"host": "db.internal", "user": "inventory", "pool_size": 10},
  "logging": {"level": "debug", "file": "/var/log/inventory.log"},
  "features": ["barcode_scanning", "low_stock_alerts", "weekly_report"]
}"""

REQUESTS = {
    "chat": [
        "Why is the sky blue in the day but red at sunset?",
        "I have a free weekend in Lisbon and little money. What should I do?",
        "Write a short story about a lighthouse keeper who finds a locked box.",
        "What is the difference between a virus and a bacterium?",
        "My sourdough bread comes out flat and dense. What could be wrong?",
    ],
    "code": [
        "Write a Python function that merges two sorted lists into one sorted list.",
        "Write a Python class for a bank account, with deposit, withdraw and transfer methods.",
        "Write a C function that reverses a singly linked list, and the struct that it needs.",
        "Write SQL that creates tables for authors, books and loans in a library.",
        "Write a JavaScript function that checks a form's name, email and age fields.",
    ],
    "edits and summaries": [
        f"Correct the spelling and grammar of this letter, and give all of it:\n\n{LETTER}",
        f"Rename the variable res to totals in this function:\n\n```python\n{FUNCTION}\n```",
        f"Change the port to 9090 and the logging level to info in this JSON:\n\n{SETTINGS}",
        f"Summarise this report in three sentences:\n\n{REPORT}",
        f"List the action items in these meeting notes:\n\n{NOTES}",
    ],
}
