"""A prompt written as a Python function. Only its arguments are computed for each request."""

from typing import Annotated

from common import API_KEY, URL, show

from affix.pml import Client, MaxTokens, prompt, role, to_pml


@prompt
def trip(
    city: Annotated[str, MaxTokens(8)], days: Annotated[int, MaxTokens(2)], travellers: str
) -> None:
    with role("system"):
        "You are a travel agent. Answer in two sentences."
    f"I am going to {city} for {days} days."
    match travellers:
        case "family":
            "I have two small children, who tire quickly and love animals."
        case "alone":
            "I travel alone, and like museums and long walks."
    if days > 5:
        "Include a day out of town."
    "What should I see?"


def main() -> None:
    print(to_pml(trip.schema))
    with Client(URL, API_KEY) as client:
        for arguments in [("Lisbon", 3, "family"), ("Kyoto", 7, "alone"), ("Oslo", 9, "family")]:
            show(str(arguments), client.complete, trip(*arguments), max_tokens=48, temperature=0)


if __name__ == "__main__":
    main()
