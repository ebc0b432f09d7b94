"""Questions about a code base, each with just the files that it needs."""

from common import API_KEY, DATA, URL, show

from affix.pml import Client, PromptCall, load_schema, parse_prompt

QUESTIONS = [
    ("<cart.py/>", "What does the total method return?"),
    ("<cart.py/><discounts.py/>", "What does apply_coupon do?"),
    ("<discounts.py/><shipping.py/>", "When is shipping free?"),
]


def main() -> None:
    schema = load_schema(DATA / "shop.xml")
    with Client(URL, API_KEY) as client:
        client.register(schema, warm=True)  # The same as `affix schema add --warm`.
        for files, question in QUESTIONS:
            prompt = parse_prompt(f'<prompt schema="{schema.name}">{files}</prompt>')
            call = PromptCall(schema, prompt).add(question)
            show(f"{files} {question}", client.complete, call, max_tokens=40, temperature=0)


if __name__ == "__main__":
    main()
