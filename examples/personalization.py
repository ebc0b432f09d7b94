"""Eight kinds of reader from six cached modules: a profile is one member of each union."""

from common import API_KEY, DATA, URL, show

from affix.pml import Client, PromptCall, load_schema, parse_prompt

PROFILES = [
    "<child/><space/><stories/>",
    "<student/><sea/><facts/>",
    "<child/><sea/><facts/>",
    "<student/><space/><stories/>",
]


def main() -> None:
    schema = load_schema(DATA / "reader.xml")
    with Client(URL, API_KEY) as client:
        for profile in PROFILES:
            prompt = parse_prompt(f'<prompt schema="{schema.name}">{profile}</prompt>')
            call = PromptCall(schema, prompt).add("What kind of book would suit this reader?")
            show(profile, client.complete, call, max_tokens=40, temperature=0)


if __name__ == "__main__":
    main()
