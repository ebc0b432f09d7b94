"""An MCP server on standard input and output, with one tool."""

import json
import sys

NUMBER = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
TOOL = {"name": "get_ticket", "description": "Reads a ticket.", "inputSchema": NUMBER}


def reply(method, params):
    if method == "initialize":
        result = {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "tickets", "version": "1"},
        }
    elif method == "tools/list":
        result = {"tools": [TOOL | {"annotations": {"readOnlyHint": True}}]}
    elif method == "tools/call":
        text = f"Ticket {params['arguments']['number']}: the ferry is late."
        result = {"content": [{"type": "text", "text": text}]}
    else:
        return {"error": {"code": -32601, "message": f"no method {method}"}}
    return {"result": result}


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            answer = reply(message["method"], message.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
