"""The listing that the console pages through. It needs no browser."""

from support.console import put_collection


def test_a_search_pages_through_each_match_once_in_natural_order(server):
    ordered = ["A1", "a01", "a1", "a2", "a10", "a10/b9", "a10/B10", "a" + "9" * 30, "Åa"]
    put_collection(server, "names", dict.fromkeys([*ordered[::-1], "b1"], "Text."), warm=False)

    found, query = [], {"search": "A", "limit": 2}
    while query.get("after", "") is not None:
        page = server.http.get("/v1/collections/names/documents", params=query).json()
        found += [row["name"] for row in page["data"]]
        query["after"] = page["next"]

    # Names that differ only in case or in leading zeros may come in any fixed order.
    assert sorted(found[:3]) == ordered[:3] and found[3:] == ordered[3:]
